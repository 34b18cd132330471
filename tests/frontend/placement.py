"""Programs whose ops are multiplications, and where those end up."""

import inspect

import jax.numpy as jnp
import pytest

import jipu
from tests.oracle import check

X = jnp.arange(8.0).reshape(4, 2) / 8


def places(report, primitive="mul", phases=("forward", "outer")):
    """`(ipu, stage)` of each op of one kind."""
    return [(o.ipu, o.stage) for o in report.ops if o.primitive == primitive and o.phase in phases]


def looped(f):
    return jipu.pipeline(f, micro_batches=2, in_axes=0)


def run(f, **options):
    """Pipelines `f`, checks its numbers, and gives its report."""
    return check(looped(f), X, **options)[1]


def refused(step, *args, at, **options):
    """The message that refuses `step`. It must point at the line that has the comment `at`."""
    caller = inspect.currentframe().f_back
    lines, first = inspect.getsourcelines(caller)
    (line,) = [first + i for i, text in enumerate(lines) if text.rstrip().endswith(f"# {at}")]
    with pytest.raises(jipu.Error) as caught:
        jipu.jit(step, jipu.Options(**options))(*args)
    assert f"at {caller.f_code.co_filename}:{line}\n" in str(caught.value)
    return str(caught.value)
