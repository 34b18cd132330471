"""The memory model against its references: Graphcore's published figures, and XLA's own.

XLA's peak for a device is the most, over the calls of a compiled step, of the live buffers plus
what `memory_analysis()` gives for that call's outputs and temporaries. Nothing is timed or run.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.core import ShapedArray

import jipu
from benchmarks import published, shipped
from benchmarks.transformer import OPTIMIZER, Transformer
from jipu.cost.levels import Levels
from jipu.ir.cost import size_bytes
from jipu.lower.liveness import shard_bases
from jipu.options import RECOMPUTE_MODES
from jipu.plan.types import Run
from jipu.run.compile import unit_of
from jipu.run.devices import struct_of

Case = tuple[Callable[..., Any], tuple[Any, ...]]


def xla_peaks(executable: jipu.Executable) -> list[int]:
    """Bytes on a device of each IPU, for a step with one replica and no loop around it."""
    executor = executable._executor
    lowered = executor.lowered
    arrays = (struct_of(buffer, lowered.devices) for buffer in lowered.plan.buffers)
    sizes = [size_bytes(ShapedArray(x.sharding.shard_shape(x.shape), x.dtype)) for x in arrays]
    for slot in shard_bases(lowered.plan):  # a stage's part of a stack is no copy
        sizes[slot] = 0
    added = {}
    for run in (each for each in lowered.plan.walk() if isinstance(each, Run)):
        analysis = executor.compiled[unit_of(run, lowered)].memory_analysis()
        made = sum(sizes[slot] for slot in run.outputs)
        added[run.task] = made + analysis.temp_size_in_bytes - analysis.alias_size_in_bytes
    curves = Levels(lowered, sizes, lambda run: added[run.task], frees_arguments=False).curves
    return [max(moment.bytes for moment in curves[ipu]) for ipu in range(lowered.plan.ipus)]


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _training(loss: Callable[..., Array], params: Any, *batch: Any) -> Case:
    def step(params: Any, state: Any, *batch: Array) -> Any:
        value, gradients = jipu.value_and_grad(loss, micro_batches=4)(params, *batch)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step, (params, jax.eval_shape(OPTIMIZER.init, params), *batch)


def mlp(width: int = 256, rows: int = 512, layers: int = 6, dtype: Any = jnp.float32) -> Case:
    def loss(params: Any, x: Array, y: Array) -> Array:
        for index, (w, b) in enumerate(params):
            with jipu.stage(2 * index // layers):
                x = jax.nn.gelu(x @ w + b)
        return jnp.mean((x - y) ** 2)

    batch = _floats(4 * rows, width)
    args = [(_floats(width, width), _floats(width))] * layers, batch, batch
    return _training(loss, *jax.tree.map(lambda leaf: leaf.update(dtype=dtype), args))


def cnn(
    channels: int = 32, size: int = 32, images: int = 8, layers: int = 4, pool: int = 0
) -> Case:
    def loss(params: Any, x: Array, labels: Array) -> Array:
        for index, (w, b) in enumerate(params["convs"]):
            with jipu.stage(2 * index // layers):
                x = lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, _NHWC)
                x = jax.nn.relu(x + b)
                if pool:
                    x = lax.reduce_window(
                        x, -jnp.inf, lax.max, (1, pool, pool, 1), (1, 2, 2, 1), "SAME"
                    )
        return published.cross_entropy(x.mean((1, 2)) @ params["dense"], labels)

    convs = [
        (_floats(3, 3, n, channels), _floats(channels)) for n in [3] + [channels] * (layers - 1)
    ]
    params = {"convs": convs, "dense": _floats(channels, 10)}
    return _training(loss, params, _floats(4 * images, size, size, 3), _floats(4 * images, 10))


def transformer(width: int = 128, tokens: int = 128, layers: int = 4, **fields: Any) -> Case:
    model = Transformer(layers, width, tokens, micro_batches=4, cuts=(layers // 2,), **fields)
    params, batch = jax.eval_shape(lambda: (model.init(), model.batch()))
    return _training(model.loss, params, *batch)


_NHWC = "NHWC", "HWIO", "NHWC"
CASES = {
    "MLP": mlp,
    "bfloat16 MLP": lambda: mlp(dtype=jnp.bfloat16),
    "CNN": cnn,
    "max-pooling CNN": lambda: cnn(pool=3),
    "transformer": transformer,
}


def against_xla(case: Case, recompute: str) -> list[tuple[int, int]]:
    """The predicted bytes and XLA's, for each device."""
    function, args = case
    step = jipu.jit(function, jipu.Options(recompute=recompute), donate_argnums=(0, 1))
    executable = step.compile(*args)
    predicted = [memory.total for memory in executable.report.memory]
    return list(zip(predicted, xla_peaks(executable), strict=True))


def _row(name: str, modelled: int, reference: int) -> str:
    return f"{name:40}{modelled:>14,}{reference:>14,}{modelled / reference - 1:>+9.1%}"


def show_published() -> None:
    print(f"\n{'Bytes on MK2':40}{'model':>14}{'published':>14}{'error':>9}")
    for name, (report, reference) in published.TOTALS.items():
        print(_row(name, report().memory[0].total, reference), flush=True)
    for name, (report, fits) in published.VERDICTS.items():
        fullest = max(memory.max_tile / memory.bytes_per_tile for memory in report().memory)
        print(f"{name:40}{fullest:>4.0%} of a tile{'fits' if fits else 'too large':>14}")


def show_shipped() -> None:
    print(f"\n{'Training on MK2':16}{'overflow':>10}{'published':>11}  each IPU's fullest tile")
    for name, (report, published_ipus) in shipped.OVERFLOWS.items():
        memories = report().memory
        ipus = [memory.ipu for memory in memories if not memory.fits]
        shares = " ".join(f"{m.max_tile / m.bytes_per_tile:.0%}" for m in memories)
        print(f"{name:16}{ipus!s:>10}{published_ipus!s:>11}  {shares}", flush=True)


def show_xla() -> None:
    print(f"\n{f'Bytes per device, JAX {jax.__version__}':40}{'model':>14}{'XLA':>14}{'error':>9}")
    for name, case in CASES.items():
        for recompute in RECOMPUTE_MODES:
            for ipu, pair in enumerate(against_xla(case(), recompute)):
                print(_row(f"{name}, {recompute}, IPU {ipu}", *pair), flush=True)


PARTS = {"published": show_published, "shipped": show_shipped, "xla": show_xla}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args(argv).parts
    jipu.configure(devices=2)
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    main()
