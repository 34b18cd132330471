"""Encodes a `Plan` in the manifest, and decodes it.

Each field is named explicitly, so that the format stays the same when the dataclasses change.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

from jipu.archive import arrays
from jipu.archive.arrays import pick, whole_number
from jipu.archive.checks import check_plan
from jipu.archive.container import Blobs, check_limit, compress, decompress
from jipu.archive.pipelines import decode_pipeline, decode_stage, encode_pipeline, encode_stage
from jipu.archive.programs import LoadedFunction, Module, check_no_callbacks, export_task
from jipu.ir.cost import Work
from jipu.mesh.grid import Grid, tracing_on
from jipu.plan.types import (
    Buffer,
    Carry,
    Exchange,
    Instruction,
    Iterate,
    Placement,
    Plan,
    Program,
    Run,
    Task,
    Transfer,
    Wait,
)

_EXCHANGES = ("sum", "gather", "scatter", "stack", "unstack", "reshard")
_PART = ("axis", "start", "rows")  # the fields of a transfer of part of a buffer


def encode_plan(path: str, plan: Plan, platforms: Sequence[str], blobs: Blobs) -> dict[str, Any]:
    """Returns the manifest's entries for `plan`, and adds its code and constants to `blobs`."""
    check_limit(path, "IPUs", plan.ipus * plan.replicas)
    for task in plan.tasks():
        check_no_callbacks(task)
    encoder = _Encoder(path, platforms, blobs)
    encoded = encoder.plan(plan)
    return {"ipus": plan.ipus, "replicas": plan.replicas, **encoder.tables, "plan": encoded}


def decode_plan(
    path: str, step: Mapping[str, Any], blobs: Sequence[bytes], constants: dict[Any, Any]
) -> Plan:
    """Returns a step's plan. `constants` caches decoded arrays, so a file's steps share them."""
    return _Decoder(path, step, blobs).plan(step["plan"], constants)


class _Encoder:
    def __init__(self, path: str, platforms: Sequence[str], blobs: Blobs) -> None:
        self.tables: dict[str, list[Any]] = {"types": [], "slots": [], "programs": [], "tasks": []}
        self._path = path
        self._platforms = platforms
        self._blobs = blobs
        self._rows: dict[tuple[str, str], int] = {}
        self._numbers: dict[Any, int] = {}  # of what has been encoded

    def plan(self, plan: Plan) -> dict[str, Any]:
        return {
            "buffers": [self._slot(buffer) for buffer in plan.buffers],
            "arguments": plan.argument_count,
            "constants": [
                {"buffer": number, "blob": self._constant(value, plan.buffers[number].aval)}
                for number, value in plan.constants.items()
            ],
            "instructions": [self._instruction(each, plan) for each in plan.instructions],
            "results": list(plan.results),
            "mesh": plan.grid and dataclasses.asdict(plan.grid),
        }

    def _instruction(self, instruction: Instruction, plan: Plan) -> dict[str, Any]:
        entry: dict[str, Any]
        match instruction:
            case Run():
                entry = {"do": "run", "task": self._task(instruction, plan)}
                entry["micro_batch"] = instruction.micro_batch
            case Transfer():
                entry = {"do": instruction.how}
                if instruction.how != "transfer":
                    entry |= {name: int(getattr(instruction, name)) for name in _PART}
            case Exchange() if instruction.how in _EXCHANGES:
                entry = {"do": instruction.how}
            case Wait():
                entry = {"do": "wait"}
            case Iterate():
                return self._loop(instruction, plan)
            case _:
                raise NotImplementedError(f"The file format has no {instruction}.")
        return entry | {"in": list(instruction.inputs), "out": list(instruction.outputs)}

    def _loop(self, loop: Iterate, plan: Plan) -> dict[str, Any]:
        check_limit(self._path, "iterations of one loop", loop.iterations)
        pipeline = loop.pipeline and compress(self._path, encode_pipeline(loop.pipeline))
        return {
            "do": "iterate",
            "trips": int(loop.iterations),
            "actions": [
                {"lane": lane, "instructions": [self._instruction(each, plan) for each in action]}
                for lane, action in loop.actions.items()
            ],
            "carries": loop.carries,
            "relays": loop.relays,
            "pipeline": self._blobs.add(pipeline) if pipeline else None,
            "while": loop.is_while,
            "in_flight": int(loop.in_flight),
        }

    def _task(self, run: Run, plan: Plan) -> int:
        if (task := run.task) not in self._numbers:
            entry = {
                "program": self._program(run, plan),
                "stage": encode_stage(task.stage),
                "kind": task.kind,
                "per_replica": task.per_replica,
                "recomputes": task.recomputes,
            }
            self._numbers[task] = self._row("tasks", entry)
        return self._numbers[task]

    def _program(self, run: Run, plan: Plan) -> int:
        if (program := run.task.program) not in self._numbers:
            inputs = [plan.buffers[number].aval for number in run.inputs]
            outputs = [plan.buffers[number].aval for number in run.outputs]
            with tracing_on(plan.mesh_of(run)):
                module = export_task(run.task, inputs, outputs, self._platforms)
            entry = {
                "name": program.name,
                "blob": self._blobs.add(module.code),
                "kept": module.kept,
                "calling_convention": module.calling_convention,
                "work": program.work and list(map(int, program.work)),
                "in": list(map(self._type, inputs)),
                "out": list(map(self._type, outputs)),
                "reuse": [list(pair) for pair in program.reuse],
            }
            self._numbers[program] = self._row("programs", entry)
        return self._numbers[program]

    def _slot(self, buffer: Buffer) -> int:
        placement = dataclasses.asdict(buffer.placement)
        entry = {"type": self._type(buffer.aval), "role": buffer.role, "placement": placement}
        return self._row("slots", entry)

    def _type(self, aval: Any) -> int:
        if aval not in self._numbers:
            self._numbers[aval] = self._row("types", arrays.encode_type(self._path, aval))
        return self._numbers[aval]

    def _constant(self, value: Any, aval: Any) -> int:
        if (key := (id(value), aval)) not in self._numbers:  # once, for all the IPUs that hold it
            self._numbers[key] = self._blobs.add(arrays.encode_array(value, aval))
        return self._numbers[key]

    def _row(self, table: str, entry: Mapping[str, Any]) -> int:
        if (key := (table, json.dumps(entry))) not in self._rows:
            self._rows[key] = len(self.tables[table])
            self.tables[table].append(entry)
        return self._rows[key]


class _Decoder:
    def __init__(self, path: str, manifest: Mapping[str, Any], blobs: Sequence[bytes]) -> None:
        self._ipus, self._replicas = map(whole_number, (manifest["ipus"], manifest["replicas"]))
        if not self._ipus or not self._replicas:
            raise ValueError("there are no IPUs")
        check_limit(path, "IPUs", self._ipus * self._replicas)
        self._blobs = blobs
        self._path = path
        self._platforms = tuple(map(str, manifest["platforms"]))
        self._types = [arrays.decode_type(path, entry) for entry in manifest["types"]]
        self._slots = list(map(self._slot, manifest["slots"]))
        self._programs = list(map(self._program, manifest["programs"]))
        self._tasks = list(map(self._task, manifest["tasks"]))

    def plan(self, entry: Mapping[str, Any], decoded: dict[Any, Any]) -> Plan:
        buffers = tuple(pick(self._slots, number) for number in entry["buffers"])
        constants = {}
        for each in entry["constants"]:
            blob, aval = each["blob"], pick(buffers, each["buffer"]).aval
            if (blob, aval) not in decoded:
                decoded[blob, aval] = arrays.decode_array(pick(self._blobs, blob), aval)
            constants[each["buffer"]] = decoded[blob, aval]
        plan = Plan(
            ipus=self._ipus,
            replicas=self._replicas,
            buffers=buffers,
            argument_count=whole_number(entry["arguments"]),
            constants=constants,
            instructions=tuple(map(self._instruction, entry["instructions"])),
            results=tuple(map(whole_number, entry["results"])),
            grid=self._grid(entry["mesh"]) if entry.get("mesh") else None,
        )
        check_plan(plan)
        return plan

    def _grid(self, entry: Mapping[str, Any]) -> Grid:
        inner = tuple((str(name), whole_number(size)) for name, size in entry["inner"])
        grid = Grid(
            whole_number(entry["stages"]), inner, tuple(map(whole_number, entry["devices"]))
        )
        count, devices = grid.stages * self._replicas * grid.inner_size, entry["devices"]
        if grid.stages < self._ipus or not 0 < count == len(devices) == len(set(devices)):
            raise ValueError("the mesh does not match its devices")
        return grid

    def _instruction(self, entry: Mapping[str, Any]) -> Instruction:
        if entry["do"] == "iterate":
            return self._loop(entry)
        inputs, outputs = (tuple(map(whole_number, entry[key])) for key in ("in", "out"))
        match entry["do"]:
            case "run":
                part = None if entry["micro_batch"] is None else whole_number(entry["micro_batch"])
                return Run(pick(self._tasks, entry["task"]), inputs, outputs, part)
            case "transfer":
                return Transfer(inputs, outputs)
            case "feed" | "cut" | "join" as how:
                return Transfer(inputs, outputs, how, *(whole_number(entry[key]) for key in _PART))
            case how if how in _EXCHANGES:
                return Exchange(how, inputs, outputs)
            case "wait":
                return Wait(inputs)
        raise ValueError(f"unknown instruction {entry['do']!r}")

    def _loop(self, entry: Mapping[str, Any]) -> Iterate:
        iterations, pipeline = whole_number(entry["trips"]), None
        check_limit(self._path, "iterations of one loop", iterations)
        actions = {
            tuple(action["lane"]): tuple(map(self._instruction, action["instructions"]))
            for action in entry["actions"]
        }
        if len(actions) != len(entry["actions"]) or not all(
            kind in ("F", "B", "W") and type(stage) is int for kind, stage in actions
        ):
            raise ValueError("a loop's lanes are malformed")
        if (blob := entry["pipeline"]) is not None:
            pipeline = decode_pipeline(decompress(pick(self._blobs, blob)), iterations, self._ipus)
            if [lane for lane in pipeline.schedule.lanes if lane in actions] != list(actions):
                raise ValueError("a loop's actions are not its schedule's")
        carries = tuple(Carry(*map(whole_number, carry)) for carry in entry["carries"])
        is_while, in_flight = bool(entry.get("while")), whole_number(entry.get("in_flight", 0))
        relays = tuple((whole_number(a), whole_number(b)) for a, b in entry.get("relays", ()))
        return Iterate(iterations, actions, carries, pipeline, 1, is_while, in_flight, relays)

    def _task(self, entry: Mapping[str, Any]) -> Task:
        return Task(
            program=pick(self._programs, entry["program"]),
            stage=decode_stage(entry["stage"], self._ipus),
            kind=str(entry["kind"]),
            per_replica=bool(entry["per_replica"]),
            recomputes=str(entry["recomputes"]),
        )

    def _program(self, entry: Mapping[str, Any]) -> Program:
        inputs, outputs = (tuple(pick(self._types, n) for n in entry[key]) for key in ("in", "out"))
        kept = tuple(pick(range(len(inputs)), position) for position in entry["kept"])
        convention = whole_number(entry["calling_convention"])
        module = Module(pick(self._blobs, entry["blob"]), kept, convention)
        return Program(
            name=str(entry["name"]),
            function=LoadedFunction(module, self._platforms, inputs, outputs),
            reuse=tuple((whole_number(output), whole_number(at)) for output, at in entry["reuse"]),
            work=None if entry["work"] is None else Work(*map(whole_number, entry["work"])),
        )

    def _slot(self, entry: Mapping[str, Any]) -> Buffer:
        where = entry["placement"]
        placement = Placement(
            ipus=tuple(pick(range(self._ipus), ipu) for ipu in where["ipus"]),
            spec=tuple(tuple(map(str, axes)) for axes in where["spec"]),
            varies=tuple(map(str, where["varies"])),
            memory=str(where["memory"]),
        )
        return Buffer(pick(self._types, entry["type"]), placement, str(entry["role"]))
