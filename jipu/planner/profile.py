"""What each segment costs in time and memory, from one differentiation of the whole model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.extend.core import Var, primitives

from jipu import machines
from jipu.ir.convert import identity_op
from jipu.ir.cost import size_bytes, total_bytes
from jipu.ir.ops import FIRST_STAGE, Op, Region, Stage, free_variables, holds, needed
from jipu.machines.flat import flat_form
from jipu.machines.memory import Interface
from jipu.options import Options
from jipu.passes.differentiate.passes import differentiate
from jipu.passes.differentiate.pieces import is_checkpoint
from jipu.passes.differentiate.scans import prepare_scans
from jipu.passes.differentiate.vjp import Differentiator, is_float
from jipu.planner.segments import Segments


@dataclass(frozen=True, eq=False)
class Profile:
    """Tables in which `[i, j]` is for a stage from cut `i` to cut `j`, and for one micro-batch."""

    # Seconds.
    forward: np.ndarray
    backward: np.ndarray  # without what is computed again
    weight_gradients: np.ndarray  # the part of `backward` that no earlier segment waits for
    again: np.ndarray  # what "elementwise" computes again
    # Bytes.
    received: np.ndarray
    cotangents: np.ndarray  # [j]: what comes back over cut `j`
    weights: np.ndarray  # a tied one counts in each stage that reads it
    stacked: np.ndarray  # those of the weights that are layers of a stack
    sums: np.ndarray  # their gradients
    batch: np.ndarray  # the results of one micro-batch; with a target its inputs are fed
    kept: np.ndarray  # what "elementwise" stashes
    recomputed: np.ndarray  # what it makes again for the backward pass
    checkpoints: np.ndarray  # what "stage" stashes, beside the stage's inputs
    between_checkpoints: np.ndarray  # the most that "stage" makes again at once
    working: np.ndarray  # the most that one segment needs while it runs


def profile_of(segments: Segments, options: Options, vjp: Differentiator) -> Profile:
    profile = _profile(segments, options, vjp, Options())
    if not segments.layers or segments.loop.objective is None:
        return profile
    # What a scan computes again is hidden inside it, and shows only against one that does not.
    plain = _profile(segments, options, vjp, Options(recompute="none"))
    return replace(
        profile,
        backward=plain.backward,
        again=profile.again + (profile.backward - plain.backward).clip(0),
        recomputed=profile.recomputed + (plain.kept - profile.kept).clip(0),
        between_checkpoints=plain.between_checkpoints,
    )


def _profile(
    segments: Segments, options: Options, vjp: Differentiator, in_scans: Options
) -> Profile:
    loop, count, rates = segments.loop, segments.count, machines.modelled_rates(options)
    own = [[*segments.feeders(k), *segments[k]] for k in range(count)]
    forward, backward = _passes(segments, own, in_scans, vjp)
    made_forward = {var for ops in forward for op in ops for var in op.outputs}
    made_again = {
        v for ops in backward for op in ops if op.phase == "recompute" for v in op.outputs
    }
    gradients = [[op for op in ops if op.phase != "recompute"] for ops in backward]
    awaited = {var for ops in gradients for var in free_variables(ops)}

    def seconds(parts: Iterable[Iterable[Op]]) -> np.ndarray:
        return _summed([rates.ops_seconds(ops) for ops in parts])

    def stashed(parts: Sequence[Sequence[Op]], made: set[Var]) -> list[int]:
        first = {var: k for k in reversed(range(count)) for var in free_variables(parts[k])}
        sizes = [0] * count
        for var in made.intersection(first):
            sizes[first[var]] += size_bytes(var.aval)
        return sizes

    makers = {var: k for k in range(count) for op in segments[k] for var in op.outputs}
    readers = defaultdict(list)
    for k, ops in enumerate(own):
        for var in free_variables(ops):
            readers[var].append(k)

    def read(
        values: Iterable[Var], size: Callable[[Var], int] = lambda v: size_bytes(v.aval)
    ) -> np.ndarray:
        return _read_from_before(count, ((size(v), makers.get(v, -1), readers[v]) for v in values))

    returned = [0] * count
    for result in loop.results:
        if result.collect == "stack" and isinstance(result.value, Var):
            returned[makers.get(result.value, 0)] += size_bytes(result.value.aval)
    trained = {result.value: result.output for result in loop.results if result.is_gradient}
    kept, recomputed = (
        stashed(backward, made_forward & _varying(segments, forward)),
        stashed(gradients, made_again),
    )
    saved = [_checkpoint_bytes(ops, segments) for ops in own]
    runs = backward if trained else forward
    resident = set(loop.binders) | (made_forward if trained else set())
    return Profile(
        forward=seconds(forward),
        backward=seconds(gradients),
        weight_gradients=seconds(_unless_needed(ops, awaited) for ops in gradients),
        again=seconds([op for op in ops if op.phase == "recompute"] for ops in backward),
        received=read(makers),
        cotangents=read(filter(is_float, makers))[:, count],
        weights=read(set(loop.binders) - loop.sliced),
        stacked=read(set(loop.binders) - set((segments.written or loop).binders)),
        sums=read(trained, lambda var: var.aval.size * trained[var].aval.dtype.itemsize),
        batch=_summed(returned),
        kept=_summed(kept),
        recomputed=_summed(recomputed),
        checkpoints=_summed(saved),
        between_checkpoints=_longest_run(np.add(kept, recomputed), saved),
        working=_longest_run(_working(runs, resident, options), [1] * count),
    )


def _passes(
    segments: Segments, own: Sequence[Sequence[Op]], in_scans: Options, vjp: Differentiator
) -> tuple[list[list[Op]], list[list[Op]]]:
    """Each segment's two passes, as they are in a stage that recomputes elementwise ops."""
    loop = segments.loop
    if loop.objective is None:
        return [list(ops) for ops in own], [[] for _ in own]
    # The last stage recomputes less than the others, so it gets nothing but the loss.
    end = identity_op(loop.objective, origin=loop.origin, stage=Stage(1, 1), phase="forward")
    ops = (*(replace(op, stage=FIRST_STAGE) for op in loop.ops), end)
    whole = replace(loop, ops=ops, objective=end.outputs[0])
    passes = differentiate(prepare_scans(whole, in_scans), Options(), vjp)
    segment_of = {op.origin: k for k in reversed(range(len(own))) for op in own[k]}
    forward: list[list[Op]] = [[] for _ in own]
    backward: list[list[Op]] = [[] for _ in own]
    for op in passes.ops:
        (forward if op.phase == "forward" else backward)[segment_of.get(op.origin, -1)].append(op)
    return forward, backward


def _checkpoint_bytes(ops: Sequence[Op], segments: Segments) -> int:
    """A scan whose layer is a `jax.checkpoint` keeps what each layer hands on."""
    scans = (own for own in segments.layers.values() if holds(own[0], primitives.remat_p.name))
    layers = {layer for own in scans for layer in own}
    kept = (op for op in ops if op in layers or is_checkpoint(op.primitive, op.params))
    return total_bytes(var for op in kept for var in op.outputs)


def _varying(segments: Segments, forward: Sequence[Sequence[Op]]) -> set[Var]:
    origins = {op.origin for op in segments.ops}
    return {var for ops in forward for op in ops if op.origin in origins for var in op.outputs}


def _unless_needed(ops: Sequence[Op], awaited: set[Var]) -> list[Op]:
    urgent = set(needed(ops, (var for op in ops for var in op.outputs if var in awaited)))
    return [op for op in ops if op not in urgent]


def _working(runs: Sequence[Sequence[Op]], resident: set[Var], options: Options) -> list[int]:
    """The memory model's peak for each run of ops, with the operands that come and go."""
    if options.target is None:
        return [0] * len(runs)
    proportion = float(np.min(options.available_memory_proportion))
    machine = machines.modelled(replace(options, available_memory_proportion=proportion))
    known: dict[Any, int] = {}
    sizes = []
    for ops in runs:
        inputs = free_variables(ops)
        passing = frozenset(i for i, var in enumerate(inputs) if var not in resident)
        region = Region(tuple(inputs), tuple(ops), ())
        if (key := (region.key, passing)) not in known:
            peak = machine.task_peak(flat_form(region), Interface(passing), 0, options.replicas)
            known[key] = peak.extra
        sizes.append(known[key] + total_bytes(inputs[i] for i in passing))
    return sizes


def _summed(values: Sequence[float]) -> np.ndarray:
    totals = np.cumsum([0.0, *values])
    return totals[None, :] - totals[:, None]


def _longest_run(values: Any, ends: Sequence[int]) -> np.ndarray:
    """The largest sum of `values` between two cuts, if a run stops after each of `ends`."""
    count = len(values)
    table, running = np.zeros((count + 1, count + 1)), np.zeros(count + 1)
    for k in range(count):
        running[: k + 1] += values[k]
        table[:, k + 1] = np.maximum(table[:, k], running)
        running *= not ends[k]
    return table


def _read_from_before(count: int, values: Iterable[tuple[int, int, Sequence[int]]]) -> np.ndarray:
    """The bytes that each stage reads and does not make. A value is a size, maker and readers."""
    steps = np.zeros((count + 2, count + 1))
    for size, maker, readers in values:
        # It counts once: at its first reader in the stage.
        for previous, reader in zip((maker, *readers), readers, strict=False):
            steps[previous + 1, reader + 1] += size
            steps[reader + 1, reader + 1] -= size
    return steps.cumsum(0).cumsum(1)[:-1]
