"""Takes a slice of an array that several stages have joined from the part that it came from.

Once nothing reads the joined array, it is never made, and each part stays on its stage.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Var

from jipu.ir.convert import emit, identity_op, with_type
from jipu.ir.ops import Atom, Node, Op, Region, Scan, Stage, needed, rewire, substitute, variables
from jipu.ir.primitives import UPDATES
from jipu.ir.slicing import Slice, Slicer, slice_ops, slices_taken
from jipu.ir.stacks import Cuts

# What is done to a cache between the stages that write its parts and those that read them.
_PASSED = UPDATES | {
    *("concatenate", "stack", "broadcast_in_dim", "reshape", "squeeze", "transpose", "pad"),
    *("dynamic_slice", "convert_element_type", "select_n", "name", "copy"),
}


def latest_stages(nodes: Iterable[Node]) -> dict[Var, Stage]:
    """For each value, its op's mark, or else the latest stage among what it is made from."""
    stages: dict[Var, Stage] = {}
    for node in nodes:
        if isinstance(node, Scan):
            inner = latest_stages(node.body.ops)
            pairs = zip(node.outputs, node.body.outputs, strict=True)
            stages.update((var, inner[x]) for var, x in pairs if isinstance(x, Var) and x in inner)
        elif isinstance(node, Op):
            sources = (stages[var] for var in variables(node.inputs) if var in stages)
            if stage := node.stage or max(sources, default=None):
                stages.update(dict.fromkeys(node.outputs, stage))
    return stages


def joined_arrays(nodes: Sequence[Node]) -> dict[Var, Cuts]:
    """The arrays that are joined from parts on several IPUs."""
    stages, found = latest_stages(nodes), {}
    for op in nodes:
        if not isinstance(op, Op) or op.primitive.name not in ("concatenate", "stack"):
            continue
        is_new_axis = op.primitive.name == "stack"
        axis = op.params["axis" if is_new_axis else "dimension"]
        homes = [stages[var] for var in variables(op.inputs) if var in stages]
        if len(homes) == len(op.inputs) and len({stage.ipu for stage in homes}) > 1:
            sizes = (1 if is_new_axis else atom.aval.shape[axis] for atom in op.inputs)
            ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            pieces = tuple((*pair, stage) for pair, stage in zip(ends, homes, strict=True))
            found[op.outputs[0]] = Cuts(axis, pieces)
    return found


def written_cuts(value: Atom, nodes: Sequence[Node]) -> Cuts | None:
    """How `value` falls into parts that different IPUs make, if it does."""
    joined = joined_arrays(nodes) if isinstance(value, Var) else {}
    slicer = Slicer(_makers(nodes))
    for (var, cuts), axis in itertools.product(joined.items(), range(value.aval.ndim)):
        start, stop, _ = cuts.pieces[0]
        if value.aval.shape[axis] == var.aval.shape[cuts.axis]:
            sources = slicer.upstream(Slice(value, axis, start, stop))
            if Slice(var, cuts.axis, start, stop) in sources:
                return replace(cuts, axis=axis)
    return None


def join_ops(pieces: Sequence[Atom], axis: int, whole: Var, **fields: Any) -> list[Op]:
    ops, (value,) = emit(_join, pieces, (axis, whole.aval), **fields)
    if ops[-1].outputs == (value,):
        return [*ops[:-1], replace(ops[-1], outputs=(whole,))]
    return [*ops, identity_op(value, whole, **fields)]


def marked_pieces(whole: Any, cuts: Cuts, ops: list[Op], **fields: Any) -> list[Var]:
    """Slices of `whole`. Each goes through a marked op, which tells later passes its stage."""
    pieces = []
    for start, stop, stage in cuts.pieces:
        slicing, piece = slice_ops(Slice(whole, cuts.axis, start, stop), **fields)
        ops += [*slicing, identity_op(piece, stage=stage, **fields)]
        pieces.append(ops[-1].outputs[0])
    return pieces


def in_pieces(
    nodes: Sequence[Node], old: Var, new: Atom, others: Sequence[Atom], cuts: Cuts, **fields: Any
) -> tuple[list[Any], list[Var], list[Var]] | None:
    """`nodes` rewritten to make the pieces of `new`, and `others`, from the pieces of `old`.

    Both lists of pieces follow them. None if something needs `old` whole.
    """
    olds = [Slice(old, cuts.axis, start, stop).fresh() for start, stop, _ in cuts.pieces]
    ops: list[Any] = [*join_ops(olds, cuts.axis, old, **fields), *nodes]
    news = marked_pieces(new, cuts, ops, **fields)
    region = forward_slices(Region((), tuple(ops), (*news, *others)), roots=[old])
    ops = needed(region.ops, region.outputs)
    pairs = zip(region.outputs[len(news) :], others, strict=True)
    ops += [identity_op(value, var, **fields) for value, var in pairs if value is not var]
    return None if any(old in node.outputs for node in ops) else (ops, olds, news)


def forward_slices(region: Region, roots: Collection[Var] = ()) -> Region:
    """`region`, whose slices are made from the parts of joined arrays, of constant ones, and of
    `roots`. What is left unread stays, for `needed` to drop."""
    seeds = {*roots, *joined_arrays(region.ops)}
    makers: dict[Var, Op] = {}
    slicer = Slicer(makers)
    names: dict[Var, Atom] = {}
    nodes: list[Node] = []
    for node in region.ops:
        node = rewire(node, names)
        taken = dict(slices_taken(node)) if isinstance(node, Op) else {}
        sources = (
            s for part in taken.values() if part.whole in makers for s in slicer.upstream(part)
        )
        if len(taken) == len(node.outputs) and any(part.whole in seeds for part in sources):
            for output, part in taken.items():
                names[output] = _made(part, output, slicer, nodes, node)
            continue
        nodes.append(node)
        makers |= _makers([node])
        if isinstance(node, Op) and node.inputs and not variables(node.inputs):
            seeds.update(node.outputs)
    return Region(region.inputs, tuple(nodes), substitute(region.outputs, names))


def _made(part: Slice, like: Var, slicer: Slicer, nodes: list[Any], op: Any) -> Atom:
    """The new ops have no marks, so they go where their operands or their readers are."""
    fields = {"stage": None, "phase": op.phase}

    def source(rest: Slice) -> Atom:
        slicing, value = slice_ops(rest, origin=op.origin, **fields)
        nodes.extend(slicing)
        return value

    value = slicer.make(part, source, nodes, **fields)
    shaping, (value,) = emit(_as, (value,), (like.aval,), origin=op.origin, **fields)
    nodes += shaping
    return value


def _makers(nodes: Iterable[Node]) -> Mapping[Var, Op]:
    ops = (op for op in nodes if isinstance(op, Op) and op.primitive.name in _PASSED)
    return {var: op for op in ops for var in op.outputs}


def _as(aval: jax.core.ShapedArray, value: Any) -> Any:
    return with_type(value.reshape(aval.shape), aval)


def _join(axis: int, aval: jax.core.ShapedArray, *pieces: Any) -> Any:
    return with_type(jax.lax.concatenate(pieces, axis), aval)
