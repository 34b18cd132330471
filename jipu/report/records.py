"""Defines the parts of a `Report`. A time is modelled unless its record's name says "Measured"."""

from __future__ import annotations

from dataclasses import dataclass, field

_GRID_COLUMNS = 100


@dataclass(frozen=True)
class OpRecord:
    """Says where one op was written, and where it runs."""

    primitive: str
    scope: str
    source: str = field(compare=False)
    stage: int
    ipu: int
    phase: str  # "forward", "recompute" or "backward" in a micro-batch loop, else "outer"


@dataclass(frozen=True)
class StageRecord:
    """Describes one stage. Its times are for one micro-batch."""

    id: int
    ipu: int
    name: str
    source: str = field(compare=False)  # where its mark begins; with no mark, its first op
    ops: int
    modelled_forward_seconds: float
    modelled_backward_seconds: float


@dataclass(frozen=True)
class FlowRecord:
    """Says what one stage sends another for each micro-batch."""

    source: int
    target: int
    phase: str  # "forward" or "backward"
    bytes: int


@dataclass(frozen=True)
class StashRecord:
    """Describes a value that waits for the backward pass."""

    stage: int
    shape: tuple[int, ...]
    dtype: str
    depth: int  # copies in flight
    bytes: int  # of all copies
    source: str = field(compare=False)


@dataclass(frozen=True)
class ActionRecord:
    """Describes one pass of one stage over one of a replica's micro-batches."""

    kind: str  # "F" forward; "B" backward; "W" weight gradients, where they are split from B
    stage: int
    micro_batch: int
    column: int  # in the grid, where every action takes the same time
    modelled_start: float
    modelled_end: float


@dataclass(frozen=True)
class ScheduleRecord:
    """Says what each IPU does in a micro-batch loop. `str` gives a grid."""

    name: str
    micro_batches: int  # of one replica
    actions: tuple[tuple[ActionRecord, ...], ...]  # by IPU
    modelled_seconds: float
    bubble: float  # the idle fraction of the modelled time
    unit: str = "IPU"  # what a row is called

    def __str__(self) -> str:
        shows_stage = any(len({action.stage for action in row}) > 1 for row in self.actions)
        cells = [
            {a.column: f"{a.stage if shows_stage else ''}{a.kind}{a.micro_batch}" for a in row}
            for row in self.actions
        ]
        width = max((len(text) for row in cells for text in row.values()), default=1)
        columns = sorted({column for row in cells for column in row})
        room = (_GRID_COLUMNS - 10) // (width + 1)
        shown: list[int | None] = [*columns]
        if len(columns) > room:  # the middle is the steady state
            shown = [*columns[: room // 2], None, *columns[-(room // 2) :]]
        lines = []
        for ipu, row in enumerate(cells):
            words = ("…" if c is None else row.get(c, "·").ljust(width) for c in shown)
            name = f"{self.unit} {ipu:<{len(str(len(cells) - 1))}}"
            lines.append(f"{name}  {' '.join(words)}".rstrip())
        return "\n".join(lines)


@dataclass(frozen=True)
class LoopRecord:
    """Holds a pipelined loop's modelled times, from which a loaded report redraws its schedule."""

    start: float  # in the step
    # By kind of pass and position in the chain of stages: its length, and how late its input is.
    durations: tuple[tuple[str, int, float], ...]
    delays: tuple[tuple[str, int, float], ...]


@dataclass(frozen=True)
class MeasuredTask:
    """Describes work that really ran. Its times are seconds from the start of the step."""

    # "forward", "backward", "forward_backward", "weight_gradient", "outer" (outside the loop), or
    # "exchange" (between replicas)
    kind: str
    stage: int | None
    micro_batch: int | None
    start: float
    end: float


@dataclass(frozen=True)
class MeasuredStep:
    """Describes one real step on JAX's devices. These are not times on Graphcore's hardware."""

    seconds: float
    devices: str  # such as "2 CPU devices"
    tasks: tuple[tuple[MeasuredTask, ...], ...]  # by IPU

    @property
    def idle(self) -> float:
        """Returns the fraction of the step in which an IPU had no task, on average."""
        busy = sum(task.end - task.start for row in self.tasks for task in row)
        return 1 - busy / (self.seconds * len(self.tasks))

    @property
    def stage_seconds(self) -> dict[int, float]:
        """Returns the time that each stage spent on its passes, over all the micro-batches."""
        seconds: dict[int, float] = {}
        for task in (task for row in self.tasks for task in row if task.kind != "outer"):
            if task.stage is not None:
                seconds[task.stage] = seconds.get(task.stage, 0.0) + task.end - task.start
        return seconds


@dataclass(frozen=True)
class MeshRecord:
    """Describes the mesh that a step is planned for."""

    axes: tuple[tuple[str, int], ...]  # names and sizes, in the mesh's order
    # For each IPU, and in it for each replica, the devices that share a micro-batch: positions in
    # `jax.devices()`. Those of an abstract mesh are numbered in its own order.
    groups: tuple[tuple[tuple[int, ...], ...], ...]
    is_abstract: bool

    @property
    def shape(self) -> str:
        return " x ".join(f"{name} {size}" for name, size in self.axes)
