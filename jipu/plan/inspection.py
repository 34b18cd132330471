"""Prints a plan as text, with a line for each instruction, and verifies its dataflow."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

from jipu.plan.types import Exchange, Instruction, Iterate, Plan, Run, Transfer, Wait


def check_dataflow(plan: Plan) -> None:
    """Raises a `ValueError` unless each buffer is written at most once, and before it is read."""
    unwritten = set(range(len(plan.buffers)))

    def write(slots: Iterable[int], written: set[int]) -> None:
        for slot in slots:
            if slot not in unwritten:
                raise ValueError("a buffer is unknown, or is written twice")
            unwritten.remove(slot)
            written.add(slot)

    def check(instructions: Iterable[Instruction], written: set[int]) -> None:
        for each in instructions:
            if not written.issuperset(each.inputs):
                raise ValueError("a buffer is read before it is written")
            if isinstance(each, Iterate):
                write((carry.before for carry in each.carries), inside := set(written))
                check(itertools.chain(*each.actions.values()), inside)
            write(each.outputs, written)

    known: set[int] = set()
    write(itertools.chain(range(plan.argument_count), plan.constants), known)
    check([*plan.instructions, Wait(plan.results)], known)


def format_plan(plan: Plan) -> str:
    """Returns `plan` as text. `%3:f32[8]@1` is buffer 3, with its type and its IPUs."""
    lines = [f"plan {_typed(plan, range(plan.argument_count))}:", *_block(plan, plan.instructions)]
    return "\n".join([*lines, f"  return {_named(plan.results)}"])


def _named(slots: Iterable[int]) -> str:
    return " ".join(f"%{slot}" for slot in slots)


def _typed(plan: Plan, slots: Iterable[int]) -> str:
    def typed(slot: int) -> str:
        aval, place = plan.buffers[slot].aval, plan.buffers[slot].placement
        where = ",".join(map(str, place.ipus)) + ":host" * (place.memory == "host")
        return f"%{slot}:{aval.str_short(short_dtypes=True)}@{where}"

    return " ".join(map(typed, slots))


def _block(plan: Plan, instructions: Iterable[Instruction]) -> Iterator[str]:
    for each in instructions:
        what = each.how if isinstance(each, Transfer | Exchange) else type(each).__name__.lower()
        what += f" {each.task.kind}" if isinstance(each, Run) else ""
        yield f"  {_typed(plan, each.outputs)} = {what} {_named(each.inputs)}".rstrip()
        if isinstance(each, Iterate):
            for carry in each.carries:
                yield f"    carry %{carry.before} from %{carry.initial}, then %{carry.after}"
            for (kind, stage), action in each.actions.items():
                yield f"    {kind}{stage}:"
                yield from (f"    {line}" for line in _block(plan, action))
