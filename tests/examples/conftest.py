import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests compile whole models to run them for a moment; optimizing doubles their time."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
