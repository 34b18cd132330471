"""Generating tokens on 2 CPU devices: speed, peak memory and the time to compile.

The model is the benchmarks' own small decoder, whose layers and caches are stacked. Every variant
makes the same tokens. Each round times them all in turn.
"""

import argparse
import os
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jipu
from benchmarks.peak_memory import MALLOC, highest_bytes, settled_bytes
from benchmarks.serving import in_turn, spread
from benchmarks.workers import in_fresh_process, machine

Params = dict[str, Any]
PARTS = "idle", "speed", "compile", "memory"


@dataclass(frozen=True)
class Decoder:
    stages: int = 2
    layers: int = 8
    width: int = 256
    heads: int = 4
    vocabulary: int = 512
    slots: int = 128  # of the cache
    rows: int = 8
    micro_batches: int = 2
    tokens: int = 64

    def arguments(self) -> tuple[Params, np.ndarray]:
        random, width = np.random.default_rng(0), self.width

        def matrix(*shape: int) -> np.ndarray:
            return random.standard_normal(shape, np.float32) * shape[-2] ** -0.5

        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        layers = {n: matrix(self.layers, a * width, b * width) for n, (a, b) in sizes.items()}
        ends = {"embedding": matrix(self.vocabulary, width), "head": matrix(width, self.vocabulary)}
        return {"layers": layers, **ends}, np.arange(self.rows, dtype=np.int32)

    def empty_cache(self, rows: int) -> tuple[Array, Array]:
        empty = jnp.zeros((self.layers, rows, self.heads, self.slots, self.width // self.heads))
        return empty, empty

    def layer(self, position: Array, h: Array, own: Any) -> tuple[Array, Any]:
        weights, cache = own
        mixed = jax.nn.standardize(h) @ weights["qkv"]
        q, *new = jnp.split(mixed.reshape(len(h), self.heads, 1, -1), 3, -1)
        keys, values = (
            c.at[:, :, position].set(x[:, :, 0]) for c, x in zip(cache, new, strict=True)
        )
        scores = jnp.einsum("bhqd,bhsd->bhqs", q, keys) * q.shape[-1] ** -0.5
        shares = jax.nn.softmax(scores, where=jnp.arange(self.slots) <= position)
        h += (shares @ values).reshape(h.shape) @ weights["out"]
        h += jax.nn.relu(jax.nn.standardize(h) @ weights["up"]) @ weights["down"]
        return h, (keys, values)

    def step(self, params: Params, token: Array, cache: Any, position: Array) -> tuple[Array, Any]:
        with jipu.stage(0):
            h = params["embedding"][token]
        with jipu.stages(range(self.stages)):
            h, cache = lax.scan(partial(self.layer, position), h, (params["layers"], cache))
        with jipu.stage(self.stages - 1):
            return (h @ params["head"]).argmax(-1), cache

    def loop(self, step: Any, params: Params, token: Array, cache: Any) -> tuple[Array, Any]:
        def one(state: Any, position: Array) -> tuple[Any, Array]:
            token, cache = step(params, *state, position)
            return (token, cache), token

        (_, cache), tokens = lax.scan(one, (token, cache), jnp.arange(self.tokens))
        return tokens.T, cache

    def whole_batch(self, params: Params, token: Array) -> Array:
        return self.loop(self.step, params, token, self.empty_cache(len(token)))[0]

    def in_flight(self, params: Params, token: Array) -> Array:
        return jipu.pipeline(self.whole_batch, micro_batches=self.micro_batches)(params, token)

    def draining(self, params: Params, token: Array) -> Array:
        """The loop outside the pipeline, which then empties at every token."""
        axes: Any = {"in_axes": (None, 0, 1, None), "out_axes": (0, 1)}
        step = jipu.pipeline(self.step, micro_batches=self.micro_batches, **axes)
        return self.loop(step, params, token, self.empty_cache(len(token)))[0]

    def with_given_cache(self, params: Params, token: Array, cache: Any) -> tuple[Array, Any]:
        axes: Any = {"in_axes": (None, 0, 1), "out_axes": (0, 1)}
        loop = partial(self.loop, self.step)
        return jipu.pipeline(loop, micro_batches=self.micro_batches, **axes)(params, token, cache)


def speed(model: Decoder, rounds: int) -> str:
    params, token = model.arguments()
    variants = {}
    for name, function in ("in flight", model.in_flight), ("draining", model.draining):
        step = jipu.jit(function).compile(params, token)
        variants[name] = partial(step, *jax.device_put((params, token), step.input_shardings))
    whole = jax.device_put((params, token))
    variants["jax.jit"] = partial(jax.jit(model.in_flight), *whole)
    variants["jax.jit, whole batch"] = partial(jax.jit(model.whole_batch), *whole)
    results = [np.asarray(call()) for call in variants.values()]
    agreeing = min((tokens == results[0]).mean() for tokens in results)
    waiting = [lambda call=call: call().block_until_ready() for call in variants.values()]
    rates = model.rows * model.tokens / in_turn(waiting, rounds)  # type: ignore[arg-type]
    lines = [f"{model}\n  in flight: {np.median(rates[0]):.0f} tokens a second"]
    for name, own in list(zip(variants, rates, strict=True))[1:]:
        lines.append(f"  {name}: {np.median(own):.0f}; speed-up {spread(rates[0] / own, '.2f')}")
    return "\n".join([*lines, f"  tokens that agree: {agreeing:.0%}"])


def memory(model: Decoder, form: str) -> float:
    """The peak with the weights on their devices, over the size of weights and caches."""
    jipu.configure(devices=2)
    cache = jax.eval_shape(partial(model.empty_cache, model.rows))
    types = (*jax.eval_shape(lambda: jax.tree.map(jnp.asarray, model.arguments())), cache)
    if form == "with_given_cache":
        step = jipu.jit(model.with_given_cache, donate_argnums=2).compile(*types)
    else:
        step = jipu.jit(getattr(model, form)).compile(*(types := types[:2]))
    baseline = settled_bytes()
    args = jax.tree.map(
        lambda x, at: jnp.ones(x.shape, x.dtype, device=at), types, step.input_shardings
    )
    jax.block_until_ready(args)
    peak = highest_bytes(lambda: jax.block_until_ready(step(*args))) - baseline
    return peak / sum(4 * x.size for x in jax.tree.leaves((types[0], cache)))


def idle(model: Decoder) -> str:
    args = model.arguments()
    flying, draining = (
        jipu.jit(f).report(*args).schedule for f in (model.in_flight, model.draining)
    )
    shares = f"{flying.bubble:.1%} in flight, {draining.bubble:.1%} draining"
    return f"{model}\n  modelled idle share: {shares}"


def compile_seconds(model: Decoder) -> float:
    jipu.configure(devices=2)
    args, start = model.arguments(), time.perf_counter()
    jipu.jit(model.in_flight).compile(*args)
    return time.perf_counter() - start


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args(argv)
    parts = set(args.parts or PARTS)
    if args.rounds < 1 or parts.difference(PARTS):
        parser.error(f"Give at least 1 round, and parts among {', '.join(PARTS)}.")
    print(f"{machine()}; {args.rounds} rounds", flush=True)
    if "idle" in parts:
        print(idle(Decoder(stages=4, layers=16, width=512, micro_batches=4)), flush=True)
    for model in SPEED_MODELS if "speed" in parts else ():
        print(speed(model, args.rounds), flush=True)
    for count in (16, 1024, 65536) if "compile" in parts else ():
        seconds = in_fresh_process(compile_seconds, Decoder(tokens=count))
        print(f"Compiling for {count} tokens: {seconds:.2f} s", flush=True)
    os.environ.update(MALLOC)
    for form in ("in_flight", "draining", "with_given_cache") if "memory" in parts else ():
        ratio = in_fresh_process(memory, MEMORY_MODEL, form)
        print(f"Peak memory, {form}: {ratio:.2f} times the weights and caches", flush=True)


SPEED_MODELS = [Decoder(width=64, layers=16), Decoder(), Decoder(width=512, tokens=16)]
# 200 MB of weights, and 270 MB of caches.
MEMORY_MODEL = Decoder(layers=16, width=512, slots=512, micro_batches=4, tokens=8)

if __name__ == "__main__":
    jipu.configure(devices=2)
    main()
