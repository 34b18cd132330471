"""Whether a loop across stages can stay a loop inside a micro-batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jipu.errors import Error, refusal
from jipu.ir.ops import Op, Origin, Region, Stage, variables
from jipu.options import Options


class Obstacle(NamedTuple):
    """Why the loops of a micro-batch must be unrolled, and how to get around it."""

    reason: str
    fix: str


def obstacle_of(loop: Mapping[str, Any], options: Options, is_nested: bool) -> Obstacle | None:
    """`loop` has the parameters of the micro-batch loop's primitive."""
    if loop["wrt"]:
        return Obstacle("it is differentiated", "run it under jipu.pipeline, without gradients")
    if is_nested:
        return Obstacle("its micro-batch loop is inside another", "use a single micro-batch loop")
    if loop["carried"] and loop["micro_batches"] > 1:
        return Obstacle(
            "its micro-batches hand on state with carry=",
            "leave carry= out: cut the state with the batch, or return it with collect=",
        )
    if options.replicas > 1:
        return Obstacle(f"there are {options.replicas} replicas", "leave replicas at 1")
    if options.auto_partition is not None:
        return Obstacle("auto_partition is set", "mark the stages and leave auto_partition out")
    return None


def cannot_roll(eqn: JaxprEqn, stages: set[Stage], obstacle: Obstacle, origin: Origin) -> Error:
    thing = "while_loop" if eqn.primitive.name == "while" else "scan"
    return refusal(
        f"A {thing} spans {' and '.join(map(str, sorted(stages)))} and goes back from "
        f"{max(stages)} on each trip. It cannot be split, since {obstacle.reason}.",
        f"Keep it inside one stage, or {obstacle.fix}.",
        origin.source,
    )


def flows_back(body: Region, carried: Sequence[Var]) -> bool:
    """Whether a stage reads what a later one made in the trip before. The body's first outputs
    replace `carried`."""
    ops = [node for node in body.ops if isinstance(node, Op) and not node.transposed]
    latest: dict[Var, Stage] = {}
    for _ in range(2):
        for op in ops:
            sources = [latest[var] for var in variables(op.inputs) if var in latest]
            if op.stage and sources and max(sources).id > op.stage.id:
                return True
            if stage := op.stage or max(sources, default=None):
                latest.update(dict.fromkeys(op.outputs, stage))
        pairs = zip(carried, body.outputs, strict=False)
        latest = {var: latest[x] for var, x in pairs if isinstance(x, Var) and x in latest}
    return False
