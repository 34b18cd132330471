"""Converts the equation of a micro-batch loop into the `Loop` that later passes work on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jipu.frontend.loop_primitive import all_results, running_means
from jipu.frontend.settings import Settings
from jipu.ir.ops import Atom, Loop, Origin, Region, Result


def loop_record(
    eqn: JaxprEqn,
    args: Sequence[Atom],
    outputs: Sequence[Var],
    body: Region,
    captured: Sequence[Var],
    origin: Origin,
    has_gradients: bool = False,
) -> Loop:
    """Returns the `Loop` for `eqn`, given its flattened `body` and the constants `captured`.

    If the body already `has_gradients` among its outputs, it is not differentiated again.
    """
    wrt = () if has_gradients else eqn.params["wrt"]
    values = body.outputs[1:] if wrt else body.outputs
    collected = zip(
        [*values, *(body.inputs[i] for i in wrt)], all_results(eqn.params), outputs, strict=True
    )
    means = running_means(eqn.params)
    results = [
        Result(value, how, output, is_gradient=position >= len(values), is_mean=position in means)
        for position, (value, (_, how), output) in enumerate(collected)
    ]
    # A lone micro-batch hands its state to no other, so any stage may read it.
    for position, (i, name) in enumerate(eqn.params["carried"]):
        if eqn.params["micro_batches"] > 1:
            results[position] = replace(results[position], replaces=body.inputs[i], name=name)
    return Loop(
        inputs=(*args, *captured),
        binders=(*body.inputs, *captured),
        sliced=frozenset(
            v for v, cut in zip(body.inputs, eqn.params["sliced"], strict=True) if cut
        ),
        ops=body.ops,
        objective=body.outputs[0] if wrt else None,
        results=tuple(results),
        length=eqn.params["micro_batches"],
        origin=origin,
        parameters=frozenset(body.inputs[i] for i in wrt),
        context=functools.partial(_as_written, eqn.params["settings"], eqn.ctx),
    )


@contextlib.contextmanager
def _as_written(settings: Settings, equation_context: Any) -> Iterator[None]:
    with settings.applied(), equation_context.manager:
        yield
