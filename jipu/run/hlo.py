"""Reads the text of a program that XLA has compiled. JAX offers it in no other public form."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

COLLECTIVES = (
    "all-gather",
    "all-reduce",
    "all-to-all",
    "collective-broadcast",
    "collective-permute",
    "ragged-all-to-all",
    "reduce-scatter",
)
_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{\s*$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,<=]*)\]")
_CALLEES = re.compile(r", (?:body|calls|to_apply|\w+_computations?)=(\{.*?\}|%[\w.\-]+)")
_NAME = re.compile(r"%([\w.\-]+)")
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)')


class Instruction(NamedTuple):
    """Holds one parsed line of HLO."""

    name: str
    opcode: str
    sizes: tuple[int, ...]  # the bytes of each array in its result
    operands: tuple[str, ...]
    attributes: str  # the rest of the line

    @property
    def callees(self) -> list[str]:
        """Returns the names of the computations that it runs, without a loop's condition."""
        return _NAME.findall(" ".join(_CALLEES.findall(self.attributes)))


Computation: TypeAlias = dict[str, Instruction]


def parse(text: str) -> dict[str, Computation]:
    """Returns a module's computations by name. The main one is also under "ENTRY"."""
    module: dict[str, Computation] = {}
    current: Computation = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = module[header[2]] = {}
            if header[1]:
                module["ENTRY"] = current
        elif found := _INSTRUCTION.match(line):
            name, result, opcode, operands, rest = found.groups()
            sizes = tuple(_size(*array) for array in _ARRAY.findall(result))
            current[name] = Instruction(name, opcode, sizes, tuple(_NAME.findall(operands)), rest)
    return module


def executed(
    module: dict[str, Computation], name: str = "ENTRY", times: int = 1
) -> Iterator[tuple[Instruction, Computation, int]]:
    """Yields each instruction outside a fusion, with its computation and how often it runs.

    A loop of unknown length counts once, and so does every branch of a conditional.
    """
    for each in module[name].values():
        if each.opcode not in ("while", "call", "conditional", "async-start"):
            yield each, module[name], times
            continue
        count = _TRIP_COUNT.search(each.attributes)
        for callee in each.callees:
            yield from executed(module, callee, times * (int(count[1]) if count else 1))


def collective_bytes(text: str) -> dict[str, int]:
    """Returns the bytes of each kind of collective in one run of a module, on one device.

    A collective counts as its operands or as its results, whichever are larger.
    """
    module = parse(text)
    totals: Counter[str] = Counter()
    for outer, computation, times in executed(module):
        scope = module[outer.callees[0]] if outer.opcode == "fusion" else computation
        for each in [outer] if scope is computation else scope.values():
            if (kind := each.opcode.removesuffix("-start")) in COLLECTIVES:
                given = sum(sum(scope[name].sizes) for name in each.operands)
                # The result of an asynchronous start lists its operands too.
                made = sum(each.sizes) - (given if kind != each.opcode else 0)
                totals[kind] += times * (made if kind == "all-gather" else given)
    return dict(sorted(totals.items()))


def reads_what_it_overwrites(text: str) -> bool:
    """Returns whether a fusion updates a reshaped array in place while it also reads that array.

    XLA makes sure that the two cannot overlap, but some versions do not look behind the reshape.
    """
    module = parse(text)
    for fused in (module[x.callees[0]] for x, _, _ in executed(module) if x.opcode == "fusion"):
        for update in (x for x in fused.values() if x.opcode == "dynamic-update-slice"):
            if (view := fused[update.operands[0]]).opcode == "bitcast" and any(
                view.operands[0] in other.operands for other in fused.values() if other is not view
            ):
                return True
    return False


def _size(bits: str, shape: str) -> int:
    return -(-int(bits or 8) * math.prod(map(int, re.findall(r"\d+", shape))) // 8)
