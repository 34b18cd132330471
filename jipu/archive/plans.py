"""A `Plan` in the manifest, field by field: the format stays when the dataclasses change."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jipu.archive import arrays
from jipu.archive.arrays import pick, whole_number
from jipu.archive.container import check_limit
from jipu.archive.programs import ExportedFunction, check_no_callbacks, export_task
from jipu.ir.ops import Stage
from jipu.plan.types import (
    Buffer,
    Exchange,
    Instruction,
    Iterate,
    Plan,
    Program,
    Run,
    Task,
    Transfer,
    Wait,
)

_EXCHANGES = ("sum", "gather", "scatter")


def encode_plan(path: str, plan: Plan, platform: str, blobs: list[Any]) -> dict[str, Any]:
    """The manifest's entries for `plan`. Its code and constants are appended to `blobs`."""
    check_limit(path, "IPUs", plan.ipus * plan.replicas)
    for task in plan.tasks():
        check_no_callbacks(task)
    encoder = _Encoder(path, platform, blobs)
    encoded = encoder.plan(plan)
    return {"ipus": plan.ipus, "replicas": plan.replicas, **encoder.tables, "plan": encoded}


def decode_plan(path: str, manifest: Mapping[str, Any], blobs: Sequence[bytes]) -> Plan:
    return _Decoder(path, manifest, blobs).plan(manifest["plan"])


class _Encoder:
    def __init__(self, path: str, platform: str, blobs: list[Any]) -> None:
        self.tables: dict[str, list[Any]] = {"types": [], "slots": [], "programs": [], "tasks": []}
        self._path = path
        self._platform = platform
        self._blobs = blobs
        self._rows: dict[tuple[str, str], int] = {}
        self._numbers: dict[Any, int] = {}  # of what has been encoded

    def plan(self, plan: Plan) -> dict[str, Any]:
        return {
            "buffers": [self._slot(buffer) for buffer in plan.buffers],
            "arguments": plan.argument_count,
            "constants": [
                {"buffer": number, "blob": self._constant(value, plan.buffers[number].aval)}
                for number, value in plan.constants.items()
            ],
            "instructions": [self._instruction(each, plan) for each in plan.instructions],
            "results": list(plan.results),
        }

    def _instruction(self, instruction: Instruction, plan: Plan) -> dict[str, Any]:
        entry: dict[str, Any]
        match instruction:
            case Run():
                entry = {"do": "run", "task": self._task(instruction, plan)}
                entry["micro_batch"] = instruction.micro_batch
            case Transfer():
                entry = {"do": "transfer"}
            case Exchange() if instruction.how in _EXCHANGES:
                entry = {"do": instruction.how}
            case Wait():
                entry = {"do": "wait"}
            case Iterate():
                entry = {"do": "iterate", "plan": self.plan(instruction.plan)}
                entry["length"] = int(instruction.length)
            case _:
                raise NotImplementedError(f"The file format has no {instruction}.")
        outputs = instruction.outputs
        return entry | {"in": list(instruction.inputs), "out": [outputs.start, outputs.stop]}

    def _task(self, run: Run, plan: Plan) -> int:
        if (task := run.task) not in self._numbers:
            stage = {"id": int(task.stage.id), "ipu": int(task.stage.ipu), "name": task.stage.name}
            entry = {"program": self._program(run, plan), "stage": stage, "kind": task.kind}
            self._numbers[task] = self._row("tasks", entry | {"per_replica": task.per_replica})
        return self._numbers[task]

    def _program(self, run: Run, plan: Plan) -> int:
        if (program := run.task.program) not in self._numbers:
            inputs = [plan.buffers[number].aval for number in run.inputs]
            outputs = [plan.buffers[number].aval for number in run.outputs]
            entry = {
                "name": program.name,
                "blob": self._blob(export_task(run.task, inputs, outputs, self._platform)),
                "in": list(map(self._type, inputs)),
                "out": list(map(self._type, outputs)),
                "reuse": [list(pair) for pair in program.reuse],
            }
            self._numbers[program] = self._row("programs", entry)
        return self._numbers[program]

    def _slot(self, buffer: Buffer) -> int:
        entry = {
            "type": self._type(buffer.aval),
            "ipu": int(buffer.ipu),
            "role": buffer.role,
            "per_replica": buffer.per_replica,
            "split_axis": buffer.split_axis,
            "on_host": buffer.on_host,
        }
        return self._row("slots", entry)

    def _type(self, aval: Any) -> int:
        if aval not in self._numbers:
            self._numbers[aval] = self._row("types", arrays.encode_type(self._path, aval))
        return self._numbers[aval]

    def _constant(self, value: Any, aval: Any) -> int:
        if (key := (id(value), aval)) not in self._numbers:  # once, for all the IPUs that hold it
            self._numbers[key] = self._blob(arrays.encode_array(value, aval))
        return self._numbers[key]

    def _blob(self, blob: Any) -> int:
        self._blobs.append(blob)
        return len(self._blobs) - 1

    def _row(self, table: str, entry: Mapping[str, Any]) -> int:
        if (key := (table, json.dumps(entry))) not in self._rows:
            self._rows[key] = len(self.tables[table])
            self.tables[table].append(entry)
        return self._rows[key]


class _Decoder:
    def __init__(self, path: str, manifest: Mapping[str, Any], blobs: Sequence[bytes]) -> None:
        self._ipus, self._replicas = map(whole_number, (manifest["ipus"], manifest["replicas"]))
        if not self._ipus or not self._replicas:
            raise ValueError("there are no IPUs")
        check_limit(path, "IPUs", self._ipus * self._replicas)
        self._blobs = blobs
        self._types = [arrays.decode_type(path, entry) for entry in manifest["types"]]
        self._slots = list(map(self._slot, manifest["slots"]))
        self._programs = list(map(self._program, manifest["programs"]))
        self._tasks = list(map(self._task, manifest["tasks"]))

    def plan(self, entry: Mapping[str, Any]) -> Plan:
        buffers = tuple(pick(self._slots, number) for number in entry["buffers"])
        constants = {
            each["buffer"]: arrays.decode_array(
                pick(self._blobs, each["blob"]), pick(buffers, each["buffer"]).aval
            )
            for each in entry["constants"]
        }
        plan = Plan(
            ipus=self._ipus,
            replicas=self._replicas,
            buffers=buffers,
            argument_count=whole_number(entry["arguments"]),
            constants=constants,
            instructions=tuple(map(self._instruction, entry["instructions"])),
            results=tuple(map(whole_number, entry["results"])),
        )
        _check_dataflow(plan)
        return plan

    def _instruction(self, entry: Mapping[str, Any]) -> Instruction:
        inputs, outputs = tuple(map(whole_number, entry["in"])), range(*entry["out"])
        match entry["do"]:
            case "run":
                return Run(pick(self._tasks, entry["task"]), inputs, outputs, entry["micro_batch"])
            case "transfer":
                return Transfer(inputs, outputs)
            case how if how in _EXCHANGES:
                return Exchange(how, inputs, outputs)
            case "wait":
                return Wait(inputs)
            case "iterate":
                body = self.plan(entry["plan"])
                return Iterate(body, whole_number(entry["length"]), inputs, outputs)
        raise ValueError(f"unknown instruction {entry['do']!r}")

    def _task(self, entry: Mapping[str, Any]) -> Task:
        stage = entry["stage"]
        return Task(
            program=pick(self._programs, entry["program"]),
            stage=Stage(whole_number(stage["id"]), self._ipu(stage), str(stage["name"])),
            kind=str(entry["kind"]),
            per_replica=bool(entry["per_replica"]),
        )

    def _program(self, entry: Mapping[str, Any]) -> Program:
        inputs, outputs = (tuple(pick(self._types, n) for n in entry[key]) for key in ("in", "out"))
        function = ExportedFunction(pick(self._blobs, entry["blob"]), inputs, outputs)
        reuse = tuple((whole_number(output), whole_number(at)) for output, at in entry["reuse"])
        return Program(name=str(entry["name"]), function=function, reuse=reuse)

    def _slot(self, entry: Mapping[str, Any]) -> Buffer:
        axis = entry["split_axis"]
        return Buffer(
            aval=pick(self._types, entry["type"]),
            ipu=self._ipu(entry),
            role=str(entry["role"]),
            per_replica=bool(entry["per_replica"]),
            split_axis=None if axis is None else whole_number(axis),
            on_host=bool(entry.get("on_host", False)),
        )

    def _ipu(self, entry: Mapping[str, Any]) -> int:
        return pick(range(self._ipus), entry["ipu"])


def _check_dataflow(plan: Plan) -> None:
    """Each buffer is written at most once, and before it is read."""
    unwritten = set(range(len(plan.buffers)))
    written: set[int] = set()
    steps: list[Any] = [((), range(plan.argument_count)), ((), plan.constants)]
    steps += [(each.inputs, each.outputs) for each in plan.instructions]
    for inputs, outputs in (*steps, (plan.results, ())):
        if not written.issuperset(inputs):
            raise ValueError("a buffer is read before it is written")
        for number in outputs:
            unwritten.remove(number)
            written.add(number)
