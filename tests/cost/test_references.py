"""The memory model against outside figures.

Its rules and constants were fitted to all five published cases, so those tests catch a change for
the worse and say nothing of its accuracy on other programs.
"""

from itertools import cycle

import pytest

from benchmarks import memory_model, published, shipped
from jipu.options import RECOMPUTE_MODES

SMALL = {
    "MLP": lambda: memory_model.mlp(width=32, rows=64, layers=2),
    "CNN": lambda: memory_model.cnn(channels=16, size=16, images=4, layers=2),
    "transformer": lambda: memory_model.transformer(width=32, tokens=64, layers=2),
    "bfloat16": lambda: memory_model.mlp(width=32, rows=64, layers=2, dtype="bfloat16"),
    "pooling": lambda: memory_model.cnn(channels=16, size=16, images=4, layers=2, pool=2),
}
FITTED = {
    "MLP, inference, batch 2",
    "MLP, SGD step, batch 1",
    "CNN, inference, batch 1",
    "Two float32 matmuls",
    "BERT-base",
}


def test_no_published_case_is_held_out():
    """A new case must be listed as fitted, or get a test of its own that says it is not."""
    assert {*published.TOTALS, *published.VERDICTS} == FITTED


@pytest.mark.parametrize("name", published.TOTALS)
def test_the_totals_that_the_model_was_fitted_to(name):
    report, reference = published.TOTALS[name]
    assert report().memory[0].total == pytest.approx(reference, rel=0.1)


@pytest.mark.parametrize("name", published.VERDICTS)
def test_the_verdicts_that_the_model_was_fitted_to(name):
    report, fits = published.VERDICTS[name]
    assert report().fits == fits


# The benchmark compares every model under every mode.
@pytest.mark.parametrize(("name", "recompute"), list(zip(SMALL, cycle(RECOMPUTE_MODES))))
def test_bytes_per_device_agree_with_xla(name, recompute):
    # Half precision is modelled roughly, and a convolution's scratch depends on XLA's version.
    tolerance = {"bfloat16": 0.25, "CNN": 0.2}.get(name, 0.15)
    for predicted, reference in memory_model.against_xla(SMALL[name](), recompute):
        assert predicted == pytest.approx(reference, rel=tolerance)


def test_graphcores_vit_fits_and_not_with_a_much_larger_micro_batch():
    """The other three of `shipped` take too long to plan; `benchmarks.memory_model` has them."""
    assert shipped.vit_base().fits
    assert not shipped.vit_base(rows=48).fits
