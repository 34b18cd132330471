"""Seeded training steps with free chains of ops around a scan, compared with plain JAX.

`python -m tests.free_ops.cases 0 2000` runs that range of seeds and counts the outcomes.
"""

import collections
import sys
import traceback
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jipu
from tests.free_ops.ops import ALL, IN_PLACE, MIXING, MOVING, NOT_FINITE
from tests.oracle import assert_close, normal

# For each, the number of layers, the stage ids and their IPUs.
CUTS = {
    "even": (4, [0, 1], None),
    "three": (6, [0, 1, 2], None),
    "uneven": (4, [0, 1, 1, 1], None),
    "indivisible": (4, [0, 1, 1, 2], None),
    "interleaved": (4, [0, 1, 2, 3], [0, 1, 0, 1]),
}
SITES = "before the loop", "in the loss", "batch", "state", "outputs", "update"
REFUSALS = "is carried state"


@dataclass
class Case:
    chains: dict  # for each site that has one: the names of its ops, each with its number
    cuts: str
    layout: str
    reverse: bool

    def apply(self, site, value):
        for name, k in self.chains.get(site, ()):
            value = ALL[name](value, k)
        return value

    @property
    def keeps_layers_apart(self):
        own = (chain for site, chain in self.chains.items() if site != "batch")
        # Interleaved, each pair of layers is on both IPUs, and an axis of pairs cannot be cut so.
        mixing = {*MIXING, *(("pairs", "repeat") if self.cuts == "interleaved" else ())}
        return all(name not in mixing for chain in own for name, _ in chain)

    @property
    def readers(self):
        """Returns the IPUs whose layers depend on the stack. A shift may leave one with none."""
        layers, ids, ipus = CUTS[self.cuts]
        one, other = (
            self.apply("in the loss", self.apply("before the loop", normal(seed, layers, 4, 4)))
            for seed in range(2)
        )
        changed = np.flatnonzero((one != other).any((1, 2))[:: -1 if self.reverse else 1])
        return {(ipus or ids)[layer * len(ids) // layers] for layer in changed}


def draw(seed):
    rng = np.random.default_rng(seed)

    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    pool = [*IN_PLACE, *MOVING, *(MIXING if rng.random() < 0.4 else ())]
    chains = {}
    for site in (pick(SITES) for _ in range(rng.integers(1, 3))):
        names = [*pool, *NOT_FINITE, *NOT_FINITE] if site in ("batch", "update") else pool
        chains[site] = [(pick(names), int(rng.integers(1, 4))) for _ in range(rng.integers(1, 5))]
    cuts = pick(["even", "even", *CUTS])
    layout = pick(["plain", "plain", "target", "replicas", "mesh"])
    return Case(chains, cuts, layout, bool(rng.random() < 0.2))


def step_of(case):
    _, ids, ipus = CUTS[case.cuts]
    has_state = "state" in case.chains

    def layer(h, w):
        h = jnp.tanh(h @ w + 0.1)
        return h, h.mean(0)

    def loss(stack, state, x):
        stack = case.apply("in the loss", stack)
        with jipu.stages(ids, ipus=ipus):
            h, each = jax.lax.scan(layer, x, stack + state * has_state, reverse=case.reverse)
        value = jnp.mean(h**2)
        if "outputs" in case.chains:
            value += jnp.mean(jnp.sin(case.apply("outputs", each)))
        return (case.apply("state", (state + each) / 2), value) if has_state else value

    def step(stack, momentum, state, x):
        settings = {"carry": 1} if has_state else {"in_axes": (None, None, 0)}
        used, pull_back = jax.vjp(lambda stack: case.apply("before the loop", stack), stack)
        differentiate = jipu.value_and_grad(loss, micro_batches=2, **settings)
        results = differentiate(used, state, case.apply("batch", x))
        state, (value, gradient) = results if has_state else (None, results)
        momentum = 0.5 * momentum + case.apply("update", 8 * pull_back(gradient)[0])
        return stack - momentum, momentum, state, value

    return step


def compiled_for(case, step):
    _, ids, ipus = CUTS[case.cuts]
    if case.layout == "mesh":
        auto = (jax.sharding.AxisType.Auto,) * 2
        mesh = jax.make_mesh((len(set(ipus or ids)), 2), ("stage", "model"), auto)
        specs = *[jax.P(None, None, "model")] * 2, jax.P(), jax.P()
        return jipu.jit(step, jipu.Options(mesh=mesh), in_shardings=specs)
    options = {"target": {"target": jipu.targets.H100}, "replicas": {"replicas": 2}}
    return jipu.jit(step, jipu.Options(**options.get(case.layout, {})))


def run(seed):
    """Returns "refused", "equal" or "equal and cut". Anything else raises.

    Compiling takes most of the time, so without a mesh only every fourth seed gets several devices.
    """
    case = draw(seed)
    step, layers = step_of(case), CUTS[case.cuts][0]
    args = *(normal(seed + i, layers, 4, 4) for i in range(3)), normal(seed + 3, 4, 4, 4)
    is_spread = case.layout == "mesh" or seed % 4 == 0
    devices = jax.devices()[: None if is_spread else 1 + (case.layout == "replicas")]
    compiled = compiled_for(case, step)
    try:
        with mock.patch.object(jax, "devices", lambda *_: devices):
            results, notes = compiled(*args), compiled.report(*args).notes
            plan = compiled._cache.look_up(args, {})[0].decision.plan
    except jipu.Error as error:
        if REFUSALS not in str(error):
            raise
        return "refused"
    assert_close(results, jax.jit(step)(*args), 2e-4)
    if not case.keeps_layers_apart:
        return "equal"
    placements = [plan.buffers[slot].placement for slot in (0, 1, *plan.results[:2])]
    if any(placement.stage_axis is None for placement in placements):
        assert {*placements[0].ipus} == case.readers and len(case.readers) == 1, placements
        return "equal"
    for array in results[:2] if is_spread else ():
        shards = 4 if case.layout == "mesh" else 2
        assert array.addressable_shards[0].data.size <= array.size / shards
    assert not [note for note in notes if "all the layers" in note], notes
    return "equal and cut"


if __name__ == "__main__":
    jipu.configure(devices=8)
    jax.config.update("jax_disable_most_optimizations", True)
    counts = collections.Counter()
    for seed in range(*map(int, sys.argv[1:])):
        try:
            counts[run(seed)] += 1
        except Exception:
            counts["failed"] += 1
            print(seed, draw(seed), traceback.format_exc(limit=-2), sep="\n", flush=True)
        if seed % 50 == 49:
            print(seed, dict(counts), flush=True)
            jax.clear_caches()
    print(dict(counts))
