"""What a file holds, and its manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jipu.analyse.placement import schedule_record
from jipu.archive import arrays, container, trees
from jipu.archive.arrays import pick, whole_number
from jipu.archive.format_1 import upgrade
from jipu.archive.plans import decode_plan, encode_plan
from jipu.archive.shardings import decode_sharding, encode_sharding
from jipu.archive.trees import Node
from jipu.errors import refusal
from jipu.plan.types import Plan
from jipu.report.data import from_dict, to_dict
from jipu.report.report import Report


@dataclass(frozen=True, eq=False)
class Saved:
    """A step that needs none of its source. Reading one compiles nothing."""

    name: str
    plan: Plan
    arguments: Node  # of `(args, kwargs)`, the frozen ones included
    results: Node
    names: tuple[str, ...]  # of the arguments' leaves
    donated: frozenset[int]
    out_shardings: Sequence[Any] | None
    report: Report
    platform: str
    jax_version: str
    format: int = container.FORMAT  # of the file that it was read from
    frozen_count: int = 0  # of leading positional arguments
    frozen: tuple[Any, ...] = ()  # their leaves

    @property
    def positional(self) -> tuple[Node, ...]:
        return self.arguments.children[0].children


def write(path: str, saved: Saved) -> None:
    # A pipeline's timeline grows with its micro-batches, and the plan can make it again.
    report = replace(saved.report, schedules=()) if saved.plan.all_loops() else saved.report
    blobs: list[Any] = [container.compress(path, to_dict(report))]
    shardings = saved.out_shardings
    manifest = {
        "name": saved.name,
        "jax": saved.jax_version,
        "platform": saved.platform,
        "report": 0,
        "arguments": trees.encode_node(saved.arguments),
        "results": trees.encode_node(saved.results),
        "names": list(saved.names),
        "donated": sorted(saved.donated),
        "out_shardings": None if shardings is None else list(map(encode_sharding, shardings)),
        **encode_plan(path, saved.plan, saved.platform, blobs),
    }
    first = len(blobs)
    blobs += map(arrays.encode_array, saved.frozen, (b.aval for b in saved.plan.arguments))
    manifest["frozen"] = {"arguments": saved.frozen_count, "blobs": list(range(first, len(blobs)))}
    container.write_container(path, manifest, blobs)


def read(path: str) -> Saved:
    manifest, blobs = container.read_container(path)
    with container.decoding(path):
        if manifest["format"] == 1:
            upgrade(path, manifest, blobs)
        saved = _decode(path, manifest, blobs)
        _check_counts(saved)
    return saved


def check_runs_here(path: str, saved: Saved) -> None:
    if saved.platform != (platform := current_platform()):
        raise refusal(
            f"{path} was compiled for the platform {saved.platform!r}, and JAX runs on "
            f"{platform!r} here.",
            "Load it on that platform, or save it again on this one.",
        )
    for dtype in {buffer.aval.dtype for buffer in saved.plan.buffers}:
        if jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype:
            raise refusal(
                f"{path} holds {dtype} values, and 64-bit types are off here.",
                'Call jax.config.update("jax_enable_x64", True) first.',
            )


def current_platform() -> str:
    return jax.export.default_export_platform()


def _decode(path: str, manifest: Mapping[str, Any], blobs: Sequence[bytes]) -> Saved:
    plan = decode_plan(path, manifest, blobs)
    arguments = trees.decode_node(manifest["arguments"])
    shardings = manifest["out_shardings"]
    frozen = (
        arrays.decode_array(pick(blobs, number), plan.arguments[position].aval)
        for position, number in enumerate(manifest["frozen"]["blobs"])
    )
    report = from_dict(Report, container.decompress(pick(blobs, manifest["report"])))
    if loops := plan.all_loops():
        report = replace(report, schedules=tuple(schedule_record(x, plan.ipus) for x in loops))
    return Saved(
        name=str(manifest["name"]),
        plan=plan,
        arguments=arguments,
        results=trees.decode_node(manifest["results"], arguments),
        names=tuple(map(str, manifest["names"])),
        donated=frozenset(pick(range(plan.argument_count), n) for n in manifest["donated"]),
        out_shardings=None if shardings is None else list(map(decode_sharding, shardings)),
        report=report,
        platform=str(manifest["platform"]),
        jax_version=str(manifest["jax"]),
        format=manifest["format"],
        frozen_count=whole_number(manifest["frozen"]["arguments"]),
        frozen=tuple(frozen),
    )


def _check_counts(saved: Saved) -> None:
    plan = saved.plan
    frozen = [saved.positional[position] for position in range(saved.frozen_count)]
    if not (
        [node.kind for node in saved.arguments.children] == ["tuple", "dict"]
        and saved.arguments.leaf_count == len(saved.names) == plan.argument_count
        and saved.results.leaf_count == len(plan.results)
        and (saved.out_shardings is None or len(saved.out_shardings) == len(plan.results))
        and sum(node.leaf_count for node in frozen) == len(saved.frozen)
    ):
        raise ValueError("the signature does not fit the plan")
