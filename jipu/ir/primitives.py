"""Groups primitives, by name, into the families that the time and memory models tell apart."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result is the first operand's memory, read another way.
VIEWS = _names(
    "reshape squeeze transpose broadcast_in_dim name stop_gradient rev random_wrap random_unwrap "
    "device_put pvary"
)
REORDERING = _names("transpose broadcast_in_dim rev")
# XLA recomputes these elementwise ops in each consumer instead of storing their results.
CHEAP = _names(
    "abs add add_any and bitcast_convert_type ceil clamp clz complex conj convert_element_type "
    "copy eq eq_to floor ge gt imag integer_pow iota is_finite le le_to lt lt_to max min mul ne "
    "neg nextafter not or population_count real reduce_precision round select_n shift_left "
    "shift_right_arithmetic shift_right_logical sign square sub xor"
)
ELEMENTWISE = CHEAP | _names(
    "acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma div erf "
    "erf_inv erfc exp exp2 expm1 igamma igammac lgamma log log1p log2 logistic one_minus_square "
    "polygamma pow regularized_incomplete_beta rem rsqrt sin sinh sqrt tan tanh zeta"
)
# These change part of their first operand.
UPDATES = _names(
    "dynamic_update_slice scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max "
    "scatter_add scatter_sub scatter_mul scatter_min scatter_max"
)
COPIES = _names("slice dynamic_slice gather concatenate pad split stack unstack tile")
REDUCTIONS = _names(
    "argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum "
    "reduce_xor"
)
# A tile needs its neighbours' elements, so it receives a copy of the first operand's part.
NEIGHBOURHOODS = _names(
    "reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_scatter "
    "select_and_scatter_add select_and_gather_add cumsum cumprod cummax cummin cumlogsumexp sort "
    "top_k"
)
CONTRACTIONS = _names("dot_general conv_general_dilated ragged_dot_general")
# Library kernels run these matmuls, so the memory models know only the size of their results.
FUSED_CONTRACTIONS = _names(
    "dot_product_attention_fwd_wrapper dot_product_attention_bwd_wrapper "
    "dot_product_attention_fp8_fwd_wrapper dot_product_attention_fp8_bwd_wrapper "
    "jipu_attention jipu_attention_bwd "
    "scaled_dot scaled_matmul_wrapper bcoo_dot_general bcsr_dot_general coo_matmat csr_matmat"
)
# These need no memory beyond their results.
_PLAIN = _names(
    "random_bits random_seed random_split random_fold_in random_clone threefry2x32 "
    "rng_bit_generator empty empty2 optimization_barrier debug_callback debug_print jipu_constant"
)

KNOWN = VIEWS | ELEMENTWISE | UPDATES | COPIES | REDUCTIONS | NEIGHBOURHOODS | CONTRACTIONS | _PLAIN
KNOWN |= {name for name in FUSED_CONTRACTIONS if "attention" in name}
KNOWN |= _names("all_gather all_gather_invariant psum psum_invariant pmax pmin reduce_scatter")
KNOWN |= _names("all_to_all ppermute")
