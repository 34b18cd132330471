"""Converts between a file's manifest and blobs and the `Saved` steps that they describe."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax

from jipu.archive import container, trees
from jipu.archive.arrays import pick
from jipu.archive.format_1 import upgrade
from jipu.archive.frozen import decode_frozen, encode_frozen
from jipu.archive.plans import decode_plan, encode_plan
from jipu.archive.shardings import decode_sharding, encode_sharding
from jipu.archive.trees import Skeleton
from jipu.cost.placement import schedule_record, with_times
from jipu.errors import Error, refusal
from jipu.frontend.settings import Settings
from jipu.plan.types import Plan
from jipu.report.data import from_dict, to_dict
from jipu.report.report import Report

# Matches the folders of an absolute `file:line` within a sentence.
_FOLDERS = re.compile(r"(?<![^\s(])(?:[A-Za-z]:)?[/\\](?:[^/\\:\n]+[/\\])*(?=[^/\\:\n]+:\d)")


@dataclass(frozen=True, eq=False)
class Saved:
    """Holds a step that runs without its source. Reading one compiles nothing."""

    name: str
    plan: Plan
    arguments: Skeleton  # of `(args, kwargs)`, the frozen ones included
    results: Skeleton
    names: tuple[str, ...]  # of the arguments' leaves
    donated: frozenset[int]
    out_shardings: Sequence[Any] | None
    report: Report
    platforms: tuple[str, ...]
    jax_version: str
    format: int | None = None  # of the file that it was read from
    # These two are the same for all the steps of a file.
    frozen_count: int = 0  # of leading positional arguments
    frozen: tuple[Any, ...] = ()  # their leaves
    # Writing lowers the programs again, and JAX's settings change what they lower to.
    settings: Settings = field(default_factory=lambda: Settings({}))

    @property
    def positional(self) -> tuple[Skeleton, ...]:
        return self.arguments.children[0].children


def write(path: str, steps: Sequence[Saved]) -> None:
    blobs, first = container.Blobs(), steps[0]
    entries = [_encode(path, step, blobs) for step in steps]
    avals = [buffer.aval for buffer in first.plan.arguments[: len(first.frozen)]]
    frozen = encode_frozen(path, first.positional[: first.frozen_count], first.frozen, avals, blobs)
    container.write_container(path, {"frozen": frozen, "steps": entries}, blobs.contents)


def read(path: str) -> tuple[Saved, ...]:
    manifest, blobs = container.read_container(path)
    with container.decoding(path):
        if manifest["format"] == 1:
            manifest = upgrade(path, manifest, blobs)
        common = {
            "format": manifest["format"],
            "frozen_count": len(manifest["frozen"]["arguments"]),
            "frozen": decode_frozen(path, manifest["frozen"], blobs),
        }
        constants: dict[Any, Any] = {}
        steps = tuple(
            replace(_decode(path, entry, blobs, constants), **common) for entry in manifest["steps"]
        )
        if not steps:
            raise ValueError("there are no steps")
        for step in steps:
            _check_signature(step)
    return steps


def cannot_compile(path: str, saved: Saved, error: Exception) -> Error:
    if saved.jax_version == jax.__version__:
        fix = "The file is probably damaged: save it again."
    else:
        fix = f"Load it with JAX {saved.jax_version}, or save it again with this one."
    return refusal(
        f"JAX {jax.__version__} cannot compile {path}, which JAX {saved.jax_version} saved: "
        f"{error!s:.400}",
        f"{fix} jipu.load_frozen still returns its frozen arguments.",
    )


def check_runs_here(path: str, saved: Saved) -> None:
    if (platform := current_platform()) not in saved.platforms:
        raise refusal(
            f"{path} was compiled for the platform {' or '.join(map(repr, saved.platforms))}, and "
            f"JAX runs on {platform!r} here.",
            f"Load it there, or save it again with platforms={(*saved.platforms, platform)}.",
        )
    for dtype in {buffer.aval.dtype for buffer in saved.plan.buffers}:
        if jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype:
            raise refusal(
                f"{path} holds {dtype} values, and 64-bit types are off here.",
                'Call jax.config.update("jax_enable_x64", True) first.',
            )


def current_platform() -> str:
    return jax.export.default_export_platform()


def _encode(path: str, saved: Saved, blobs: container.Blobs) -> dict[str, Any]:
    # Pipelines' timelines are left out. They grow with the number of micro-batches, and reading
    # rebuilds them from the plan.
    report = replace(saved.report, schedules=saved.report.schedules[len(saved.plan.all_loops()) :])
    shardings = saved.out_shardings
    with saved.settings.applied():
        return {
            "name": saved.name,
            "jax": saved.jax_version,
            "platforms": list(saved.platforms),
            "report": blobs.add(container.compress(path, _without_folders(to_dict(report)))),
            "arguments": trees.encode_skeleton(saved.arguments),
            "results": trees.encode_skeleton(saved.results),
            "names": list(saved.names),
            "donated": sorted(saved.donated),
            "out_shardings": None if shardings is None else list(map(encode_sharding, shardings)),
            **encode_plan(path, saved.plan, saved.platforms, blobs),
        }


def _without_folders(data: Any, key: str = "") -> Any:
    """Drops the folders from each source line in a report's data, since files are handed on."""
    if isinstance(data, dict):
        return {name: _without_folders(value, str(name)) for name, value in data.items()}
    if isinstance(data, list):
        return [_without_folders(value, key) for value in data]
    if isinstance(data, str):
        return os.path.basename(data) if key.endswith("source") else _FOLDERS.sub("", data)
    return data


def _decode(
    path: str, entry: Mapping[str, Any], blobs: Sequence[bytes], constants: dict[Any, Any]
) -> Saved:
    plan = decode_plan(path, entry, blobs, constants)
    arguments = trees.decode_skeleton(entry["arguments"])
    shardings = entry["out_shardings"]
    report = from_dict(Report, container.decompress(pick(blobs, entry["report"])))
    loops = itertools.starmap(with_times, itertools.zip_longest(plan.all_loops(), report.loops))
    remade = tuple(schedule_record(loop, plan.ipus) for loop in loops)
    report = replace(report, schedules=remade + report.schedules)
    return Saved(
        name=str(entry["name"]),
        plan=plan,
        arguments=arguments,
        results=trees.decode_skeleton(entry["results"], arguments),
        names=tuple(map(str, entry["names"])),
        donated=frozenset(pick(range(plan.argument_count), n) for n in entry["donated"]),
        out_shardings=None if shardings is None else list(map(decode_sharding, shardings)),
        report=report,
        platforms=tuple(map(str, entry["platforms"])),
        jax_version=str(entry["jax"]),
    )


def _check_signature(saved: Saved) -> None:
    plan = saved.plan
    frozen = [saved.positional[position] for position in range(saved.frozen_count)]
    if not (
        [node.kind for node in saved.arguments.children] == ["tuple", "dict"]
        and saved.arguments.kind == "tuple"
        and saved.arguments.leaf_count == len(saved.names) == plan.argument_count
        and saved.results.leaf_count == len(plan.results)
        and (saved.out_shardings is None or len(saved.out_shardings) == len(plan.results))
        and sum(node.leaf_count for node in frozen) == len(saved.frozen)
        and all(
            (leaf.shape, leaf.dtype) == (buffer.aval.shape, buffer.aval.dtype)
            for leaf, buffer in zip(saved.frozen, plan.arguments, strict=False)
        )
    ):
        raise ValueError("the signature does not fit the plan")
    for sharding, slot in zip(saved.out_shardings or (), plan.results, strict=False):
        if sharding is not None:
            sharding.shard_shape(plan.buffers[slot].aval.shape)  # raises if it does not divide
