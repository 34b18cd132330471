"""Megatron's GPT as shapes, laid out as in the runs that its papers publish.

Those runs are of Megatron's code and not jipu's, so they check only the model of the hardware and
of the traffic. What Megatron fuses into a kernel that keeps only its input is a `jax.checkpoint`.
"""

import functools
import itertools
import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, P
from jax.lax import with_sharding_constraint as pin

import jipu
from jipu.mesh.grid import auto_mesh

PUBLISHED = Path(__file__).with_name("published_runs.json")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
VOCABULARY, DROPOUT = 51_200, 0.1  # Megatron's defaults


@dataclass(frozen=True)
class Run:
    """One published run. `recompute` is "full", "selective" (attention alone) or None."""

    name: str
    layers: int
    hidden: int
    heads: int
    sequence: int
    vocabulary: int | None
    gpu: str
    tensor: int
    pipeline: int
    data: int
    interleave: int
    micro_batch: int
    global_batch: int
    recompute: str | None
    sequence_parallel: bool
    schedule: str
    seconds: float
    peak_gb: float | None

    def report(self) -> jipu.Report:
        """Models the run. PyTorch may take all of a GPU's memory."""
        options = jipu.Options(
            mesh=auto_mesh({"stage": self.pipeline, "replica": self.data, "model": self.tensor}),
            target=replace(getattr(jipu.targets, self.gpu), memory_fraction=1),
            schedule=self._interleaved() if self.interleave > 1 else self.schedule,
            recompute="none",
            working_copies=True,
        )
        params = self._weights(options.mesh)
        tokens = jax.ShapeDtypeStruct((self.global_batch, self.sequence + 1), jnp.int32)
        state, key = jax.eval_shape(lambda p: (OPTIMIZER.init(p), jax.random.key(0)), params)
        return jipu.jit(self._step, options, donate_argnums=(0, 1)).report(
            params, state, tokens, key
        )

    def _interleaved(self) -> list[list[tuple[str, int, int]]]:
        """Returns Megatron's interleaved 1F1B, whose warm-up is longer than jipu's."""
        depth, rows = self.pipeline, []
        count = self.global_batch // (self.micro_batch * self.data)
        groups = [range(first, min(count, first + depth)) for first in range(0, count, depth)]
        for rank in range(depth):
            stages = range(rank, depth * self.interleave, depth)
            forward = [("F", s, m) for group in groups for s in stages for m in group]
            backward = [("B", s, m) for group in groups for s in stages[::-1] for m in group]
            ahead = min(len(forward), 2 * (depth - rank - 1) + (self.interleave - 1) * depth)
            steady = itertools.chain(*zip(forward[ahead:], backward, strict=False))
            rows.append([*forward[:ahead], *steady, *backward[len(forward) - ahead :]])
        return rows

    def _weights(self, mesh: Any) -> dict[str, Any]:
        def array(*shape: int, split: int | None = None) -> jax.ShapeDtypeStruct:
            spec = P() if split is None else P(*[None] * split, "model")
            return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=jax.NamedSharding(mesh, spec))

        def chunk(n: int, h: int = self.hidden) -> dict[str, Any]:
            columns = {"qkv": array(n, h, 3 * h, split=2), "up": array(n, h, 4 * h, split=2)}
            rows = {"out": array(n, h, h, split=1), "down": array(n, 4 * h, h, split=1)}
            return columns | rows | {"norm1": array(n, h), "norm2": array(n, h)} if n else {}

        count = self.pipeline * self.interleave
        lengths = [-(-self.layers // count)] * count
        if self.layers % count:  # the embedding and the head each take the place of a layer
            lengths[0] = lengths[-1] = lengths[0] - 1
        assert sum(lengths) == self.layers
        table = array(self.vocabulary or VOCABULARY, self.hidden, split=0)
        return {"table": table, "chunks": list(map(chunk, lengths)), "head": table}

    def _step(self, params: Any, state: Any, tokens: Array, key: Array) -> Any:
        count = self.global_batch // self.micro_batch
        loss, grads = jipu.value_and_grad(self._loss, micro_batches=count)(params, tokens, key)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    def _loss(self, params: Any, tokens: Array, key: Array) -> Array:
        layer = jax.checkpoint(self._layer) if self.recompute == "full" else self._layer
        h = pin(params["table"].astype(jnp.bfloat16)[tokens[:, :-1]], P())
        for number, chunk in enumerate(params["chunks"]):
            jipu.stage(number, ipu=number % self.pipeline).begin()
            if chunk:
                keys = jax.random.split(jax.random.fold_in(key, number), len(chunk["up"]))
                h, _ = jax.lax.scan(layer, self._residual(h), (chunk, keys))
            h = pin(h, P(None, "model"))  # each GPU sends only its part to the next stage
        logits = pin(h, P()) @ params["head"].astype(h.dtype).T
        logits = pin(logits, P(None, None, "model")).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    def _layer(self, h: Array, own: tuple[dict[str, Array], Array]) -> tuple[Array, None]:
        w, keys = jax.tree.map(jnp.bfloat16, own[0]), jax.random.split(own[1], 3)
        attend = jax.checkpoint(_attend) if self.recompute == "selective" else _attend
        qkv = self._columns(_norm(w["norm1"], h), w["qkv"]).reshape(*h.shape[:2], self.heads, 3, -1)
        mixed = attend(*jnp.unstack(qkv, axis=3), keys[0]).reshape(h.shape)
        h += _dropout(keys[1], self._residual(mixed @ w["out"]))
        wide = jax.checkpoint(jax.nn.gelu)(self._columns(_norm(w["norm2"], h), w["up"]))
        return self._residual(h + _dropout(keys[2], self._residual(wide @ w["down"]))), None

    def _columns(self, x: Array, weight: Array) -> Array:
        """Multiplies by a matrix whose columns are split. The backward pass gathers `x` again."""
        product = lambda x, weight: pin(pin(x, P()) @ weight, P(None, None, "model"))  # noqa: E731
        return (jax.checkpoint(product) if self.sequence_parallel else product)(x, weight)

    def _residual(self, h: Array) -> Array:
        return pin(h, P(None, "model") if self.sequence_parallel else P())


def _attend(q: Array, k: Array, v: Array, key: Array) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
    return jnp.einsum("bhqk,bkhd->bqhd", _dropout(key, _causal_softmax(scores)), v)


@jax.checkpoint
def _causal_softmax(scores: Array) -> Array:
    return jax.nn.softmax(jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -1e4))


@jax.checkpoint
def _norm(scale: Array, x: Array) -> Array:
    return scale * jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


def _dropout(key: Array, x: Array) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - DROPOUT, x.shape), x / (1 - DROPOUT), 0)


@functools.cache
def runs(path: Path = PUBLISHED) -> dict[str, Run]:
    """Reads runs from a JSON file."""
    rows = json.loads(path.read_text("utf-8"))
    return {row["name"]: Run(**{f.name: row[f.name] for f in fields(Run)}) for row in rows}
