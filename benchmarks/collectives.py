"""The modelled bytes of each kind of collective, against those that XLA compiles for H100s.

It needs `pip install "jipu[cuda]"`, and no GPU.
"""

import argparse
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, P

import jipu
from jipu.mesh.grid import auto_mesh

LAYERS, WIDTH, HEAD, VOCABULARY, TOKENS, ROWS, EXPERTS = 4, 512, 64, 2048, 256, 16, 8
# Kinds that are less than this share of a step's traffic, such as the sums of a loss, are ignored.
NEGLIGIBLE = 0.01


@dataclass(frozen=True)
class Case:
    """A small language model's training step. Each field that names a mesh axis uses it."""

    mesh: dict[str, int]
    layer: str = "mlp"  # or "gated", "attention", "cudnn", "experts" or "by hand"
    data: str | None = None
    model: str | None = None
    fsdp: str | None = None
    sequence: str | None = None
    vocabulary: str | None = None
    is_scanned: bool = True
    is_training: bool = True
    options: dict[str, Any] = field(default_factory=dict)

    def weights(self) -> dict[str, tuple[tuple[int, ...], P]]:
        columns, rows = P(self.fsdp, self.model), P(self.model, self.fsdp)
        if self.layer == "experts":
            return dict.fromkeys(("up", "down"), ((EXPERTS, WIDTH, WIDTH), P(self.data)))
        if self.layer in ("attention", "cudnn"):
            square = WIDTH, WIDTH
            return dict.fromkeys("qkv", (square, columns)) | {"down": (square, rows)}
        names = ("up", "gate") if self.layer == "gated" else ("up",)
        wide = dict.fromkeys(names, ((WIDTH, 4 * WIDTH), columns))
        return wide | {"down": ((4 * WIDTH, WIDTH), rows)}

    def mix(self, w: dict[str, Array], x: Array) -> Array:
        pin = jax.lax.with_sharding_constraint
        if self.layer == "by hand":
            specs = P(self.data), P(None, self.model), P(self.model)
            mlp = lambda x, up, down: jax.lax.psum(jnp.tanh(x @ up) @ down, self.model)  # noqa: E731
            return jax.shard_map(mlp, in_specs=specs, out_specs=specs[0])(x, w["up"], w["down"])
        if self.layer == "experts":  # each takes an equal part of every row
            x = pin(x.reshape(len(x), EXPERTS, -1, WIDTH), P(self.data))
            x = jnp.tanh(jnp.einsum("betd,edf->betf", pin(x, P(None, self.data)), w["up"]))
            x = pin(jnp.einsum("betd,edf->betf", x, w["down"]), P(None, self.data))
            return pin(x, P(self.data)).reshape(len(x), TOKENS, WIDTH)
        if self.layer in ("attention", "cudnn"):
            heads = ((x @ w[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
            wide = jax.nn.dot_product_attention(
                *(pin(each, P(self.data, None, self.model)) for each in heads),
                is_causal=True,
                implementation="cudnn" if self.layer == "cudnn" else "xla",
            ).reshape(x.shape)
        else:
            wide = jax.nn.gelu(x @ w["up"]) * (x @ w["gate"] if "gate" in w else 1)
        return pin(wide, P(self.data, None, self.model)) @ w["down"]

    def loss(self, params: dict[str, Any], tokens: Array) -> Array:
        pin, residual = jax.lax.with_sharding_constraint, P(self.data, self.sequence)

        def layer(h: Array, w: dict[str, Array]) -> tuple[Array, None]:
            x = pin(h * jax.lax.rsqrt((h * h).mean(-1, keepdims=True)), P(self.data))
            return pin(h + self.mix(jax.tree.map(jnp.bfloat16, w), x), residual), None

        h, stages = pin(jnp.bfloat16(params["table"][tokens]), residual), self.mesh["stage"]
        if self.is_scanned:
            with jipu.stages(range(stages)):
                h, _ = jax.lax.scan(layer, h, params["layers"])
        else:
            for number, w in enumerate(params["layers"]):
                h, _ = jipu.stage(number * stages // LAYERS)(layer)(h, w)
        logits = pin(h, P(self.data)) @ jnp.bfloat16(params["head"])
        logits = jnp.float32(pin(logits, P(self.data, None, self.vocabulary)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()

    def step(self, params: dict[str, Any], tokens: Array) -> Any:
        if not self.is_training:
            return jipu.pipeline(self.loss, micro_batches=2)(params, tokens)
        loss, gradients = jipu.value_and_grad(self.loss, micro_batches=2)(params, tokens)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradients), loss

    def jitted(self) -> tuple[Any, tuple[Any, ...]]:
        """Returns the step, and the shapes of its arguments."""
        mesh = auto_mesh(self.mesh)

        def array(shape: tuple[int, ...], spec: P, dtype: str = "float32") -> Any:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

        own = self.weights().items()
        stacked = {name: array((LAYERS, *shape), P(None, *spec)) for name, (shape, spec) in own}
        params = {
            "table": array((VOCABULARY, WIDTH), P(self.vocabulary)),
            "layers": stacked if self.is_scanned else [{n: array(*x) for n, x in own}] * LAYERS,
            "head": array((WIDTH, VOCABULARY), P(self.fsdp, self.vocabulary)),
        }
        options = jipu.Options(mesh=mesh, target=jipu.targets.H100, **self.options)
        return jipu.jit(self.step, options), (params, array((ROWS, TOKENS), P(self.data), "int32"))


def _case(layer: str, data: int = 1, model: int = 1, stage: int = 2, **fields: Any) -> Case:
    sizes = {name: n for name, n in (("data", data), ("model", model)) if n > 1}
    return Case({"stage": stage} | sizes, layer, **{name: name for name in sizes}, **fields)


CASES = {
    "data": _case("mlp", data=4),
    "data, unrolled attention": _case("attention", data=2, is_scanned=False),
    "data, replicas": Case({"stage": 2, "replica": 2, "data": 2}, data="data"),
    "tensor": _case("mlp", model=4),
    "tensor, gated": _case("gated", model=4),
    "tensor, attention": _case("attention", model=4),
    "tensor, cuDNN": _case("cudnn", model=2),
    "tensor, unrolled": _case("gated", model=2, is_scanned=False),
    "tensor, recomputed": _case("mlp", model=4, options={"recompute": "stage"}),
    "tensor, by hand": _case("by hand", data=2, model=2),
    "tensor, inference": _case("gated", model=8, stage=1, is_training=False),
    "vocabulary": _case("mlp", model=4, vocabulary="model"),
    "sequence": _case("mlp", model=4, sequence="model"),
    "sequence, attention": _case("attention", model=2, sequence="model", vocabulary="model"),
    "sequence, unrolled": _case("gated", data=2, model=2, sequence="model", is_scanned=False),
    "FSDP": _case("mlp", data=4, fsdp="data"),
    "FSDP, one stage": _case("attention", data=8, stage=1, fsdp="data"),
    "FSDP, unrolled": _case("gated", data=2, fsdp="data", is_scanned=False),
    "FSDP, inference": _case("mlp", data=4, fsdp="data", is_training=False),
    "FSDP and tensor": _case("gated", data=2, model=2, fsdp="data", vocabulary="model"),
    "data and tensor, zero bubble": _case("mlp", 2, 2, options={"schedule": "zero_bubble"}),
    "experts": _case("experts", data=4),
}


def compiled_bytes(report: jipu.Report) -> dict[str, int]:
    """Adds the compiled programs' collectives up as `Report.collectives` does the modelled ones."""
    totals: Counter[str] = Counter()
    for program in report.programs or ():
        times = program.calls * len(program.ipus)
        totals.update({kind: times * size for kind, size in program.collectives.items()})
    return dict(totals)


def errors(modelled: dict[str, int], compiled: dict[str, int]) -> dict[str, float]:
    """Returns the model's relative error for each kind that is not negligible."""
    floor = NEGLIGIBLE * sum(compiled.values())
    pairs = {k: (modelled.get(k, 0), compiled.get(k, 0)) for k in sorted(modelled | compiled)}
    return {k: (a - b) / max(b, floor, 1) for k, (a, b) in pairs.items() if max(a, b) > floor}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    for name in parser.parse_args(argv).cases:
        step, args = CASES[name].jitted()
        modelled, compiled = step.report(*args), step.cross_compile(*args)
        sizes = compiled_bytes(compiled)
        kinds = (
            f"{kind} {sizes.get(kind, 0) / 2**20:.1f} MiB {error:+.0%}"
            for kind, error in errors(modelled.collectives, sizes).items()
        )
        model, xla = (max(m.total for m in each.memory) for each in (modelled, compiled))
        peak = f"peak {xla / 2**20:.0f} MiB {model / xla - 1:+.0%}"
        print(f"{name:29} {peak:20} {', '.join(kinds)}", flush=True)


if __name__ == "__main__":
    main()
