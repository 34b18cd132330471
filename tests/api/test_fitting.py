"""A step that cannot fit a real accelerator. CPU devices stand in, with a limit like a GPU's."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jipu
from jipu import probes
from jipu.run import executor
from tests.oracle import assert_close, chain, compilations, training_step

MIB = 1 << 20


@pytest.fixture
def limit(monkeypatch):
    return lambda size: monkeypatch.setattr(probes, "memory_limit", lambda device: size)


def training(stages=2):
    """Each stage has a weight of 1 MiB, and as much for its momentum and for its gradient."""
    loss, params, batch = chain(stages, width=512)
    optimizer = optax.sgd(0.1, momentum=0.9)
    return training_step(loss, optimizer), (params, optimizer.init(params), *batch)


def test_it_is_refused_with_advice_before_anything_is_compiled_or_donated(limit):
    step, args = training()
    limit(int(2.5 * MIB))
    with compilations() as compiled, pytest.raises(jipu.OutOfMemoryError) as error:
        jipu.jit(step, donate_argnums=(0, 1))(*args)

    assert "needs at least 3." in str(error.value) and "has 2.5 MiB" in str(error.value)
    assert "What to try" in str(error.value) and not error.value.report.fits
    assert not compiled and not any(leaf.is_deleted() for leaf in jax.tree.leaves(args))


def test_a_step_that_fits_runs(limit):
    step, args = training()
    expected = jax.jit(step)(*args)
    limit(6 * MIB)

    assert_close(jipu.jit(step, donate_argnums=(0, 1))(*args), expected)


def test_ipus_that_share_a_device_count_together(limit):
    step, args = training(2 * jax.device_count())
    limit(5 * MIB)
    with pytest.raises(jipu.OutOfMemoryError, match="2 IPUs share each device"):
        jipu.jit(step, donate_argnums=(0, 1))(*args)


def test_the_temporaries_of_the_compiled_programs_count(limit):
    x = jnp.ones(1024)
    limit(MIB)
    with pytest.raises(jipu.OutOfMemoryError, match=r"the step needs \d.*MiB, and"):
        jipu.jit(lambda x: jnp.sort(jnp.outer(x, x))[0], donate_argnums=0)(x)
    assert not x.is_deleted()


@pytest.mark.parametrize(
    ("message", "raised"),
    [
        ("RESOURCE_EXHAUSTED: Failed to allocate a buffer", jipu.OutOfMemoryError),
        ("INTERNAL: something else", jax.errors.JaxRuntimeError),
    ],
)
def test_only_the_compilers_own_lack_of_memory_is_explained(limit, monkeypatch, message, raised):
    def fail(units, options):
        raise jax.errors.JaxRuntimeError(message)

    monkeypatch.setattr(executor, "compile_units", fail)
    limit(64 * MIB)
    step, args = training()
    with pytest.raises(raised):
        jipu.jit(step)(*args)
