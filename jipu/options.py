"""Defines `jipu.Options`, which affects a step's placement, order and memory, not its results."""

from __future__ import annotations

import dataclasses
import difflib
import itertools
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jax.sharding import AbstractMesh, Mesh

from jipu import targets
from jipu.errors import check_choice, check_count, refusal
from jipu.targets import Target

Recompute: TypeAlias = str | Callable[..., Any]

SCHEDULES = ("1f1b", "gpipe", "sequential", "zero_bubble", "interleaved", "auto")
V_SCHEDULES = ("zero_bubble_v", "dualpipe_v")  # these need two stages on each IPU
RECOMPUTE_MODES = ("none", "elementwise", "stage")
PATTERNS = ("expand_cast", "slice_cast", "in_place")

# The axes of a mesh that are jipu's. The model runs no collective over either.
STAGE_AXIS, REPLICA_AXIS = "stage", "replica"

# Planning takes time and memory in proportion to these counts, so a slip must be refused at once.
MOST_MICRO_BATCHES = 1 << 20
MOST_IPUS = 1 << 12  # in one replica
MOST_STAGES = 1 << 20
MOST_PARTS = 1 << 12  # of one scan
MOST_REPLICAS = 1 << 16
MOST_DEVICES = 1 << 18  # of a mesh
MOST_UNROLLED_OPS = 1 << 16  # that one scan becomes


class _Default(str):
    """Marks a default value. It equals the plain string, but the planner may override it."""


class _Implied(int):
    """Marks a count that the user has not given, so that a mesh may set it."""


_DEFAULT_SCHEDULE: str = _Default("1f1b")
DEFAULT_RECOMPUTE: str = _Default("elementwise")
_ONE_REPLICA: int = _Implied(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Says how `jipu.jit` lays a step out. No option changes its results beyond rounding.

    It is a frozen dataclass, and takes keywords only. The defaults are `schedule="1f1b"`,
    `replicas=1`, `recompute="elementwise"`, `auto_stage="same_as_ipu"`, `outlining=True`, all
    `patterns`, and `available_memory_proportion=0.6`. The rest are False, None or empty.

    Attributes:
        schedule: "1f1b", "gpipe", "sequential", "zero_bubble", or "auto" for the fastest in the
            model that fits the target. "1f1b" interleaves where an IPU holds several stages.
            "interleaved" is 1F1B for which `auto_partition` makes two stages on each IPU.
            "zero_bubble_v" and "dualpipe_v" are for stages placed 0, 1, .., n-1, n-1, .., 0. Or a
            table with a row of actions for each IPU, as in `report.schedule.actions`; an action may
            also be written `("F", stage, micro_batch)` or "0F3", and a row "0F0 0F1 0B0 0B1".
        replicas: Copies of the pipeline. Micro-batch `i` goes to replica `i % replicas`.
        recompute: What is computed again in the backward pass: "none"; "elementwise", all but
            matmuls and convolutions; "stage", all but a stage's inputs and the checkpoints; a
            `jax.checkpoint` policy; or a mapping from stage id to any of these.
        auto_stage: The id of a mark that has none: "same_as_ipu", or "increment" to count 1, 2, 3
            in program order.
        strict_stages: Whether an op of the model outside every mark, after the first mark, is an
            error.
        place: Sticky marks for code that cannot be edited: from a `jax.named_scope` path, such as
            "Net/Block_4", to an IPU; or for a scope with a scan over layers, to a list of IPUs, as
            in `jipu.stages`.
        target: The chip whose memory and speed are modelled, such as `jipu.targets.H100`. With None
            the report checks no limit, and models the devices that JAX runs on.
        auto_round_ipus: With a Graphcore chip as the target, whether to reserve the next power of
            two of IPUs rather than refuse another count.
        outlining: Whether repeated work is compiled once.
        patterns: The rewrites to apply, of "expand_cast", "slice_cast" and "in_place"; `()` for
            none.
        available_memory_proportion: With a Graphcore chip as the target, the share of a tile that a
            matmul's temporaries may take: a number, or one for each IPU of a replica.
        shard_optimizer_state: Whether state that only the update reads is split over the replicas.
        offload_optimizer_state: Whether that state is kept in host memory between updates.
        offload_weights: Whether weights and gradient accumulators are kept in host memory. Each is
            fetched just ahead of its use, so a model that is larger than its device runs layer by
            layer.
        offload_stashes: Whether activations that wait for a backward pass are kept in host memory.
        working_copies: Whether a stage keeps its weights for the whole step in the form that its
            layers read (cast, gathered, a buffer for each layer), and its gradient accumulators
            unreduced. With None each stage does if that saves time and fits the target and the
            device; `report.working_copies` says which. False takes the least memory.
        auto_partition: A number of IPUs for each replica, over which jipu partitions the model
            itself. Marks are kept. A stage that does not fit recomputes more, unless `recompute` is
            given.
        mesh: A `Mesh`, or for a report an `AbstractMesh`. Its axis "stage" indexes IPUs, and an
            axis "replica" gives `replicas`. The others shard each micro-batch, as under `jax.jit`.
            The default is the mesh that `jax.set_mesh` has set.

    Examples:
        >>> gradient = jipu.grad(lambda w, x: jnp.sum(x @ w), micro_batches=4)
        >>> step = jipu.jit(gradient, jipu.Options(replicas=2))
        >>> len(step(jnp.ones(3), jnp.ones((8, 3))).devices())
        2
    """

    schedule: str | Sequence[Sequence[Any]] = _DEFAULT_SCHEDULE
    replicas: int = _ONE_REPLICA
    recompute: Recompute | Mapping[int, Recompute] = dataclasses.field(
        default=DEFAULT_RECOMPUTE, hash=False
    )
    auto_stage: str = "same_as_ipu"
    strict_stages: bool = False
    place: Mapping[str, int | Sequence[int]] = dataclasses.field(default_factory=dict, hash=False)
    target: Target | None = None
    auto_round_ipus: bool = False
    outlining: bool = True
    patterns: Collection[str] = PATTERNS
    available_memory_proportion: float | Sequence[float] = 0.6
    shard_optimizer_state: bool = False
    offload_optimizer_state: bool = False
    offload_weights: bool = False
    offload_stashes: bool = False
    working_copies: bool | None = None
    auto_partition: int | None = None
    mesh: Mesh | AbstractMesh | None = None

    def __new__(cls, *args: Any, **keywords: Any) -> Options:
        for name in sorted(keywords.keys() - cls.__dataclass_fields__.keys()):
            near = difflib.get_close_matches(name, cls.__dataclass_fields__, n=1)
            fix = f"Did you mean {near[0]}?" if near else "See help(jipu.Options)."
            raise refusal(
                f"jipu.Options has no field {name!r}.",
                where_it_belongs(name, keywords[name]) or fix,
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", _checked_schedule(self.schedule))
        check_count("replicas", self.replicas, minimum=1, maximum=MOST_REPLICAS)
        object.__setattr__(self, "replicas", _replicas_on(self.mesh, self.replicas))
        check_choice("auto_stage", self.auto_stage, ("same_as_ipu", "increment"))
        if self.auto_partition is not None:
            check_count("auto_partition", self.auto_partition, minimum=1, maximum=MOST_IPUS)
            object.__setattr__(self, "auto_partition", int(self.auto_partition))
        _check_recompute(self.recompute)
        object.__setattr__(self, "place", _checked_place(self.place))
        if not isinstance(self.target, Target | None):
            name = str(self.target).upper()
            name = name if isinstance(getattr(targets, name, None), Target) else "MK2"
            raise refusal(
                f"target is {self.target!r}.", f"Give a chip, such as jipu.targets.{name}."
            )
        object.__setattr__(self, "patterns", _checked_patterns(self.patterns))
        proportion = _checked_proportion(self.available_memory_proportion)
        object.__setattr__(self, "available_memory_proportion", proportion)
        if not isinstance(self.working_copies, bool | None):
            raise refusal(f"working_copies is {self.working_copies!r}.", "Use None, True or False.")
        if self.working_copies and self.offload_weights:
            raise refusal(
                "working_copies=True keeps weights on the device, and offload_weights=True off it.",
                "Leave one of them out.",
            )
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type == "bool" and not isinstance(value, bool):
                raise refusal(f"{field.name} is {value!r}.", "Use True or False.")
            if isinstance(value, Mapping):  # the caller may go on to change theirs
                object.__setattr__(self, field.name, dict(value))

    def __repr__(self) -> str:
        defaults = vars(Options())
        if self.auto_partition and not isinstance(self.recompute, _Default):
            defaults["recompute"] = None  # here an explicit "elementwise" differs from the default
        given = (f"{name}={x!r}" for name, x in vars(self).items() if x != defaults[name])
        return f"Options({', '.join(given)})"


def where_it_belongs(name: str, value: Any) -> str | None:
    """Returns how to spell a keyword that was given to the wrong function, if jipu has it."""
    given = f"{name}={value!r}" if isinstance(value, str | int) else f"{name}=..."
    if name in Options.__dataclass_fields__:
        return f"It is an option: write jipu.jit(f, jipu.Options({given}))."
    if name in ("micro_batches", "reduce", "reduce_grads", "accumulate_dtype", "collect", "carry"):
        return f"It changes the numbers, so it goes in the step: jipu.value_and_grad(f, {given})."
    if name.startswith(("donate_arg", "static_arg")) or name in ("in_shardings", "out_shardings"):
        return f"It is an argument of jit: write jipu.jit(f, options, {given})."
    return None


def recompute_for(options: Options, stage_id: int) -> Recompute:
    if isinstance(options.recompute, Mapping):
        return options.recompute.get(stage_id, DEFAULT_RECOMPUTE)
    return options.recompute


def may_recompute_more(options: Options, stage_id: int) -> bool:
    """Tells whether the user has left this stage's recomputation at its default."""
    return isinstance(recompute_for(options, stage_id), _Default)


def is_given(value: Any) -> bool:
    """Tells whether the user set this schedule, `recompute` or `replicas`, even to its default."""
    return not isinstance(value, _Default | _Implied)


def proportion_for(options: Options, ipu: int) -> float:
    proportion = options.available_memory_proportion
    return proportion[ipu] if isinstance(proportion, Sequence) else proportion


def _replicas_on(mesh: Any, replicas: int) -> int:
    if mesh is None:
        return _ONE_REPLICA if isinstance(replicas, _Implied) else replicas
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise refusal(f"mesh is {mesh!r}.", "Give a Mesh, such as jax.make_mesh makes.")
    if STAGE_AXIS not in mesh.axis_names:
        raise refusal(
            f'The mesh {dict(mesh.shape)} has no axis "stage", so it cannot place the stages.',
            'Add one, as in jax.make_mesh((2, 4), ("stage", "model")); or leave out the mesh, and '
            "jax.set_mesh.",
        )
    check_count(
        'The size of the axis "stage"', mesh.shape[STAGE_AXIS], minimum=1, maximum=MOST_IPUS
    )
    size = mesh.shape.get(REPLICA_AXIS, 1)
    check_count('The size of the axis "replica"', size, minimum=1, maximum=MOST_REPLICAS)
    check_count(f"The size of the mesh {dict(mesh.shape)}", mesh.size, 1, maximum=MOST_DEVICES)
    if replicas != size and not isinstance(replicas, _Implied):
        raise refusal(
            f"replicas={replicas} contradicts the mesh {dict(mesh.shape)}.",
            'Leave replicas out: with a mesh, the size of an axis "replica" gives it.',
        )
    return _Implied(size)


def _checked_schedule(schedule: Any) -> str | tuple[tuple[tuple[str, int, int], ...], ...]:
    """Returns a schedule's name, or its table as plain tuples.

    Whether a table suits the loop is checked later, when the loop is known.
    """
    if not isinstance(schedule, list | tuple):
        check_choice("schedule", schedule, (*SCHEDULES, *V_SCHEDULES))
        return schedule
    rows = [row.split() if isinstance(row, str) else row for row in schedule]
    if not all(isinstance(row, list | tuple) for row in rows) or not any(rows):
        raise refusal(
            f"schedule is {schedule!r:.80}.",
            'Give a name, or a row of actions for each IPU, as in ["0F0 0B0", "1F0 1B0"].',
        )
    return tuple(tuple(_checked_action(x, ipu) for x in row) for ipu, row in enumerate(rows))


def _checked_action(action: Any, ipu: int) -> tuple[str, int, int]:
    parts = action
    if isinstance(action, str) and (match := re.fullmatch(r"([0-9]{1,9})(.)([0-9]{1,9})", action)):
        parts = match[2], int(match[1]), int(match[3])
    elif hasattr(action, "micro_batch"):
        parts = action.kind, action.stage, action.micro_batch
    if not (isinstance(parts, list | tuple) and len(parts) == 3 and parts[0] in ("F", "B", "W")):
        raise refusal(
            f"The schedule's table has {action!r:.80} on IPU {ipu}, which is no action.",
            'Write stage, pass (F, B or W) and micro-batch, as in "1F3" or ("F", 1, 3).',
        )
    for name, number in zip(("stage", "micro-batch"), parts[1:], strict=True):
        check_count(f"The {name} of the action {action!r}", number, minimum=0)
    return parts[0], int(parts[1]), int(parts[2])


def _checked_patterns(patterns: Any) -> tuple[str, ...]:
    if isinstance(patterns, str | Mapping) or not isinstance(patterns, Collection):
        raise refusal(f"patterns is {patterns!r}.", 'Give names, as in ("in_place",), or ().')
    for name in patterns:
        check_choice("pattern", name, PATTERNS)
    return tuple(name for name in PATTERNS if name in patterns)


def _checked_proportion(proportion: Any) -> float | tuple[float, ...]:
    is_list = isinstance(proportion, list | tuple) and len(proportion) > 0
    for share in proportion if is_list else [proportion]:
        if isinstance(share, bool) or not (
            isinstance(share, numbers.Real) and 0 < float(share) <= 1
        ):
            raise refusal(
                f"available_memory_proportion is {proportion!r}.",
                "Give a number in (0, 1], or a list with one for each IPU.",
            )
    return tuple(map(float, proportion)) if is_list else float(proportion)


def _check_recompute(recompute: Any) -> None:
    for stage_id, mode in recompute.items() if isinstance(recompute, Mapping) else [(0, recompute)]:
        check_count("A stage id in recompute", stage_id, minimum=0)
        if not callable(mode):
            check_choice("recompute", mode, RECOMPUTE_MODES)


def _checked_place(place: Any) -> dict[str, int | Sequence[int]]:
    if not isinstance(place, Mapping) or not all(isinstance(path, str) for path in place):
        raise refusal(f"place is {place!r}.", 'Map scope paths to IPUs: {"Net/Block_4": 1}.')
    checked: dict[str, int | Sequence[int]] = {}
    for path, ipu in place.items():
        if isinstance(ipu, list | tuple | range) or getattr(ipu, "ndim", 0) > 0:
            checked[path] = list(checked_numbers(f"place[{path!r}]", ipu, MOST_IPUS))
        else:
            check_count(f"place[{path!r}]", ipu, minimum=0, maximum=MOST_IPUS - 1)
            checked[path] = int(ipu)
    return checked


def checked_numbers(name: str, values: Any, limit: int) -> tuple[int, ...]:
    """Validates and returns the stage ids or IPUs for the parts of a scan, each below `limit`."""
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping | set)
    found = list(itertools.islice(values, MOST_PARTS + 1)) if is_list else []
    if not 0 < len(found) <= MOST_PARTS:
        raise refusal(
            f"{name} is {values!r:.80}.",
            f"Give a list of 1 to {MOST_PARTS:,} numbers, such as range(4).",
        )
    for value in found:
        check_count(f"An entry of {name}", value, minimum=0, maximum=limit - 1)
    return tuple(map(int, found))
