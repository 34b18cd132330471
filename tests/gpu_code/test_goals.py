"""What each weight may cost in XLA's code for H100s, in the cases of `benchmarks.gpu_code`."""

from dataclasses import replace

import pytest

from benchmarks.gpu_code import CASES, under_jipu

# In bytes. Nothing can move less than 12 for a micro-batch, or send less than 6 under FSDP.
GOALS = {"scanned": (12, 16), "unrolled": (12, 16), "fsdp": (6, 8.5), "uneven": (0.5, 3)}


@pytest.mark.parametrize("width", [1024, 4096])
@pytest.mark.parametrize("case", GOALS)
def test_a_weight_costs_little_more_than_it_must(case, width):
    _, model, figure = CASES[case]
    least, most = GOALS[case]
    layers = model.layers_by_stage if case == "uneven" else (2, 2)

    assert least <= under_jipu(replace(model, width=width, layers_by_stage=layers))[figure] <= most
