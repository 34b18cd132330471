"""What each weight costs in XLA's code for H100s: the bytes that are moved, and that are sent.

The figures are compiled, not timed, and need `jipu[cuda]` but no GPU. The model is a SwiGLU stack
with float32 weights, bfloat16 matmuls and AdamW. Its micro-batches are small, so that activations
hardly count; but not under FSDP, where XLA would then send activations in place of weights.

    JAX_PLATFORMS=cpu python -m benchmarks.gpu_code --widths 1024 4096
"""

import argparse
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, P
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

import jipu
from benchmarks.hlo_traffic import moved_bytes
from jipu.cost.compiled import call_counts
from jipu.cost.memory import MemoryModel
from jipu.plan.types import Transfer
from jipu.report.text import table
from jipu.run.gpus import compile_only_devices
from jipu.run.hlo import collective_bytes

OPTIMIZER = optax.adamw(1e-3)
TARGET = replace(jipu.targets.H100, bytes_per_tile=10**12)  # so that every width fits


@dataclass(frozen=True)
class SwiGlu:
    """A training step, and how it is laid out."""

    width: int = 4096
    layers_by_stage: tuple[int, ...] = (4, 4, 4, 4)
    is_scanned: bool = True
    fsdp: int = 1  # devices in each stage, which share its weights and its micro-batches
    micro_batches: int = 32
    tokens: int = 16  # of one micro-batch on one device

    @property
    def weights(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.arguments()[0]))

    def arguments(self, mesh: Mesh | AbstractMesh | None = None) -> tuple[Any, ...]:
        """Returns the shapes of the weights, the optimizer's state and the batch."""
        d, count = self.width, sum(self.layers_by_stage)
        shapes = {"gate": (d, 4 * d), "up": (d, 4 * d), "down": (4 * d, d)}
        front = (count,) if self.is_scanned else ()
        layer = {name: jax.ShapeDtypeStruct(front + s, "float32") for name, s in shapes.items()}
        params = layer if self.is_scanned else [layer] * count
        x = jax.ShapeDtypeStruct((self.micro_batches * self.tokens * self.fsdp, d), "bfloat16")

        def placed(leaf: Any) -> Any:
            spec = P(*[None] * (leaf.ndim - 2), "data") if leaf.ndim else P()
            return leaf.update(sharding=NamedSharding(mesh, spec)) if mesh else leaf

        return jax.tree.map(placed, (params, jax.eval_shape(OPTIMIZER.init, params), x))

    def loss(self, params: Any, x: Array) -> Array:
        stages = [stage for stage, count in enumerate(self.layers_by_stage) for _ in range(count)]
        if self.is_scanned:
            with jipu.stages(stages):
                x, _ = jax.lax.scan(lambda h, w: (_layer(w, h), None), x, params)
        else:
            for stage, w in zip(stages, params, strict=True):
                x = jipu.stage(stage)(_layer)(w, x)
        return jipu.stage(stages[-1])(lambda: jnp.mean(x.astype("float32") ** 2))()

    def step(self, params: Any, state: Any, x: Array) -> Any:
        loss, grads = jipu.value_and_grad(self.loss, micro_batches=self.micro_batches)(params, x)
        updates, state = OPTIMIZER.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss


def _layer(w: dict[str, Array], h: Array) -> Array:
    gate, up, down = (w[name].astype(h.dtype) for name in ("gate", "up", "down"))
    return h + (jax.nn.silu(h @ gate) * (h @ up)) @ down


def under_jipu(model: SwiGlu, **options: Any) -> tuple[float, float]:
    """Returns the bytes for each weight: moved for a micro-batch, and sent in a step.

    Both are summed over one device of each stage, and include the work that a step does once.
    """
    sizes = len(model.layers_by_stage), model.fsdp
    mesh = AbstractMesh(sizes, ("stage", "data"), (AxisType.Auto,) * 2) if model.fsdp > 1 else None
    layout = jipu.Options(target=TARGET, mesh=mesh, **options)
    step, args = jipu.jit(model.step, layout, donate_argnums=(0, 1)), model.arguments(mesh)
    runs = [(each, each.calls * len(each.ipus)) for each in step.cross_compile(*args).programs]
    moved = sum(times * moved_bytes(program.hlo) for program, times in runs)
    sent = sum(times * sum(program.collectives.values()) for program, times in runs)
    sent += _transferred(step._cache.look_up(args, {})[0])
    return moved / model.micro_batches / model.weights, sent / model.weights


def _transferred(planned: Any) -> int:
    """Returns the bytes that are copied between stages, but for each micro-batch's activations."""
    memory = MemoryModel(planned.decision.plan, planned.decision.options, planned.donated)
    copies = [
        (memory.lowered.plan.buffers[call.instruction.outputs[0]], times)
        for call, times in call_counts(memory.lowered.calls)
        if isinstance(call.instruction, Transfer) and call.instruction.how == "transfer"
    ]
    return sum(n * memory.size(b) for b, n in copies if n == 1 or b.role != "activation")


def under_jax(model: SwiGlu) -> tuple[float, float]:
    """Returns the same figures for `jax.jit`, with all the layers on one stage's devices."""
    args = model.arguments(Mesh(np.array(compile_only_devices(TARGET, model.fsdp)), ("data",)))
    shardings = jax.tree.map(lambda leaf: leaf.sharding, args[:2])
    step = jax.jit(model.step, donate_argnums=(0, 1), out_shardings=(*shardings, None))
    text = step.lower(*args).compile().as_text()
    moved, sent = moved_bytes(text), sum(collective_bytes(text).values())
    return moved / model.micro_batches / model.weights, sent / model.weights


MOVED, SENT = 0, 1
CASES = {
    "scanned": ("Moved for a micro-batch, scanned layers", SwiGlu(), MOVED),
    "unrolled": ("Moved for a micro-batch, unrolled layers", SwiGlu(is_scanned=False), MOVED),
    "fsdp": ("Sent in a step, FSDP inside the stages", SwiGlu(fsdp=2, tokens=16384), SENT),
    "uneven": ("Sent in a step, stages of 3, 5, 5 and 3 layers", SwiGlu(0, (3, 5, 5, 3)), SENT),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[1024, 4096])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--no-jax", action="store_true", help="leave out jax.jit's figures")
    arguments = parser.parse_args()
    rows = []
    for width in arguments.widths:
        for title, model, figure in map(CASES.get, arguments.cases):
            model = replace(model, width=width)
            # Without stages, jax.jit has nothing to send but what FSDP needs.
            has_peer = not arguments.no_jax and (figure == MOVED or model.fsdp > 1)
            peer = f"{under_jax(model)[figure]:.1f}" if has_peer else "-"
            rows.append((title, width, f"{under_jipu(model)[figure]:.1f}", peer))
    print(table(("Bytes for each weight, as compiled for H100s", "width", "jipu", "jax.jit"), rows))


if __name__ == "__main__":
    main()
