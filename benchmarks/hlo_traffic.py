"""Counts the bytes that a compiled program moves in a device's memory. It is a count, not a time.

A kernel reads each operand once and writes each result once, except that a slice reads only its
window, and an update in place writes only its window.
"""

from collections.abc import Iterator

from jipu.run import hlo
from jipu.run.hlo import Computation, Instruction

FREE = {"add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier"}
FREE |= {"parameter", "partition-id", "replica-id", "tuple"}
SLICES = {"dynamic-slice", "gather", "slice"}
UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # which operand is the window


def kernels(text: str) -> Iterator[tuple[Instruction, int]]:
    """Yields each kernel that is no collective, and the bytes that it moves in one run."""
    module = hlo.parse(text)
    for op, scope, times in hlo.executed(module):
        is_collective = op.opcode.removesuffix("-start") in hlo.COLLECTIVES
        if op.opcode == "fusion":
            yield op, times * _fusion_bytes(module[op.callees[0]])
        elif not (op.opcode in FREE or is_collective or op.opcode.endswith("-done")):
            yield op, times * _kernel_bytes(op, scope)


def moved_bytes(text: str) -> int:
    """Returns the bytes that all the kernels of a program read and write."""
    return sum(size for _, size in kernels(text))


def _kernel_bytes(op: Instruction, scope: Computation) -> int:
    if op.opcode in SLICES or op.opcode in UPDATES:
        return 2 * _written(op, scope)
    results = op.sizes[:1] if "__cublas" in op.attributes else op.sizes  # the rest is workspace
    return sum(results) + sum(sum(scope[name].sizes) for name in op.operands)


def _written(op: Instruction, scope: Computation) -> int:
    if op.opcode in ("tuple", "bitcast"):
        return sum(_written(scope[name], scope) for name in op.operands)
    return sum(scope[op.operands[UPDATES[op.opcode]]].sizes if op.opcode in UPDATES else op.sizes)


def _fusion_bytes(body: Computation) -> int:
    def read(value: Instruction) -> int:
        whole, total = sum(value.sizes), 0
        for op in (op for op in body.values() if value.name in op.operands):
            is_first = op.operands[0] == value.name
            if op.opcode == "bitcast":
                total += read(op)
            elif is_first and op.opcode in SLICES:
                total += sum(op.sizes)
            elif not (is_first and op.opcode in UPDATES):
                total += whole
        return min(whole, total)

    *_, root = body.values()
    return _written(root, body) + sum(read(op) for op in body.values() if op.opcode == "parameter")
