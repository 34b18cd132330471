"""What each way to save memory saves in a real run on CPU devices, and how far the results move.

At every call of a step, the arrays that are alive in a device's memory are added up, with what XLA
says that the call's program adds. Arrays in `pinned_host` memory are left out, though on a CPU both
are the same RAM. The error is the largest difference from `jax.jit` of the same step.
"""

import dataclasses
import functools
import gc
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jipu
from jipu.lower.calls import Call, is_program
from jipu.run.compile import unit_of

Case = tuple[Callable[..., Any], tuple[Any, ...]]

ROOMY = dataclasses.replace(jipu.targets.MK2, bytes_per_tile=1 << 30)


def held(arrays: Iterable[Array]) -> Counter[int]:
    """The bytes of `arrays` in each device's memory."""
    shards = {}
    for array in arrays:
        if not array.is_deleted() and array.sharding.memory_kind == "device":
            for shard in array.addressable_shards if array.dtype.kind in "fiubV" else ():
                shards[shard.device.id, shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    totals: Counter[int] = Counter()
    for (device, _), size in shards.items():
        totals[device] += size
    return totals


def run(case: Case, **options: Any) -> tuple[Any, int, jipu.Report]:
    """The results, the most bytes on any device, and the report. Weights and state are donated."""
    function, args = case
    step = jipu.jit(function, jipu.Options(**options), donate_argnums=(0, 1)).compile(*args)
    executor, most = step._executor, 0
    given = jax.tree.map(np.array, jax.tree.leaves(args))
    gc.collect()
    others = {id(array): array for array in jax.live_arrays()}

    def measured(call: Call, function: Callable[..., Any], *operands: Any) -> Any:
        nonlocal most
        if is_program(call.instruction):
            unit = unit_of(call.instruction, executor.lowered)
            uses = executor.compiled[unit].memory_analysis()
            added = uses.output_size_in_bytes - uses.alias_size_in_bytes + uses.temp_size_in_bytes
            alive = held(array for array in jax.live_arrays() if id(array) not in others)
            most = max(most, *(alive[device.id] + added for device in unit.devices))
        return function(*operands)

    leaves = executor(given, lambda call, _, function: functools.partial(measured, call, function))
    return step._signature.out_tree.unflatten(leaves), most, step.report


def error(case: Case, results: Any) -> float:
    expected = jax.jit(case[0])(*case[1])
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    return max(float(np.abs(np.asarray(a) - np.asarray(b)).max()) for a, b in pairs)


def _normal(*shape: int) -> np.ndarray:
    random = np.random.default_rng(next(_seeds))
    return random.standard_normal(shape, np.float32) * shape[-1] ** -0.5


_seeds = itertools.count()


def training(
    loss: Callable[..., Array], params: Any, x: Any, optimizer: Any, count: int = 4, **keywords: Any
) -> Case:
    def step(params: Any, state: Any, x: Array) -> Any:
        value, gradients = jipu.value_and_grad(loss, micro_batches=count, **keywords)(params, x)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step, (params, jax.device_get(optimizer.init(params)), x)


_SGD = optax.sgd(0.1)
ADAM = optax.adam(1e-3, eps=1e-3)


def mlp(
    layers: int = 24,
    width: int = 512,
    rows: int = 8,
    stages: int = 1,
    optimizer: Any = _SGD,
    count: int = 4,
    scans: bool = False,
    policy: Any = None,
    **keywords: Any,
) -> Case:
    def layer(h: Array, w: Array) -> Array:
        return h + jnp.tanh(h @ w) / 4

    apply = jax.checkpoint(layer, policy=policy) if policy else layer

    def loss(params: Any, h: Array) -> Array:
        for stage, own in enumerate(params):
            with jipu.stage(stage):
                if scans:
                    h, _ = jax.lax.scan(lambda h, w: (apply(h, w), None), h, own)
                else:
                    h = functools.reduce(apply, own, h)
        return jnp.mean(h**2) * width

    stacks = [_normal(layers // stages, width, width) for _ in range(stages)]
    params = stacks if scans else list(map(list, stacks))
    return training(loss, params, _normal(count * rows, width), optimizer, count, **keywords)


def language_model(pieces: int = 1, head_ipu: int = 0, optimizer: Any = _SGD) -> Case:
    def loss(table: Array, ids: Array) -> Array:
        with jipu.stage(0):
            h = table[ids]
        with jipu.stage(1):
            h = jnp.tanh(h)
        with jipu.stage(2, ipu=head_ipu):
            head = jipu.serialized(lambda rows: h @ rows.T, pieces, out_axes=-1)
            return jax.nn.logsumexp(head(table) if pieces > 1 else h @ table.T, -1).mean()

    ids = np.random.default_rng(0).integers(8192, size=(4, 16), dtype=np.int32)
    return training(loss, _normal(8192, 512), ids, optimizer)


_POLICIES = jax.checkpoint_policies
_KEEPS = _POLICIES.dots_with_no_batch_dims_saveable
OFFLOADS = _POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")
_BATCH = functools.partial(mlp, layers=1, width=128, rows=512, count=256)
_DEEP = functools.partial(mlp, width=128, rows=2048)
_TABLE = functools.partial(language_model, 8, optimizer=ADAM)
_STATE, _BOTH = (
    {"offload_optimizer_state": True},
    {"offload_optimizer_state": True, "offload_weights": True},
)

# For each: the case and the options, before and after.
SAVINGS: dict[str, tuple[Callable[[], Case], Any, Callable[[], Case] | None, Any]] = {
    "Feeding, with a target": (_BATCH, {}, None, {"target": ROOMY}),
    "accumulate_dtype=float16": (mlp, {}, functools.partial(mlp, accumulate_dtype="float16"), {}),
    "A tied head, serialized in 8": (language_model, {}, functools.partial(language_model, 8), {}),
    "2 replicas in place of 1": (mlp, {}, None, {"replicas": 2}),
    "shard_optimizer_state": (
        functools.partial(mlp, optimizer=ADAM),
        {"replicas": 2},
        None,
        {"replicas": 2, "shard_optimizer_state": True},
    ),
    "offload_optimizer_state, one table": (_TABLE, {}, None, _STATE),
    "offload_weights": (mlp, {}, None, {"offload_weights": True}),
    "The same with Adam's state": (functools.partial(mlp, optimizer=ADAM), {}, None, _BOTH),
    "The same, as one scan": (functools.partial(mlp, optimizer=ADAM, scans=True), {}, None, _BOTH),
    "offload_stashes": (_DEEP, {}, None, {"offload_stashes": True}),
    "A policy that offloads": (
        functools.partial(_DEEP, stages=2, policy=_KEEPS),
        {},
        functools.partial(_DEEP, stages=2, policy=OFFLOADS),
        {},
    ),
}


def main() -> None:
    jipu.configure(devices=4)
    title = f"MB on the fullest device, JAX {jax.__version__}"
    print(f"{title:40}{'before':>8}{'after':>8}{'report':>8}{'error':>9}")
    for name, (make, options, other, changed) in SAVINGS.items():
        case = make()
        _, before, _ = run(case, **options)
        case = other() if other else case
        results, after, report = run(case, **changed)
        modelled = max(memory.total for memory in report.memory)
        figures = "".join(f"{size / 1e6:8.1f}" for size in (before, after, modelled))
        print(f"{name:40}{figures}{error(case, results):9.0e}", flush=True)


if __name__ == "__main__":
    main()
