"""Builds one task out of several tasks, several iterations, or a whole loop.

`fuse` and `bundle` decide what to fuse. This module writes the fused function, and works out which
inputs its results can overwrite.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Var

from jipu.ir.convert import with_type
from jipu.ir.cost import total_work
from jipu.ir.ops import Op, Region, rewire
from jipu.plan.types import Buffer, Carry, Iterate, Program, Run, Task


class _Part(NamedTuple):
    program: Program
    inputs: tuple[int, ...]
    guarded: tuple[int, ...]  # positions of the inputs that go through a barrier first
    scope: str  # for the profiler


@dataclass(frozen=True)
class _Sequence:
    """Calls programs in turn. The arguments are numbered first, then each part's results."""

    parts: tuple[_Part, ...]
    outputs: tuple[int, ...]

    def __call__(self, *args: Any) -> list[Any]:
        values = list(args)
        for program, inputs, guarded, scope in self.parts:
            held = {position: values[inputs[position]] for position in guarded}
            held = jax.lax.optimization_barrier(held) if held else held
            with jax.named_scope(scope):
                values += program.as_part(*(held.get(i, values[n]) for i, n in enumerate(inputs)))
        return [values[number] for number in self.outputs]


@dataclass(frozen=True)
class _Repetition:
    """Runs `body` in a scan, and stacks the results that are not carried."""

    body: Callable[..., Any]
    iterations: int
    carried: tuple[tuple[int, int, ShapedArray], ...]  # a result, the input it replaces, its type
    stacked: tuple[int, ...] = ()  # the inputs that have an entry for each iteration

    def __call__(self, *args: Any) -> list[Any]:
        def iteration(state: dict[int, Any], entries: dict[int, Any]) -> Any:
            given = state | entries
            results = dict(enumerate(self.body(*(given.get(i, x) for i, x in enumerate(args)))))
            return {i: with_type(results.pop(o), aval) for o, i, aval in self.carried}, results

        first = {i: with_type(args[i], aval) for _, i, aval in self.carried}
        last, results = jax.lax.scan(
            iteration, first, {i: args[i] for i in self.stacked}, self.iterations
        )
        results |= {output: last[input] for output, input, _ in self.carried}
        return [results[position] for position in range(len(results))]


@dataclass(frozen=True)
class _While:
    """Repeats `body`, whose results are all carried, while the first of them is true."""

    body: Callable[..., Any]
    avals: tuple[ShapedArray, ...]  # of the results, which replace the last inputs

    def __call__(self, *args: Any) -> list[Any]:
        fixed = args[: len(args) - len(self.avals)]

        def iteration(state: list[Any]) -> list[Any]:
            return list(map(with_type, self.body(*fixed, *state), self.avals))

        first = list(map(with_type, args[len(fixed) :], self.avals))
        return jax.lax.while_loop(lambda state: state[0], iteration, first)


class Composer:
    """Fuses tasks. Fused tasks with the same programs and wiring share one program."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = list(buffers)
        self._programs: dict[Hashable, Program] = {}

    def sequence(self, runs: Sequence[Run], needed: Collection[int]) -> Run:
        """Fuses `runs` into one, which returns their results that are `needed`."""
        made = dict.fromkeys(slot for run in runs for slot in run.outputs)
        inputs = tuple(dict.fromkeys(s for run in runs for s in run.inputs if s not in made))
        outputs = tuple(slot for slot in made if slot in needed)
        function = self._wired(runs, inputs, outputs, ("contractions",))
        reuse = self._reuse(runs, inputs, outputs)
        region = _region(runs, inputs, outputs)
        return Run(self._task(runs, function, reuse, 1, region), inputs, outputs)

    def loop(self, loop: Iterate, is_shared: bool) -> Run:
        """Fuses a whole loop into one run, which executes the iterations in turn.

        If IPUs share the device, it holds one micro-batch's activations instead of all their
        stashes. XLA is then allowed to merge elementwise recomputation with the forward pass.
        """
        runs = [run for action in loop.actions.values() for run in action if isinstance(run, Run)]
        befores = tuple(carry.before for carry in loop.carries)
        afters = tuple(carry.after for carry in loop.carries)
        guarded = ("contractions",) if is_shared else ("contractions", "elementwise")
        body = self._wired(runs, (*loop.invariants, *befores), afters, guarded)
        reuse = tuple((i, len(loop.invariants) + i) for i in range(len(befores)))
        carried = tuple((*pair, self.buffers[befores[pair[0]]].aval) for pair in reuse)
        avals = tuple(aval for *_, aval in carried)
        function = (
            _While(body, avals) if loop.is_while else _Repetition(body, loop.iterations, carried)
        )
        return Run(
            self._task(runs, function, reuse, loop.iterations, None), loop.inputs, loop.outputs
        )

    def bundle(self, run: Run, size: int, own: Collection[int], carries: Sequence[Carry]) -> Run:
        """Returns `run` for `size` iterations, with a new axis 0 on each one's `own` buffers."""
        befores = {carry.after: carry.before for carry in carries}
        carried = tuple(
            (position, run.inputs.index(befores[slot]), self.buffers[slot].aval)
            for position, slot in enumerate(run.outputs)
            if slot in befores
        )
        stacked = tuple(position for position, slot in enumerate(run.inputs) if slot in own)
        function = _Repetition(run.task.program.as_part, size, carried, stacked)
        reuse = tuple((output, input) for output, input, _ in carried)
        return run._replace(task=self._task([run], function, reuse, size, None))

    def _wired(
        self,
        runs: Sequence[Run],
        inputs: Sequence[int],
        outputs: Sequence[int],
        guarded: Collection[str],
    ) -> _Sequence:
        slots = [*inputs, *(slot for run in runs for slot in run.outputs)]
        numbers = {slot: number for number, slot in enumerate(slots)}
        parts = []
        for run in runs:
            task = run.task
            held = (i for i, slot in enumerate(run.inputs) if self.buffers[slot].role != "sum")
            parts.append(
                _Part(
                    task.program,
                    tuple(numbers[slot] for slot in run.inputs),
                    tuple(held) if task.recomputes in guarded else (),
                    "loop" if task.parts else f"stage {task.stage.id} {task.kind}",
                )
            )
        return _Sequence(tuple(parts), tuple(numbers[slot] for slot in outputs))

    def _task(
        self,
        runs: Sequence[Run],
        function: _Sequence | _Repetition | _While,
        reuse: tuple[tuple[int, int], ...],
        times: int,
        region: Region | None,
    ) -> Task:
        parts = tuple(part for run in runs for part in run.task.parts or (run.task,))
        kinds = {part.kind for part in parts}
        kinds = kinds - {"outer"} or kinds
        kind = kinds.pop() if len(kinds) == 1 else "forward_backward"
        if (function, reuse) not in self._programs:
            programs = [run.task.program for run in runs]
            amount = total_work((each.work for each in programs if each.work), times)
            calls_back = any(each.calls_back for each in programs)
            self._programs[function, reuse] = Program(kind, function, reuse, amount, calls_back)
        program, first = self._programs[function, reuse], parts[0]
        return Task(program, first.stage, kind, first.per_replica, "", region, parts)

    def _reuse(
        self, runs: Sequence[Run], inputs: Sequence[int], outputs: Sequence[int]
    ) -> tuple[tuple[int, int], ...]:
        """Pairs each output with the input whose memory it inherits through the fused runs.

        The next value of a weight or of its state is paired with the current value first.
        """
        last_read = {slot: time for time, run in enumerate(runs) for slot in run.inputs}
        last_read |= dict.fromkeys(outputs, len(runs))
        donors: dict[int, int] = {}
        for time, run in enumerate(runs):
            for output, input in run.task.program.reuse:
                if last_read[source := run.inputs[input]] == time:
                    donors[run.outputs[output]] = donors.get(source, source)
        residents = {self._resident(slot): slot for slot in inputs}
        renewed = {
            slot: residents[key]
            for slot in outputs
            if slot in donors and (key := self._resident(slot)) and key in residents
        }
        free = {slot: position for position, slot in enumerate(inputs)}
        pairs = []
        for choices in renewed, donors:
            for position, slot in enumerate(outputs):
                if choices.get(slot) in free and (choices is renewed or slot not in renewed):
                    pairs.append((position, free.pop(choices[slot])))
        return tuple(pairs)

    def _resident(self, slot: int) -> Hashable:
        buffer = self.buffers[slot]
        is_resident = buffer.role in ("weight", "state") and buffer.name
        return (buffer.name, buffer.aval.shape, buffer.aval.dtype) if is_resident else None


def _region(runs: Sequence[Run], inputs: Sequence[int], outputs: Sequence[int]) -> Region | None:
    """Returns the ops of all `runs` for the memory model, or None if one has no ops."""
    variables: dict[int, Var] = {}
    ops: list[Op] = []
    for run in runs:
        if (region := run.task.region) is None:
            return None
        pairs = zip((*run.inputs, *run.outputs), (*region.inputs, *region.outputs), strict=True)
        names = {
            var: known for s, var in pairs if (known := variables.setdefault(s, var)) is not var
        }
        ops += [rewire(op, names) for op in region.ops] if names else region.ops
    return Region(
        tuple(variables[s] for s in inputs), tuple(ops), tuple(variables[s] for s in outputs)
    )
