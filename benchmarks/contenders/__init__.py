"""Ways to run one step of the transformer. Each module has `build(job) -> Contender`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from benchmarks.transformer import OPTIMIZER, Params, Transformer

# Named pytrees: "loss", "params" and Adam's "momentum" after training, "outputs" after inference.
# Adam's update hides a wrongly scaled gradient; its momentum does not.
Results = dict[str, Any]


@dataclass(frozen=True)
class Job:
    model: Transformer
    training: bool
    devices: int  # for contenders that do not need exactly one, or one per stage
    rank: int = 0  # for contenders with a process per stage
    rendezvous: str = ""  # a file where those processes meet


@dataclass(frozen=True)
class Contender:
    step: Callable[[], object]  # returns once the step has finished
    results: Callable[[], Results]  # of the latest step, laid out as in `Transformer.init`


def trainer(
    step: Callable[..., Any],
    params: Params,
    batch: tuple[Any, Any],
    to_layers: Callable[[Params], Params] = lambda params: params,
    opt_state: Any = None,
) -> Contender:
    """Drive a compiled `(params, opt_state, x, y) -> (params, opt_state, loss)`."""
    opt_state = OPTIMIZER.init(params) if opt_state is None else opt_state
    loss = np.nan

    def run() -> None:
        nonlocal params, opt_state, loss
        params, opt_state, loss = jax.block_until_ready(step(params, opt_state, *batch))

    def results() -> Results:
        return {"loss": loss, "params": to_layers(params), "momentum": to_layers(opt_state[0].mu)}

    return Contender(run, results)


def predictor(predict: Callable[[], jax.Array]) -> Contender:
    """Drive a compiled forward pass."""
    return Contender(lambda: predict().block_until_ready(), lambda: {"outputs": predict()})
