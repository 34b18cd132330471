"""Single rules of the model of a chip."""

import functools

import jax
import jax.numpy as jnp
import optax

import jipu
from jipu.targets import MK2


def half(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float16)


def memory_of(function, *args, donated=(), proportion=0.6):
    options = jipu.Options(target=MK2, available_memory_proportion=proportion)
    return jipu.jit(function, options, donate_argnums=donated).report(*args).memory[0]


def test_an_update_is_one_loop_in_place():
    optimizer = optax.adamw(1e-3)

    def update(params, state, gradients):
        wide = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), gradients)
        updates, state = optimizer.update(wide, state, params)
        return optax.apply_updates(params, updates), state

    params = [half(4096, 1024), half(1024, 2048)]
    state = jax.eval_shape(optimizer.init, [leaf.update(dtype=jnp.float32) for leaf in params])
    memory = memory_of(update, params, state, params, donated=(0, 1))
    assert memory.total - memory.by_category["code"] < 1.01 * (2 + 8 + 2) * 6 * 2**20


def test_a_value_that_a_matmul_or_a_reduction_reads_is_stored():
    def function(x):
        y = jnp.exp(x.astype(jnp.float32))
        return (y / y.sum()).sum()

    assert memory_of(function, half(1024, 1024)).by_category["activations"] >= 4 * 2**20


def test_the_code_of_scalar_ops_is_spread():
    def function(x):
        return functools.reduce(lambda x, n: x + n if n.bit_count() % 2 else x * n, range(900), x)

    memory = memory_of(function, half())
    assert memory.max_tile - min(memory.tiles) < 200


def test_partial_sums_have_the_preferred_type():
    def blocks(dtype):
        product = functools.partial(jax.lax.dot, preferred_element_type=dtype)
        return memory_of(product, half(1024, 1024), half(1024, 1024)).by_category["temporaries"]

    assert blocks(jnp.float16) < 0.85 * blocks(None)


def test_a_large_convolution_uses_the_room_that_it_is_given():
    def convolve(x, w):
        layout = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)

    args = half(8, 224, 224, 64), half(3, 3, 64, 64)
    for share in 0.2, 0.5:
        used = memory_of(convolve, *args, proportion=share).by_category["temporaries"]
        assert used >= share * MK2.tiles * MK2.bytes_per_tile


def test_slices_of_an_argument_are_not_copied():
    def in_halves(a, b):
        return jnp.concatenate([a[:2048] @ b, a[2048:] @ b])

    memory = memory_of(in_halves, half(4096, 4096), half(4096, 16))
    assert memory.by_category["activations"] <= 1.1 * 2 * 4096 * 16
