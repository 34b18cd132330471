import pytest

from tests.free_ops.cases import run


@pytest.mark.parametrize("seed", [*range(16), 305, 570, 674])
def test_a_free_chain_of_ops_gives_jaxs_result_and_keeps_its_cut(seed):
    assert run(seed) in ("refused", "equal", "equal and cut")
