"""A Llama on a mesh: jipu against a hand-written `shard_map` pipeline, and planning from shapes.

The hand-written one is GPipe as one SPMD program, with each way of recomputing. Both leave the
"model" axis to XLA and sum the gradients over "data" once a step. They are timed in turn.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array, P
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

import jipu
from benchmarks.transformer import OPTIMIZER, update
from benchmarks.workers import machine
from examples import llama

AXES = ("stage", "data", "model")
LLAMA_3_70B = llama.Config(128_256, 8192, 80, 8192, 28_672, 64, 8, 128, stages=8)
POLICIES = {
    "nothing": jax.checkpoint_policies.everything_saveable,
    "all but matmuls": jax.checkpoint_policies.dots_saveable,
    "everything": jax.checkpoint_policies.nothing_saveable,
}


def specs_of(model: llama.Llama, layer_axis: str | None = None) -> Any:
    def spec(path: jax.tree_util.KeyPath, weight: Any) -> P:
        names = tuple(jax.tree_util.keystr(path[:-1], simple=True, separator=" ").split())
        own = llama.tensor_parallel().map_prefix(names, weight)
        return P(layer_axis, *own[1:]) if names[0] == "layers" else own

    return jax.tree.map_with_path(spec, model)


def jipu_step(micro_batches: int, model: llama.Llama, state: Any, windows: Array) -> Any:
    value, grads = jipu.value_and_grad(llama.loss, micro_batches=micro_batches)(model, windows)
    return *update(model, state, grads), value


def gpipe(policy: Any, layers: llama.Layer, inputs: Array) -> Array:
    stages, positions = jax.lax.axis_size("stage"), jnp.arange(inputs.shape[2])[None]

    @partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def apply(h: Array, layer: llama.Layer) -> tuple[Array, None]:
        return layer(h, positions), None

    def tick(received: Array, fresh: Array) -> tuple[Array, Array]:
        h = jnp.where(jax.lax.axis_index("stage") == 0, fresh, received)
        h, _ = jax.lax.scan(apply, h, layers)
        return jax.lax.ppermute(h, "stage", list(pairwise(range(stages)))), h

    drain = jnp.zeros((stages - 1, *inputs.shape[1:]))
    return jax.lax.scan(tick, drain[0], jnp.concatenate([inputs, drain]))[1][None, stages - 1 :]


def by_hand(policy: Any, micro_batches: int, model: llama.Llama, state: Any, windows: Array) -> Any:
    def loss(model: llama.Llama) -> Array:
        cut = windows.reshape(micro_batches, -1, windows.shape[1])
        h = jax.shard_map(
            partial(gpipe, policy),
            in_specs=(P("stage"), P(None, "data")),
            out_specs=P("stage", None, "data"),
            axis_names={"stage", "data"},
            check_vma=False,
        )(model.layers, model.embedding(cut[..., :-1]))[-1]
        h = jax.lax.with_sharding_constraint(h, P("stage", "data"))  # all stages share the head
        logits = model.embedding.attend(model.norm(h))
        return optax.softmax_cross_entropy_with_integer_labels(logits, cut[..., 1:]).mean()

    value, grads = jax.value_and_grad(loss)(model)
    return *update(model, state, grads), value


class Training:
    def __init__(self, step: Callable[..., Any], start: Any, windows: Array) -> None:
        self.step, self.state, self.windows, self.losses = step, start, windows, []

    def seconds(self) -> float:
        start = time.perf_counter()
        *self.state, value = jax.block_until_ready(self.step(*self.state, self.windows))
        self.losses.append(float(value))
        return time.perf_counter() - start


def contenders(mesh: Mesh, args: argparse.Namespace) -> dict[str, Training]:
    width, count = args.width, args.micro_batches
    config = llama.Config(1024, 128, 8, width, 4 * width, 4, 4, width // 4, stages=args.mesh[0])
    model = jax.device_get(jax.jit(lambda: llama.Llama(config, nnx.Rngs(0)))())
    start = jax.device_get((model, OPTIMIZER.init(model)))
    windows = np.random.default_rng(0).integers(1024, size=(count * mesh.shape["data"], 129))
    windows = jax.device_put(windows.astype("int32"), NamedSharding(mesh, P("data")))
    step = jipu.jit(
        partial(jipu_step, count), donate_argnums=(0, 1), in_shardings=(specs_of(model), None, None)
    )
    runs = {"jipu": Training(step, start, windows)}
    specs = specs_of(model, "stage")
    specs = specs, (optax.ScaleByAdamState(P(), specs, specs), *start[1][1:])
    for name, policy in POLICIES.items():
        function = partial(by_hand, policy, count)
        step = jax.jit(function, donate_argnums=(0, 1), out_shardings=(*specs, P()))
        runs[f"shard_map, recomputing {name}"] = Training(
            step, jax.device_put(start, specs), windows
        )
    return runs


def show_race(args: argparse.Namespace) -> None:
    with jax.set_mesh(mesh := jax.make_mesh(args.mesh, AXES, (AxisType.Auto,) * 3)):
        runs = contenders(mesh, args)
        times = np.array([[run.seconds() for run in runs.values()] for _ in range(2 + args.rounds)])
    for (name, run), own in zip(runs.items(), times[2:].T, strict=True):
        np.testing.assert_allclose(run.losses, runs["jipu"].losses, rtol=1e-3)
        ratio = np.median(own / times[2:, 0])
        print(f"{name}: {1e3 * np.median(own):.0f} ms, {ratio:.2f} times jipu's")


def show_planning() -> None:
    start = time.perf_counter()
    model = jax.eval_shape(lambda: llama.Llama(LLAMA_3_70B, nnx.Rngs(0)))
    report = jipu.jit(
        partial(jipu_step, 32),
        jipu.Options(mesh=AbstractMesh((8, 1, 8), AXES, (AxisType.Auto,) * 3)),
        donate_argnums=(0, 1),
        in_shardings=(specs_of(model), None, None),
    ).report(
        model, jax.eval_shape(OPTIMIZER.init, model), jax.ShapeDtypeStruct((32, 2049), "int32")
    )
    peaks = " ".join(f"{memory.total / 2**30:.1f}" for memory in report.memory)
    seconds = time.perf_counter() - start
    print(
        f"Llama-3-70B on {report.ipus} devices: reported in {seconds:.1f} s; modelled GiB: {peaks}"
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", type=int, nargs=3, default=[2, 2, 2], metavar=AXES)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args(argv)
    jipu.configure(devices=int(np.prod(args.mesh)))
    print(machine())
    show_planning()
    show_race(args)


if __name__ == "__main__":
    main()
