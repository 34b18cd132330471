"""Marks a step that has no marks, so that its ops run where its arguments already are.

Weights that `auto_partition` or another step has spread over the IPUs then stay spread.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax.extend.core import Var

from jipu.frontend.layers import cut_scan, even_parts, scans_operands, stacks_of
from jipu.ir.ops import (
    Node,
    Op,
    Region,
    Stage,
    dependents,
    is_pipeline,
    pipelines,
    variables,
    walk,
)

Ipus = tuple[int, ...]  # one IPU, or those over which a stack is split


def is_unmarked(region: Region) -> bool:
    """Returns whether no mark gives any op a stage."""
    return not any(isinstance(node, Op) and node.stage for node in walk(region.ops))


def following_arguments(region: Region, homes: Mapping[Var, Ipus]) -> Region:
    """Returns `region`, with a mark on each op that applies an argument that has a home."""
    if not any(map(any, homes.values())):
        return region
    marker = _Marker(homes)
    if pipelines(region.ops):
        return replace(region, ops=marker.nodes(region.ops, None))
    # With no loop to tell, the model is everything but the stacks that its scans will split.
    stacks = {var for var, ipus in homes.items() if len(ipus) > 1}
    derived = dependents((op for op in region.ops if not _is_scan(op)), stacks)
    scanned = {var for op in filter(_is_scan, region.ops) for var in variables(stacks_of(op))}
    marker.cuts_scans = not derived.isdisjoint(scanned)
    model = set(region.inputs).difference(stacks if marker.cuts_scans else ())
    return replace(region, ops=marker.nodes(region.ops, model))


def _is_scan(node: Node) -> bool:
    return isinstance(node, Op) and scans_operands(node.operation.eqn)


class _Marker:
    def __init__(self, homes: Mapping[Var, Ipus]) -> None:
        self._homes = dict(homes)  # and of what is made from them outside the model
        # Stage ids cycle through these places, so that one id always means the same IPUs.
        singles = [(ipu,) for ipu in range(1 + max(map(max, homes.values())))]
        self._places = list(dict.fromkeys([*singles, *homes.values()]))
        self._latest: dict[Var, int] = {}  # the highest id of a stage that a value depends on
        self.cuts_scans = True

    def nodes(self, nodes: Sequence[Node], model: set[Var] | None) -> tuple[Node, ...]:
        """Marks the ops that depend on `model`, to which their results are added."""
        done: list[Node] = []
        for node in nodes:
            if isinstance(node, Op):
                done += self._op(node, model)
                continue
            for binder, atom in node.operands.items():
                if isinstance(atom, Var) and atom in self._homes and binder not in node.sliced:
                    self._homes[binder] = self._homes[atom]
            batch = set(node.sliced) if is_pipeline(node) else None
            done.append(replace(node, ops=self.nodes(node.ops, batch)))
        return tuple(done)

    def _op(self, op: Op, model: set[Var] | None) -> list[Op]:
        read = variables(op.inputs)
        placed = [var for var in read if var in self._homes]
        largest = max(placed, key=lambda var: var.aval.size, default=None)
        is_model = model is not None and not model.isdisjoint(read)
        if largest and not is_model:
            self._homes.update(
                (var, self._homes[largest]) for var in op.outputs if var.aval.size > 1
            )
        if model is None or not is_model:
            return [op]
        model.update(op.outputs)
        latest = max((self._latest.get(var, 0) for var in read), default=0)
        stacks = (
            [self._homes[var] for var in variables(stacks_of(op)) if var in placed]
            if _is_scan(op)
            else []
        )
        ops = [op]
        ipus: Ipus = max(stacks, key=len, default=())
        if len(ipus) > 1:
            stages = [Stage(latest := self._next_id(latest, (ipu,)), ipu) for ipu in ipus]
            ops = cut_scan(
                op, [part for part in even_parts(op.params["length"], stages) if part[0]]
            )
        elif largest and (len(ipus := self._homes[largest]) == 1 or not self.cuts_scans):
            latest = self._next_id(latest, ipus)
            ops = [replace(op, stage=Stage(latest, ipus[0], group=ipus if len(ipus) > 1 else ()))]
        self._latest.update(dict.fromkeys(op.outputs, latest))
        return ops

    def _next_id(self, latest: int, ipus: Ipus) -> int:
        """Returns the lowest id of a stage on `ipus` that is at least `latest`."""
        return latest + (self._places.index(ipus) - latest) % len(self._places)
