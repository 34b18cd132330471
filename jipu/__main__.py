"""The `jipu` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from jipu.archive import file, trees
from jipu.errors import Error
from jipu.files import path_text
from jipu.report.text import table


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("jipu", description="Tools for saved jipu programs.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check a saved program, and print its signature and report"
    inspect = commands.add_parser("inspect", help=summary, description=summary)
    inspect.add_argument("file", metavar="FILE", help="a file from Executable.save")
    arguments = parser.parse_args(argv)
    try:
        text = summarise(file.read(path_text(arguments.file)))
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


def summarise(saved: file.Saved) -> str:
    plan = saved.plan
    results = (
        (f"result{path}", _type(plan.buffers[slot].aval), plan.buffers[slot].ipu)
        for path, slot in zip(trees.leaf_paths(saved.results), plan.results, strict=True)
    )
    return "\n\n".join(
        [
            f"{saved.name}: format {saved.format}, "
            f"saved by JAX {saved.jax_version} for {saved.platform}",
            table(("argument", "type", "IPU", ""), _argument_rows(saved)),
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
            buffer.ipu,
            "frozen" if position < len(saved.frozen) else use,
        )


def _type(aval: Any) -> str:
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]"


if __name__ == "__main__":
    sys.exit(main())
