"""Lets the planner cut inside a scan over layers, by showing it one short scan for each layer.

    scan(layer, h, ws)   ->   scan(layer, scan(layer, h, ws[:1]), ws[1:])

That form serves only the estimates. The real scan is then cut where the stage changes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax.extend.core import Var, primitives

from jipu import compat
from jipu.frontend.layers import cut_scan, scans_operands
from jipu.frontend.marks import Mark
from jipu.ir.cost import has_contraction
from jipu.ir.ops import Loop, Op, Stage, dependents, variables
from jipu.passes.split.rewrite import loop_in_pieces
from jipu.report.choices import ScanRecord

# A longer scan is cut only between groups of iterations, so that planning stays quick.
_MOST_PARTS = 128
_ASSUMED = "assumed for an estimate"

# Maps each scan to the short scans that stand for its layers, in the order that they run.
Layers = Mapping[Op, Sequence[Op]]


def layer_by_layer(loop: Loop) -> tuple[Loop, Layers]:
    """Returns `loop` with each unmarked scan over layers split up, and the scans' layers."""
    batch = dependents(loop.ops, loop.sliced)
    parts = {
        # The profile tells ops apart by their origins.
        scan: [replace(op, origin=replace(op.origin)) for op in cut_scan(scan, _singly(scan))]
        for scan in loop.ops
        if is_over_layers(scan, batch)
    }
    if not parts:
        return loop, {}
    layers = {
        scan: [op for op in ops if op.primitive is primitives.scan_p] for scan, ops in parts.items()
    }
    # With a stage for each layer, the stacks are split into their layers.
    every = enumerate(layer for own in layers.values() for layer in own)
    assumed = {layer: replace(layer, stage=Stage(n, n, _ASSUMED)) for n, layer in every}
    ops = [assumed.get(new, new) for op in loop.ops for new in parts.get(op, [op])]
    loop = loop_in_pieces(replace(loop, ops=tuple(ops)))
    ops = [
        replace(op, stage=None) if op.stage and op.stage.name == _ASSUMED else op for op in loop.ops
    ]
    by_origin = {op.origin: op for op in ops if op.primitive is primitives.scan_p}
    return replace(loop, ops=tuple(ops)), {
        scan: [by_origin[layer.origin] for layer in own] for scan, own in layers.items()
    }


def in_stages(scan: Op, layers: Sequence[Op], stages: Mapping[Op, Stage]) -> list[Op]:
    """Returns the ops of `scan`, cut wherever the stage of its `layers` changes."""
    runs = itertools.groupby(layers, stages.__getitem__)
    return cut_scan(scan, [(sum(op.params["length"] for op in run), stage) for stage, run in runs])


def scan_record(scan: Op, layers: Sequence[Op], stages: Mapping[Op, Stage]) -> ScanRecord:
    iterations = [stages[layer] for layer in layers for _ in range(layer.params["length"])]
    lengths = [len(list(run)) for _, run in itertools.groupby(iterations)]
    parts = tuple((stage.id, stage.ipu) for stage in iterations[:: math.gcd(*lengths)])
    return ScanRecord(scan.origin.source, f"jipu.{Mark(None, None, None, False, parts=parts)}")


def is_over_layers(op: Op, batch: set[Var]) -> bool:
    """Returns whether `op` is an unmarked scan that takes the batch through stacked weights."""
    if op.stage is not None or not scans_operands(op.operation.eqn) or op.params["length"] < 2:
        return False
    stacks = variables(op.inputs[sum(compat.scan_layout(op.params)) :])
    has_weights = any(var not in batch and var.aval.ndim > 2 for var in stacks)
    return has_weights and has_contraction(op) and not batch.isdisjoint(op.outputs)


def _singly(scan: Op) -> list[tuple[int, Stage | None]]:
    length = scan.params["length"]
    iterations = -(-length // _MOST_PARTS)
    return [(min(iterations, length - start), None) for start in range(0, length, iterations)]
