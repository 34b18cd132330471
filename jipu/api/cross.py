"""Compiles a step for GPUs that the machine does not have, by the path that a real run takes."""

from __future__ import annotations

from dataclasses import replace

from jipu import machines
from jipu.api.planned import Planned
from jipu.cost.compiled import program_records, temporaries
from jipu.cost.memory import CompiledMemory
from jipu.frontend import attention
from jipu.lower.devices import DeviceMap
from jipu.lower.passes import lower
from jipu.mesh.grid import no_mesh_set
from jipu.report.report import Report
from jipu.run.compile import compile_units, units_of
from jipu.run.gpus import compile_only_devices

_AUTOTUNING = (
    "XLA compiled these programs without a GPU, so it could not try kernels out. On a real one it "
    "may choose other kernels, with other workspaces."
)


def cross_compile(planned: Planned) -> Report:
    """Returns the step's report with its programs, and with XLA's memory in place of the model."""
    plan, options, report = planned.decision.plan, planned.decision.options, planned.report
    gpus = compile_only_devices(options.target, plan.device_count)
    devices, machine = replace(DeviceMap.ample(plan), devices=gpus), machines.modelled(options)
    with planned.settings.applied(), no_mesh_set():
        lowered = lower(plan, devices, machine, planned.donated)
        with attention.compiling_stand_in() as notes:
            compiled = compile_units(units_of(lowered), planned.compiler_options)
        memory = CompiledMemory(lowered, machine, temporaries(lowered, compiled))
        return replace(
            report,
            programs=program_records(lowered, compiled),
            memory=tuple(replace(memory.record(m.ipu), unit=m.unit) for m in report.memory),
            unmodelled=(),
            notes=(*report.notes, _AUTOTUNING, *notes),
        )
