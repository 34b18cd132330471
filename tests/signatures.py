"""Checks that decorators keep a function's signature. mypy reads this file; nothing runs it.

Each `type: ignore` marks a call that must be an error: mypy fails if one is not.
"""

# mypy: warn-unused-ignores

from typing import assert_type

import jipu


def loss(weight: float, x: float, *, label: str = "") -> float:
    return weight * x


assert_type(jipu.jit(loss, donate_argnums=0)(1.0, 2.0, label="a"), float)
assert_type(jipu.jit(jipu.Options())(loss)(1.0, 2.0), float)
assert_type(jipu.stage(0)(loss)(1.0, 2.0), float)

jipu.jit(loss)(1.0)  # type: ignore[call-arg]
jipu.jit(static_argnames="label")(loss)(1.0, "2")  # type: ignore[arg-type]
jipu.stages(range(2))(loss)(1.0)  # type: ignore[call-arg]
jipu.value_and_grad(loss, micro_batches=2)(1.0)  # type: ignore[call-arg]
jipu.grad(loss, micro_batches=2)(1.0)  # type: ignore[call-arg]
jipu.pipeline(loss, micro_batches=2)(1.0)  # type: ignore[call-arg]
