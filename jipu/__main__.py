"""Implements the `jipu` command, which inspects saved files."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jipu
from jipu.archive import container, file, trees
from jipu.errors import Error
from jipu.files import path_text
from jipu.plan.types import Buffer
from jipu.report.text import table


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    parser = argparse.ArgumentParser("jipu", description="Tools for saved jipu programs.")
    parser.add_argument("--version", action="version", version=f"jipu {jipu.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check a saved program, and print its signature and report"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", metavar="FILE", help="a file from jipu.save or Executable.save")
    arguments = parser.parse_args(argv)
    try:
        steps = file.read(path := path_text(arguments.file))
        with container.decoding(path):
            text = "\n\n".join(summarise(steps, number) for number in range(len(steps)))
    except Error as error:
        # The source line would be this command's own.
        lines = (line for line in str(error).splitlines() if not line.startswith("  at "))
        print("jipu: " + "\n".join(lines), file=sys.stderr)
        return 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the schedule's grid is not ASCII
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def summarise(steps: Sequence[file.Saved], number: int) -> str:
    """Describes one step of a file. All share the frozen arguments, so only the first has them."""
    saved = steps[number]
    plan, place = saved.plan, f" ({number + 1} of {len(steps)})" if len(steps) > 1 else ""
    arguments = list(_argument_rows(saved))[len(saved.frozen) if number else 0 :]
    results = (
        (f"result{path}", _type(plan.buffers[slot].aval), _ipus(plan.buffers[slot]))
        for path, slot in zip(trees.leaf_paths(saved.results), plan.results, strict=True)
    )
    return "\n\n".join(
        [
            f"{saved.name}{place}: format {saved.format}, "
            f"saved by JAX {saved.jax_version} for {', '.join(saved.platforms)}",
            table(("argument", "type", "IPU", ""), arguments),
            table(("result", "type", "IPU"), results),
            str(saved.report),
        ]
    )


def _argument_rows(saved: file.Saved) -> Iterator[tuple[Any, ...]]:
    for position, (name, buffer) in enumerate(zip(saved.names, saved.plan.arguments, strict=True)):
        is_keyword = position >= saved.arguments.children[0].leaf_count
        use = "donated" if position in saved.donated else "keyword" if is_keyword else ""
        yield (
            name,
            _type(buffer.aval),
            _ipus(buffer),
            "frozen" if position < len(saved.frozen) else use,
        )


def _ipus(buffer: Buffer) -> str:
    return ",".join(map(str, buffer.placement.ipus))


def _type(aval: Any) -> str:
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]"


if __name__ == "__main__":
    sys.exit(main())
