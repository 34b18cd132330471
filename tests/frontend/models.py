"""One layer in each style that people write models in. Other processes import it to unpickle."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
from flax import linen, struct

import jipu
from tests.frameworks.available import nnx


class EquinoxLayer(eqx.Module):
    """Scales."""

    w: Any

    def __call__(self, x):
        return x * self.w


class NnxLayer(nnx.Module if nnx else object):
    """Scales."""

    def __init__(self, w):
        self.w = nnx.Param(w)

    def __call__(self, x):
        return x * self.w[...]


class LinenLayer(linen.Module):
    """Scales."""

    w: Any

    def __call__(self, x):
        return x * self.w


class StructLayer(struct.PyTreeNode):
    """Scales."""

    w: Any

    def __call__(self, x):
        return x * self.w


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, slots=True)
class DataclassLayer:
    """Scales."""

    w: Any

    def __call__(self, x):
        return x * self.w


class TupleLayer(NamedTuple):
    """Scales."""

    w: Any

    def __call__(self, x):
        return x * self.w


class PlainLayer:
    """Scales."""

    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return x * self.w


NNX = [NnxLayer] if nnx else []
LAYERS = [EquinoxLayer, *NNX, LinenLayer, StructLayer, DataclassLayer, TupleLayer, PlainLayer]


def double(x):
    """Doubles."""
    return x * 2


double.cost = 7


@jipu.stage(1)
def decorated(x):
    return x * 3
