import gc

import jax

jax.config.update("jax_num_cpu_devices", 8)
# Tests compile much and run little, and machine code that is not optimized takes half the time.
jax.config.update("jax_disable_most_optimizations", True)
# Tracing makes many small objects, and with the default threshold collecting them takes a tenth.
gc.set_threshold(50_000)
