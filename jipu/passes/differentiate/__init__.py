"""Takes `jax.vjp` of each stage under `jax.checkpoint`, and wires the cotangents between them."""
