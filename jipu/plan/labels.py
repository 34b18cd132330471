"""Labels each variable with its role and name, and with how it is stored between tasks.

The writer places buffers by these labels, and the report names buffers by them.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from jax.extend.core import Var

from jipu.frontend.step import Step
from jipu.ir.cost import has_contraction
from jipu.ir.ops import Loop, Op, is_pipeline, variables
from jipu.ir.primitives import ELEMENTWISE
from jipu.ir.stacks import is_stacking
from jipu.mesh.grid import inner_axes
from jipu.options import Options
from jipu.plan.feeding import sliced_arguments
from jipu.plan.offload import can_wait_on_host


@dataclass(frozen=True)
class Label:
    """Holds a variable's role, name and storage. `Buffer` and `Placement` explain the fields."""

    role: str = "activation"
    name: str = ""
    over_replicas: bool = False  # whether it is sharded over the replicas
    memory: str = "device"


def argument_labels(
    step: Step,
    roles: Mapping[Var, str],
    successors: Mapping[int, int],
    binders: Collection[Var],
    options: Options,
) -> dict[Var, Label]:
    """Returns a label for each argument, which the result that is its next value also gets.

    `binders` are the loop binders that are fed from host memory.
    """
    loops = filter(is_pipeline, step.region.ops)
    fed = {x for loop in loops for binder, x in loop.operands.items() if binder in binders}
    offloads = {"state": options.offload_optimizer_state, "weight": options.offload_weights}
    has_replicas = options.replicas > 1
    shares_batch = has_replicas and not inner_axes(options.mesh)
    scattered = (
        sliced_arguments(step.region, step.arguments).difference(fed) if shares_batch else ()
    )
    labels = {}
    for var, name in zip(step.arguments, step.names, strict=True):
        is_split = roles[var] == "state" and options.shard_optimizer_state and has_replicas
        is_split |= var in scattered and var.aval.shape[0] % options.replicas == 0
        memory = "host" if offloads.get(roles[var]) or var in fed else "device"
        labels[var] = Label(roles[var], name, is_split, memory)
    for position, argument in successors.items():
        label = labels[step.arguments[argument]]
        if isinstance(result := step.region.outputs[position], Var) and label.role != "input":
            labels.setdefault(result, label)
    for var in (step.arguments[position] for position in step.hosted):
        labels[var] = replace(labels[var], memory="host")
    for op in (op for op in step.region.ops if isinstance(op, Op) and is_stacking(op)):
        (stack,), shards = sorted((op.inputs, op.outputs), key=len)
        labels |= dict.fromkeys(variables(shards), labels[stack]) if stack in labels else {}
    return labels


def follow_splits(ops: Sequence[Op], labels: dict[Var, Label], keep: Collection[Var]) -> None:
    """Keeps an update's temporaries sharded over replicas if their elementwise operands are."""
    for op in ops:
        if op.primitive.name in ELEMENTWISE or op.primitive.name == "name":
            (var,), read = op.outputs, variables(op.inputs)
            parts = [x for x in read if x.aval.shape == var.aval.shape and x in labels]
            if var not in keep and any(labels[x].over_replicas for x in parts):
                labels[var] = replace(labels.get(var, Label()), over_replicas=True)


class Hosting:
    """Keeps values derived from weights and gradients in host memory, for `offload_weights`."""

    def __init__(self, labels: dict[Var, Label], constants: Collection[Var]) -> None:
        self._labels = labels
        self._neutral = set(constants)  # arrays that do not depend on the batch

    def holds(self, var: Var) -> bool:
        return var in self._labels and self._labels[var].memory == "host" and var.aval.size > 1

    def outer(self, ops: Sequence[Op]) -> None:
        for op in ops:
            arrays = [var for var in variables(op.inputs) if var.aval.size > 1]
            hosted = [self._labels[var] for var in arrays if self.holds(var)]
            if has_contraction(op) or not all(map(self._is_resident, arrays)):
                continue
            for var in filter(can_wait_on_host, op.outputs):
                if hosted:
                    self._labels.setdefault(var, replace(hosted[0], over_replicas=False))
                else:
                    self._neutral.add(var)

    def loop(self, loop: Loop) -> None:
        for result in loop.results:
            if result.is_gradient and result.collect != "stack" and can_wait_on_host(result.output):
                weight = loop.operands[result.value]
                name = self._labels.get(weight, Label()).name if isinstance(weight, Var) else ""
                self._labels.setdefault(result.output, Label("sum", name, memory="host"))

    def _is_resident(self, var: Var) -> bool:
        is_state = var in self._labels and self._labels[var].role == "state"
        return is_state or var in self._neutral or self.holds(var)
