import gc
import os
from pathlib import Path

import jax
import pytest

from jipu.passes import pipeline
from tests.frameworks.available import needs_nnx, nnx

jax.config.update("jax_num_cpu_devices", 8)
# Tests compile much and run little, and machine code that is not optimized takes half the time.
jax.config.update("jax_disable_most_optimizations", True)
# Many tests compile the same programs, so all runs share JAX's persistent cache. A hit still counts
# in `oracle.compilations`. JAX_ENABLE_COMPILATION_CACHE=0 turns the cache off.
_CACHE = os.environ.get("JAX_COMPILATION_CACHE_DIR", Path.home() / ".cache" / "jipu-tests")
jax.config.update("jax_compilation_cache_dir", str(_CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
# Tracing makes many small objects, and with the default threshold collecting them takes a tenth.
gc.set_threshold(50_000)
pipeline.VERIFY = True


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """Skips a module of tests that needs NNX, if that cannot be imported."""
    report = yield
    if nnx is None and report.failed and "flax/nnx/" in str(report.longrepr):
        reason = str(collector.path), 0, needs_nnx.kwargs["reason"]
        return pytest.CollectReport(report.nodeid, "skipped", reason, None)
    return report
