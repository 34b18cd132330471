from collections import Counter

import jax
import jax.numpy as jnp
import pytest

import jipu
from tests.oracle import check, normal


def gradient(function, count):
    return jax.value_and_grad(lambda *args: function(*args).sum(), range(count))


def products(activation, m=2, k=3, n=4):
    def function(*args):
        return sum(activation(a @ b) for a, b in zip(args[::2], args[1::2], strict=True))

    return function, *(normal(i, *((k, n) if i % 2 else (m, k))) for i in range(8))


def convolutions(count):
    def function(x, w):
        for _ in range(count):
            x = jax.lax.conv_general_dilated(x, w, (1, 1), ((1, 1), (1, 1)))
        return x

    return gradient(function, 2), normal(0, 1, 2, 4, 4), normal(1, 2, 2, 3, 3)


@pytest.mark.parametrize("activation", [lambda x: x, jax.nn.relu])
def test_equal_products_share_a_kernel_and_their_gradient_has_three(activation):
    function, *args = products(activation)
    (kernel,) = check(function, *args)[1].kernels
    assert (kernel.kind, kernel.ipu, kernel.calls, kernel.window) == ("matmul", 0, 4, ())
    assert [k.calls for k in check(gradient(function, 8), *args)[1].kernels] == [4, 4, 4]


def test_the_gradient_of_two_affine_maps_has_three_kernels():
    args = [normal(i, *shape) for i, shape in enumerate([(2, 4), (4, 6), (2, 6)] * 2)]
    function = gradient(lambda a, b, c, d, e, f: (a @ b + c) + (d @ e + f), 6)
    assert len(check(function, *args)[1].kernels) == 3


def test_square_products_share_one_kernel_with_their_gradient():
    function, *args = products(lambda x: x, 2, 2, 2)
    assert [kernel.calls for kernel in check(gradient(function, 8), *args)[1].kernels] == [12]


def test_a_convolution_shares_code_with_its_input_gradient():
    kernels = check(*convolutions(2))[1].kernels
    assert sorted((k.kind, k.window, k.calls) for k in kernels) == [
        ("conv", (3, 3), 4),
        ("conv", (4, 4), 2),
    ]


def test_without_outlining_nothing_is_shared_and_code_grows():
    reports = [
        check(*convolutions(3), outlining=x, target=jipu.targets.MK2)[1] for x in (True, False)
    ]
    assert Counter(kernel.window for kernel in reports[1].kernels) == {(3, 3): 6, (4, 4): 3}
    shared, repeated = (report.memory[0].by_category["code"] for report in reports)
    assert shared < repeated


def test_transposes_share_code_but_other_dtypes_and_ipus_do_not():
    def function(a, b):
        with jipu.stage(0):
            x = a @ b + (b.T @ a.T).T + a.astype(jnp.float16) @ b.astype(jnp.float16)
        with jipu.stage(1):
            return x[:, :3] @ b

    kernels = jipu.jit(function).report(normal(0, 2, 3), normal(1, 3, 4)).kernels
    found = sorted((k.ipu, k.dtypes[0], k.calls) for k in kernels)
    assert found == [(0, "float16", 1), (0, "float32", 2), (1, "float32", 1)]
