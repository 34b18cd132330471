"""Varied steps for H100s, as shapes. `benchmarks.gpu_memory` and `tests/gpu_code` compile them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, P
from jax.experimental import pallas
from jax.experimental.pallas import triton
from jax.sharding import AbstractMesh, AxisType

import jipu
from benchmarks import memory_model
from benchmarks.llama3 import LLAMA_8B, LLAMA_70B, Llama3

WIDTH, HIDDEN, LAYERS, ROWS, MICRO_BATCHES, EXPERTS = 2048, 8192, 4, 2048, 4, 4
OPTIMIZER = optax.adamw(1e-3)
Weights = dict[str, Array]


@dataclass(frozen=True)
class Step:
    """A function, the shapes of its arguments, and its layout."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    in_shardings: Any = None
    donated: tuple[int, ...] = (0, 1)

    def jit(self, target: jipu.targets.Target = jipu.targets.H100) -> Any:
        options = jipu.Options(target=target, **self.options)
        return jipu.jit(
            self.function, options, donate_argnums=self.donated, in_shardings=self.in_shardings
        )


def mesh_of(**sizes: int) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def _dense(h: Array, w: Weights) -> Array:
    return h + jax.nn.gelu(h @ w["up"].astype(h.dtype)) @ w["down"].astype(h.dtype)


def _experts(h: Array, w: Weights) -> Array:
    """Deals the rows out to the experts in turn, across the axis "expert"."""

    @partial(jax.shard_map, in_specs=P("expert"), out_specs=P("expert"), axis_names={"expert"})
    def routed(h: Array, w: Weights) -> Array:
        sent = jax.lax.all_to_all(h.reshape(EXPERTS, -1, WIDTH), "expert", 0, 1, tiled=True)
        return jax.lax.all_to_all(_dense(sent, w), "expert", 1, 0, tiled=True).reshape(h.shape)

    return routed(h, w)


@jax.custom_vjp
def _halve(x: Array) -> Array:
    def kernel(source: Any, result: Any) -> None:
        result[...] = source[...] * 0.5

    block = pallas.BlockSpec((1, WIDTH), lambda row: (row, 0))
    return pallas.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x),),
        in_specs=[block],
        out_specs=block,
        compiler_params=triton.CompilerParams(),
    )(x)


_halve.defvjp(lambda x: (_halve(x), None), lambda _, cotangent: (_halve(cotangent),))


def mlp(
    layer: Callable[[Array, Weights], Array] = _dense,
    is_scanned: bool = True,
    specs: tuple[P, P, P] | None = None,
    experts: tuple[int, ...] = (),
    **options: Any,
) -> Step:
    """Returns AdamW's step for an MLP in two stages. `specs` are of "up", "down" and the batch."""

    def loss(params: Any, x: Array) -> Array:
        if is_scanned:
            with jipu.stages(range(2)):
                x, _ = jax.lax.scan(lambda h, w: (layer(h, w), None), x, params)
        for number, w in enumerate(() if is_scanned else params):
            x = jipu.stage(2 * number // LAYERS)(layer)(x, w)
        return jipu.stage(1)(lambda: jnp.mean(x.astype("float32") ** 2))()

    def step(params: Any, state: Any, x: Array) -> Any:
        value, grads = jipu.value_and_grad(loss, micro_batches=MICRO_BATCHES)(params, x)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def by_layer(make: Callable[[tuple[Any, ...], Any], Any], first: Any, *own: Any) -> Any:
        front = (first,) if is_scanned else ()
        one = {name: make(front, each) for name, each in zip(("up", "down"), own, strict=True)}
        return one if is_scanned else [one] * LAYERS

    def weight(front: tuple[int, ...], shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*front, *experts, *shape), "float32")

    params = by_layer(weight, LAYERS, (WIDTH, HIDDEN), (HIDDEN, WIDTH))
    x = jax.ShapeDtypeStruct((MICRO_BATCHES * ROWS, WIDTH), "bfloat16")
    shardings = specs and (by_layer(lambda a, b: P(*a, *b), None, *specs[:2]), None, specs[2])
    return Step(step, (params, jax.eval_shape(OPTIMIZER.init, params), x), options, shardings)


def generation(tokens: int = 1024, rows: int = 32, words: int = 32_000) -> Step:
    """Returns greedy decoding with a cache, in two stages."""

    def layer(position: Array, h: Array, own: tuple[Weights, Array]) -> tuple[Array, Array]:
        w, cache = own[0], own[1].at[:, position].set(h)
        scores = jax.nn.softmax(jnp.einsum("bd,btd->bt", h, cache))
        return _dense(jnp.einsum("bt,btd->bd", scores, cache), w), cache

    def generate(params: Any, token: Array) -> Array:
        def one(state: tuple[Array, Array], position: Array) -> Any:
            h = jipu.stage(0)(lambda: params["embedding"][state[0]])()
            with jipu.stages(range(2)):
                h, cache = jax.lax.scan(partial(layer, position), h, (params["layers"], state[1]))
            token = jipu.stage(1)(lambda: (h @ params["head"]).argmax(-1))()
            return (token, cache), token

        cache = jnp.zeros((LAYERS, len(token), tokens, WIDTH), "bfloat16")
        return jax.lax.scan(one, (token, cache), jnp.arange(tokens))[1].T

    array = partial(jax.ShapeDtypeStruct, dtype="bfloat16")
    layers = {"up": array((LAYERS, WIDTH, HIDDEN)), "down": array((LAYERS, HIDDEN, WIDTH))}
    params = {"embedding": array((words, WIDTH)), "layers": layers, "head": array((WIDTH, words))}
    args = params, jax.ShapeDtypeStruct((MICRO_BATCHES * rows,), "int32")
    return Step(jipu.pipeline(generate, micro_batches=MICRO_BATCHES), args, donated=())


def llama(model: Llama3, sizes: dict[str, int], **options: Any) -> Step:
    """Returns Llama's training step on a mesh of these sizes. The axis "model" splits tensors."""
    options |= {"mesh": mesh_of(**sizes, data=1), "auto_partition": sizes["stage"]}
    return Step(model.step, model.arguments(), options, model.specs() if "model" in sizes else None)


_TENSOR = P(None, "model"), P("model"), P()
_SMALL_LLAMA = Llama3(layers=4, width=2048, mlp_width=8192, micro_batches=4, tokens=2048)
# Small enough to compile in a test.
STEPS: dict[str, Callable[[], Step]] = {
    "scanned": mlp,
    "unrolled": partial(mlp, is_scanned=False),
    "tensor": partial(mlp, specs=_TENSOR, mesh=mesh_of(stage=2, model=2)),
    "data": partial(mlp, specs=(P(), P(), P("data")), mesh=mesh_of(stage=2, data=2)),
    "FSDP": partial(mlp, is_scanned=False, specs=(P("data"),) * 3, mesh=mesh_of(stage=2, data=2)),
    "experts": partial(
        mlp, _experts, specs=(P("expert"),) * 3, experts=(EXPERTS,), mesh=mesh_of(stage=2, expert=2)
    ),
    "replicas": partial(mlp, replicas=2),
    "sharded state": partial(mlp, is_scanned=False, replicas=2, shard_optimizer_state=True),
    "offloading": partial(mlp, offload_weights=True, offload_optimizer_state=True),
    "token loop": generation,
    "Pallas": partial(mlp, lambda h, w: _halve(_dense(h, w)), is_scanned=False),
    "Llama, replicas and tensor": partial(
        llama, _SMALL_LLAMA, {"stage": 2, "replica": 2, "model": 2}
    ),
}
LARGER_STEPS: dict[str, Callable[[], Step]] = {
    "GPipe, no recomputation": partial(mlp, schedule="gpipe", recompute="none"),
    "zero bubble": partial(mlp, is_scanned=False, schedule="zero_bubble"),
    "transformer, unfused attention": lambda: Step(*memory_model.transformer(1024, 1024)),
    "Llama, whole stages recomputed": partial(llama, _SMALL_LLAMA, {"stage": 2}, recompute="stage"),
    "Llama-3-8B": partial(llama, LLAMA_8B, {"stage": 4, "model": 2}),
    "Llama-3-70B": partial(
        llama, LLAMA_70B, {"stage": 8, "replica": 2, "model": 4}, shard_optimizer_state=True
    ),
}
