"""Turns the manifest and blobs of a file of format 1 into those of the current format.

Format 1 holds one step for one platform, writes a micro-batch loop out, gives a loop of steps a
plan of its own, and holds each program in `jax.export`'s wrapper.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers  # type: ignore[import-untyped]
import numpy as np

from jipu.archive.arrays import pick, whole_number
from jipu.archive.container import compress
from jipu.options import REPLICA_AXIS

# The wrapper is a flatbuffer. These are the numbers of the fields that call its module.
_CODE, _CALLING_CONVENTION, _KEPT = 13, 14, 15


def upgrade(path: str, manifest: dict[str, Any], blobs: list[Any]) -> dict[str, Any]:
    """Returns the manifest in the current format. It modifies `manifest` and `blobs` in place."""
    frozen = frozen_entry(manifest)
    _upgrade_step(path, manifest, blobs)
    return {"format": 1, "frozen": frozen, "steps": [manifest]}


def frozen_entry(manifest: Mapping[str, Any]) -> dict[str, Any]:
    positional = manifest["arguments"]["children"][0].get("children", [])
    slots = (pick(manifest["slots"], slot) for slot in manifest["plan"]["buffers"])
    count = whole_number(manifest["frozen"]["arguments"])
    return {
        "arguments": [positional[position] for position in range(count)],
        "leaves": [
            {"type": pick(manifest["types"], slot["type"]), "blob": blob}
            for blob, slot in zip(manifest["frozen"]["blobs"], slots, strict=False)
        ],
    }


def _upgrade_step(path: str, manifest: dict[str, Any], blobs: list[Any]) -> None:
    manifest["platforms"] = [manifest["platform"]]
    blobs[manifest["report"]] = compress(path, json.loads(pick(blobs, manifest["report"])))
    for program in manifest["programs"]:
        code, fields = _unwrap(pick(blobs, program["blob"]))
        program |= fields | {"blob": len(blobs), "work": None}
        blobs.append(code)
    for task in manifest["tasks"]:
        task["recomputes"] = ""
    for slot in manifest["slots"]:
        axis = slot["split_axis"]
        rank = len(pick(manifest["types"], slot["type"])["shape"])
        slot["placement"] = {
            "ipus": [slot["ipu"]],
            "spec": [] if axis is None else [[]] * pick(range(rank), axis) + [[REPLICA_AXIS]],
            "varies": [REPLICA_AXIS] if slot["per_replica"] else [],
            "memory": "host" if slot.get("on_host") else "device",
        }
    old = manifest["plan"]
    merged = _MergedPlans()
    instructions, results = merged.add(old, ())
    manifest["plan"] = old | {
        "buffers": merged.buffers,
        "constants": merged.constants,
        "instructions": instructions,
        "results": results,
    }


def _unwrap(wrapper: bytes) -> tuple[bytes, dict[str, Any]]:
    table = flatbuffers.Table(wrapper, int.from_bytes(wrapper[:4], "little"))
    kinds = flatbuffers.number_types

    def vector(field: int, kind: Any) -> np.ndarray:
        offset = table.Offset(4 + 2 * field)
        return table.GetVectorAsNumpy(kind, offset) if offset else np.zeros(0, int)

    convention = table.GetSlot(4 + 2 * _CALLING_CONVENTION, 0, kinds.Uint16Flags)
    kept = vector(_KEPT, kinds.Uint16Flags).tolist()
    return vector(_CODE, kinds.Uint8Flags).tobytes(), {
        "kept": kept,
        "calling_convention": convention,
    }


class _MergedPlans:
    """Numbers the buffers of a plan, and of the plans inside it, in one list."""

    def __init__(self) -> None:
        self.buffers: list[int] = []  # each one's slot
        self.constants: list[dict[str, Any]] = []

    def add(self, plan: Mapping[str, Any], arguments: Sequence[int]) -> tuple[list[Any], list[int]]:
        """Returns the renumbered instructions and results of `plan`, given its `arguments`."""
        numbers = [*arguments, *map(self._new, plan["buffers"][len(arguments) :])]
        self.constants += [c | {"buffer": pick(numbers, c["buffer"])} for c in plan["constants"]]
        instructions = []
        for entry in plan["instructions"]:
            inputs = [pick(numbers, number) for number in entry["in"]]
            outputs = [pick(numbers, number) for number in range(*entry["out"])]
            if entry["do"] == "iterate":
                instructions += self._loop(entry, inputs, outputs)
            else:
                instructions.append(entry | {"in": inputs, "out": outputs})
        return instructions, [pick(numbers, number) for number in plan["results"]]

    def _loop(self, entry: Mapping[str, Any], inputs: list[int], outputs: list[int]) -> list[Any]:
        """Converts a loop, and adds the transfers around it that format 1 left implicit."""
        body, fixed = entry["plan"], len(inputs) - len(outputs)
        slots = body["buffers"][: len(inputs)]
        operands, befores, afters, finals = (
            list(map(self._new, each)) for each in (slots, *[slots[fixed:]] * 3)
        )
        iteration, results = self.add(body, [*operands[:fixed], *befores])
        loop = {
            "do": "iterate",
            "trips": whole_number(entry["length"]),
            "actions": [
                {"lane": ["F", 0], "instructions": iteration + _transfers(results, afters)}
            ],
            "carries": list(zip(operands[fixed:], befores, afters, finals, strict=True)),
            "pipeline": None,
        }
        return [*_transfers(inputs, operands), loop, *_transfers(finals, outputs)]

    def _new(self, slot: int) -> int:
        self.buffers.append(slot)
        return len(self.buffers) - 1


def _transfers(sources: Sequence[int], targets: Sequence[int]) -> list[Any]:
    pairs = zip(sources, targets, strict=True)
    return [{"do": "transfer", "in": [source], "out": [target]} for source, target in pairs]
