"""Lists the passes that take a traced step to a region in which every op has a stage.

`logging.getLogger("jipu.passes")` prints the region after each pass at the level DEBUG.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from jax.extend.core import Var

from jipu.frontend.step import Step
from jipu.ir.check import check_region
from jipu.ir.convert import identity_op
from jipu.ir.ops import Origin, Region, Stage
from jipu.ir.printing import format_region
from jipu.mesh.grid import inner_axes
from jipu.options import Options
from jipu.passes.partition.caches import with_caches_carried
from jipu.passes.partition.checks import check_options, check_strict, unify_stages
from jipu.passes.partition.dead_code import eliminate_dead_code, with_batches_in_place
from jipu.passes.partition.in_place import with_updates_in_place
from jipu.passes.partition.outer import partition_outer
from jipu.passes.partition.roles import successors
from jipu.passes.rewrite.extrema import with_nans_kept
from jipu.passes.rewrite.patterns import rewrite
from jipu.passes.split.rewrite import split_arrays

_logger = logging.getLogger("jipu.passes")
# The tests turn this on, and then each pass's result is verified.
VERIFY = False
_Form = TypeVar("_Form")


@dataclass(frozen=True, eq=False)
class Partitioned:
    """Holds a step on its way through the passes, with what they have found."""

    step: Step
    options: Options
    result_ipus: Mapping[int, tuple[int, ...]]
    region: Region
    homes: dict[Var, Stage] = field(default_factory=dict)  # of the inputs and the loops' results
    notes: tuple[str, ...] = ()


def partition(
    step: Step, options: Options, result_ipus: Mapping[int, tuple[int, ...]]
) -> Partitioned:
    """Runs the passes. `result_ipus` says where to make results that nothing else places."""
    state = Partitioned(step, options, result_ipus, step.region)
    for name, run in PASSES:
        state = run(state)
        check = functools.partial(check_region, is_placed=bool(state.homes))
        observe(name, state.region, check, format_region)
    return state


def observe(
    name: str, form: _Form, check: Callable[[_Form], None], text: Callable[[_Form], str]
) -> None:
    """Verifies and logs the result of the pass `name`, where each is turned on."""
    if VERIFY:
        check(form)
    if _logger.isEnabledFor(logging.DEBUG):
        _logger.debug("After %s:\n%s", name, text(form))


def _of_region(run: Callable[[Region], Region]) -> Callable[[Partitioned], Partitioned]:
    return lambda state: replace(state, region=run(state.region))


def _check_marks(state: Partitioned) -> Partitioned:
    if state.options.strict_stages:
        check_strict(state.region)
    return replace(state, region=replace(state.region, ops=unify_stages(state.region.ops)))


def _split(state: Partitioned) -> Partitioned:
    region = state.region
    positions = successors(replace(state.step, region=region)).items()
    pairs = ((region.inputs[old], region.outputs[new]) for new, old in positions)
    updated = [(old, new) for old, new in pairs if isinstance(new, Var)]
    region, notes = split_arrays(region, state.step.constants, updated)
    return replace(state, region=region, notes=tuple(notes))


def _carry_caches(state: Partitioned) -> Partitioned:
    """Carries caches through their loops, unless there are replicas.

    Replicas run micro-batches side by side, so those cannot pass a cache on. Token loops share a
    cache only if no mesh axis shards within a stage, since they would otherwise gather their rows
    on every read.
    """
    if state.options.replicas > 1:
        return state
    shares = not inner_axes(state.options.mesh)
    return replace(state, region=with_caches_carried(state.region, shares))


def _copy_constant_results(state: Partitioned) -> Partitioned:
    """Gives each constant that an initialiser returns an op, which can be placed like any other."""
    ops, outputs = list(state.region.ops), list(state.region.outputs)
    for position in state.result_ipus:
        if isinstance(atom := outputs[position], Var) and atom in state.step.constants:
            ops.append(identity_op(atom, origin=Origin()))
            outputs[position] = ops[-1].outputs[0]
    return replace(state, region=replace(state.region, ops=tuple(ops), outputs=tuple(outputs)))


def _place(state: Partitioned) -> Partitioned:
    state = _copy_constant_results(state)
    outputs = state.region.outputs
    wanted = [
        (outputs[position], Stage(ipus[0], ipus[0], group=ipus if len(ipus) > 1 else ()))
        for position, ipus in state.result_ipus.items()
        if isinstance(outputs[position], Var)
    ]
    region, homes = partition_outer(state.region, wanted)
    check_options(region, state.options, is_initialiser=bool(wanted))
    return replace(state, region=region, homes=homes)


def _apply_patterns(state: Partitioned) -> Partitioned:
    return replace(state, region=rewrite(state.region, state.options.patterns))


def _keep_nans(state: Partitioned) -> Partitioned:
    return replace(state, region=with_nans_kept(state.region, state.options.replicas > 1))


PASSES: tuple[tuple[str, Callable[[Partitioned], Partitioned]], ...] = (
    ("checking the marks", _check_marks),
    ("eliminating dead code", _of_region(eliminate_dead_code)),
    ("splitting arrays over stages", _split),
    ("eliminating the dead pieces", _of_region(eliminate_dead_code)),
    ("carrying caches", _carry_caches),
    ("updating caches in place", _of_region(with_updates_in_place)),
    ("reading batches in place", _of_region(with_batches_in_place)),
    ("placing every op", _place),
    ("applying the patterns", _apply_patterns),
    ("keeping NaNs in sharded maxima", _keep_nans),
)
