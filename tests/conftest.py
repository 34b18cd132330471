import jax

jax.config.update("jax_num_cpu_devices", 8)
# Tests compile much and run little, and machine code that is not optimized takes half the time.
jax.config.update("jax_disable_most_optimizations", True)
