"""Flax NNX reaches into JAX's internals, so a new JAX can precede a Flax that imports under it."""

import pytest

try:
    from flax import nnx
except ImportError:
    nnx = None

needs_nnx = pytest.mark.skipif(nnx is None, reason="this Flax cannot import NNX under this JAX")
