"""Replaces the views of a stack with real copies where the stack's IPUs share devices.

With a device for each IPU, "unstack" and "stack" move no data. Otherwise the full stack is on the
first IPU's devices, so it has to be split or concatenated, and its pieces transferred.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax

from jipu.ir.cost import Work, size_bytes
from jipu.ir.ops import Stage
from jipu.lower.devices import DeviceMap
from jipu.plan.types import (
    Exchange,
    Instruction,
    Iterate,
    Placement,
    Plan,
    Program,
    Run,
    Task,
    Transfer,
)


def fold_stacks(plan: Plan, devices: DeviceMap) -> Plan:
    buffers = list(plan.buffers)

    def folded(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
        for each in instructions:
            if isinstance(each, Iterate):
                yield replace(each, actions={k: tuple(folded(a)) for k, a in each.actions.items()})
            elif isinstance(each, Exchange) and each.is_view:
                yield from unless_spread(each)
            else:
                yield each

    def unless_spread(each: Exchange) -> list[Instruction]:
        is_cut = each.how == "unstack"
        (whole,), parts = (each.inputs, each.outputs) if is_cut else (each.outputs, each.inputs)
        stack = buffers[whole]
        if len(devices.groups_of(stack.placement.ipus)) > 1:
            return [each]
        if (axis := stack.placement.stage_axis) is None:
            pairs = [(whole, part) for part in parts] if is_cut else [(parts[0], whole)]
            return [Transfer((source,), (target,)) for source, target in pairs]
        if stack.placement.memory == "host":
            return _on_host(is_cut, whole, parts, axis, stack.aval.shape[axis] // len(parts))
        near = tuple(range(len(buffers), len(buffers) + len(parts)))
        buffers.extend(replace(buffers[part], placement=Placement((stack.ipu,))) for part in parts)
        function = functools.partial(_split if is_cut else _join, axis, len(parts))
        program = Program(each.how, function, work=Work(bytes=2 * size_bytes(stack.aval), ops=1))
        task = Task(program, Stage(stack.ipu, stack.ipu), "outer", per_replica=False)
        if is_cut:
            return [Run(task, (whole,), near), *map(Transfer, zip(near), zip(parts))]
        return [*map(Transfer, zip(parts), zip(near)), Run(task, near, (whole,))]

    instructions = tuple(folded(plan.instructions))
    return replace(plan, buffers=tuple(buffers), instructions=instructions)


def _on_host(is_cut: bool, whole: int, parts: Any, axis: int, length: int) -> list[Instruction]:
    """Returns the transfers that slice or concatenate a stack in host memory."""
    if is_cut:
        return [Transfer((whole,), (x,), "cut", axis, i * length) for i, x in enumerate(parts)]
    return [Transfer(tuple(parts), (whole,), "join", axis)]


def _split(axis: int, count: int, whole: Any) -> Any:
    return jax.lax.split(whole, [whole.shape[axis] // count] * count, axis)


def _join(axis: int, _: int, *parts: Any) -> Any:
    return [jax.lax.concatenate(parts, axis)]
