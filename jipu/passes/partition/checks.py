"""Refuses marks and options that cannot hold together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from jipu import compat
from jipu.errors import refusal
from jipu.frontend.effects import DRAWS
from jipu.frontend.numbering import check_marked
from jipu.ir.cost import has_contraction
from jipu.ir.ops import FIRST_STAGE, Loop, Node, Op, Region, Stage, is_outer_loop, is_pipeline, walk
from jipu.options import STAGE_AXIS, Options
from jipu.targets import reserved_ipus

HOW_TO_LOOP = (
    "Call the model through jipu.value_and_grad or jipu.pipeline, and not inside a cond, a "
    "while_loop, jax.grad, jax.jvp or checkify, where the loop runs as a plain scan."
)


def check_strict(region: Region) -> None:
    """Refuses an unmarked op of the model after the first mark."""
    nodes = list(walk(region.ops))
    models = [node.ops for node in nodes if is_pipeline(node)]
    for loop in (x for x in filter(is_outer_loop, nodes) if x.in_flight or not models):
        # A loop across stages also counts and collects, in ops that the user cannot mark.
        ops = (op for op in walk(loop.ops) if isinstance(op, Op))
        check_marked(op for op in ops if op.stage or has_contraction(op))
    if not any(isinstance(node, Loop) for node in nodes):
        models = [region.ops]
    for model in models:
        check_marked(model)


def unify_stages(nodes: Sequence[Node]) -> tuple[Node, ...]:
    """Gives all ops with one stage id the same IPU and name, within each loop and outside them."""
    stages: dict[int, Stage] = {}
    for node in nodes:
        if isinstance(node, Op) and node.stage is not None:
            known = stages.setdefault(node.stage.id, node.stage)
            if known.ipu != node.stage.ipu:
                raise refusal(
                    f"Stage {known.id} is marked for IPU {known.ipu} and for IPU {node.stage.ipu}.",
                    "A stage runs on one IPU: give both marks the same ipu, or different ids.",
                    node.origin.source,
                )
            if not known.name:
                stages[known.id] = node.stage

    def unified(node: Node) -> Node:
        if isinstance(node, Loop):
            return replace(node, ops=unify_stages(node.ops))
        stage = node.stage and stages[node.stage.id]
        return node if stage == node.stage else replace(node, stage=stage)

    return tuple(map(unified, nodes))


def check_options(region: Region, options: Options, is_initialiser: bool) -> None:
    """Refuses options that the partitioned `region` cannot honour."""
    nodes = list(walk(region.ops))
    ops = [node for node in nodes if isinstance(node, Op)]
    stages = {op.stage or FIRST_STAGE for op in ops} or {FIRST_STAGE}
    if not is_initialiser:  # which has no loop: each replica makes its own copy of the results
        _check_replicas(nodes, options)
    if isinstance(options.recompute, Mapping):
        ids = sorted({stage.id for stage in stages})
        for missing in sorted(set(options.recompute) - set(ids)):
            raise refusal(
                f"recompute names stage {missing}, which does not exist.",
                f"The stages are {', '.join(map(str, ids))}.",
            )
    if options.replicas > 1:
        shared_out = {op for node in nodes if is_pipeline(node) for op in node.ops}
        for op in (op for op in ops if op not in shared_out and DRAWS in op.effects):
            raise refusal(
                "lax.rng_uniform is outside the micro-batch loop or in a token loop, where each "
                "replica would draw other numbers for one value.",
                "Use jax.random.uniform, with a key.",
                op.origin.source,
            )
    if len({stage.id for stage in stages}) > 1 or options.replicas > 1:
        for op in ops:
            if any(map(compat.is_ordered, op.effects)):
                raise refusal(
                    f"{op.primitive.name} has an ordered effect, but stages and replicas run in "
                    "no fixed order.",
                    "Leave out ordered=True.",
                    op.origin.source,
                )


def check_on_mesh(stages: Iterable[Stage], options: Options) -> None:
    """Refuses a stage on an IPU that the mesh does not have."""
    size = options.mesh.shape[STAGE_AXIS] if options.mesh else None
    for stage in (stage for stage in stages if size and max(stage.ipus) >= size):
        raise refusal(
            f'A stage is on IPU {max(stage.ipus)}, but the mesh\'s axis "stage" has size {size}.',
            "Make that axis longer, or put several stages on one IPU, as in "
            "jipu.stages(range(4), ipus=[0, 1, 0, 1]).",
            stage.source or None,
        )


def check_ipus(ipus: int, options: Options) -> None:
    """Refuses options that do not suit a replica of this many IPUs."""
    each = options.replicas
    if (mesh := options.mesh) is not None:
        ipus, each = mesh.shape[STAGE_AXIS], mesh.size // mesh.shape[STAGE_AXIS]
    reserved = reserved_ipus(ipus * each, options.target, options.auto_round_ipus)
    proportion = options.available_memory_proportion
    if isinstance(proportion, tuple) and len(proportion) not in (
        ipus,
        reserved // each,
    ):
        raise refusal(
            f"available_memory_proportion has {len(proportion)} entries, but a replica uses "
            f"{ipus} IPU(s).",
            "Give one for each, or a single number.",
        )


def _check_replicas(nodes: Sequence[Node], options: Options) -> None:
    loops = [node for node in nodes if is_pipeline(node)]
    generates = any(isinstance(node, Loop) and node.in_flight for node in nodes)
    for loop in loops:
        if loop.length % options.replicas:
            raise refusal(
                f"{loop.length} micro-batches cannot be shared equally by "
                f"{options.replicas} replicas.",
                f"Make micro_batches a multiple of {options.replicas}, or change replicas.",
                loop.origin.source,
            )
    if options.replicas > 1 and not loops and not generates and options.mesh is None:
        raise refusal(
            f"replicas={options.replicas}, but there is no micro-batch loop to share out.",
            f"{HOW_TO_LOOP} Or leave replicas at 1.",
        )
