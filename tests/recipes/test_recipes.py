"""The recipes of docs/recipes.md compute what plain JAX does. The code is the page's own."""

import contextlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jipu
from tests.oracle import assert_close, device_ids

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
# Orbax itself uses names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")


def recipe(*headings):
    """The names that the page's opening and some sections define."""
    opening, *sections = PAGE.read_text().split("\n## ")
    chosen = "".join(text for text in sections if text.startswith(headings))
    names = {"__name__": __name__}
    for code in re.findall(r"```python\n(.*?)```", opening + chosen, re.DOTALL):
        exec(compile(code, str(PAGE), "exec"), names)
    return names


def masked(page, rows):
    def loss(params):
        return page["mse"](page["forward"](params, page["x"][:rows]), page["y"][:rows])

    return loss


@pytest.mark.parametrize(
    ("headings", "loss_of"),
    [
        (["A masked"], lambda page: masked(page, 5)),
        (["A masked", "A short"], lambda page: masked(page, 7)),
        (["A contrastive"], lambda n: lambda p: n["contrastive"](n["embed"](p, n["x"], n["y"]))),
        (["A teacher"], lambda n: lambda p: n["dpo"](p, n["fixed"], n["x"], n["y"])),
    ],
    ids=["masked", "short", "contrastive", "dpo"],
)
def test_a_loss_and_its_gradients_are_the_whole_batchs(headings, loss_of):
    page = recipe(*headings)
    expected = jax.jit(jax.value_and_grad(loss_of(page)))(page["params"])
    assert_close((page["value"], page["grads"]), expected)


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("Linen with", "state x y"),
        ("An unedited", "params state x y"),
        ("LoRA", "adapters state frozen x y"),
    ],
)
def test_a_step_is_pipelined_and_equals_plain_jax(heading, names):
    page = recipe(heading)
    args = jax.device_get([page[name] for name in names.split()])
    step = jipu.jit(page["step"], page.get("options"))
    assert step.report(*args).pipelined
    assert_close(step(*args), jax.jit(page["step"])(*args))


def test_fp8_state_is_the_whole_batchs():
    page = recipe("fp8")
    variables, x, y = page["variables"], page["x"], page["y"]
    start = type(page["state"]).create(apply_fn=None, params=variables, tx=page["optimizer"])
    expected = start.apply_gradients(grads=jax.jit(jax.grad(page["loss"]))(variables, x, y))
    assert_close(page["state"].params, expected.params)


def test_replicas_average_one_update_of_the_statistics_from_each_micro_batch():
    carried, averaged = recipe("Linen with")["state"], recipe("Linen with", "Batch statistics")
    parts = zip(np.split(averaged["x"], 4), np.split(averaged["y"], 4), strict=True)

    updates = [
        averaged["loss"](*jax.device_get((carried.params, carried.batch_stats)), *p)[0]
        for p in parts
    ]

    expected = jax.tree.map(lambda *values: sum(values) / 4, *updates)
    assert_close(averaged["state"].batch_stats, expected)


def test_loss_scaling_matches_float32_and_skips_a_step_that_overflows():
    page = recipe("float16")
    (params, state, _, good), batch = page["start"], (page["x"], page["y"])
    exact = page["training_step"](lambda p, x, y: page["mse"](page["forward"](p, x), y))
    assert_close(page["params"], jax.jit(exact)(params, state, *batch)[0], 1e-3)

    step = jipu.jit(page["step"])
    kept, _, scale, _, _ = step(params, state, jnp.float32(2**30), good, *batch)
    assert_close(kept, params, 0)
    assert scale == 2**29 and [device_ids(w) for w in kept] == [[0], [1], [1]]
    assert step(params, state, jnp.float32(4), jnp.int32(999), *batch)[2:4] == (8, 0)


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("orbax")):
        return recipe("Initialising", "Orbax")


def test_an_initialiser_makes_each_weight_on_its_own_ipu_also_with_replicas(resumed):
    page = resumed
    step = page["training_step"](lambda p, x, y: page["mse"](page["forward"](p, x, (0, 1, 2)), y))
    compiled = jipu.jit(step, jipu.Options(replicas=2)).compile(
        *page["shapes"], page["x"], page["y"]
    )
    wanted = compiled.input_shardings[:2]
    initialise = jipu.jit(page["initialise"], out_shardings=wanted)
    made = initialise(page["key"])
    assert_close(made, jax.jit(page["initialise"])(page["key"]))
    assert jax.tree.map(lambda leaf: leaf.sharding, made) == wanted
    draws = [op.ipu for op in initialise.report(page["key"]).ops if op.primitive == "random_bits"]
    assert sorted(draws) == [0, 1, 2]
    assert [device_ids(w) for w in made[0]] == [[0, 1], [2, 3], [4, 5]]


def test_a_run_resumed_under_other_cuts_takes_the_step_that_plain_jax_takes(resumed):
    page = resumed
    restored = page["restored"]
    batch = page["x"], page["y"]
    plain = jax.jit(page["training_step"](lambda p, x, y: page["mse"](page["forward"](p, x), y)))
    *after_one, _ = plain(*page["initialise"](page["key"]), *batch)
    assert_close(page["recut"](*restored, *batch), plain(*after_one, *batch))
