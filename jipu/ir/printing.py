"""Prints a region as text, with a line for each op."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from jax.extend.core import Literal, Var

from jipu.ir.ops import Atom, Loop, Node, Op, Region


def format_region(region: Region) -> str:
    """Returns `region` as text. Values are numbered, and `@1` is the stage of an op."""
    printer = _Printer()
    lines = [f"step {printer.typed(region.inputs)}:", *printer.block(region.ops)]
    return "\n".join([*lines, f"  return {printer.named(region.outputs)}"])


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Var, int] = defaultdict(itertools.count().__next__)

    def named(self, atoms: Iterable[Atom]) -> str:
        return " ".join(
            str(x.val) if isinstance(x, Literal) else f"%{self._numbers[x]}" for x in atoms
        )

    def typed(self, values: Iterable[Var]) -> str:
        return " ".join(f"{self.named([x])}:{x.aval.str_short(short_dtypes=True)}" for x in values)

    def block(self, nodes: Sequence[Node]) -> Iterator[str]:
        for node in nodes:
            start, operands = f"  {self.typed(node.outputs)} =", self.named(node.inputs)
            if isinstance(node, Op):
                place = f" @{node.stage.group or node.stage.id}" if node.stage else ""
                yield f"{start} {node.primitive.name} {operands}".rstrip() + place
                continue
            yield f"{start} {node.length} {node.order.value} of {operands}:"
            yield f"    given {self.typed(node.binders)}"
            yield from (f"  {line}" for line in self.block(node.ops))
            yield f"    {', '.join(self._collected(node))}"

    def _collected(self, loop: Loop) -> Iterator[str]:
        for result in loop.results:
            value = self.named([result.value])
            if result.is_gradient and loop.objective is not None:
                value = f"d{self.named([loop.objective])}/d{value}"
            is_carried = result.replaces is not None
            how = f"next {self.named([result.replaces])} is" if is_carried else result.collect
            yield f"{how} {value}"
