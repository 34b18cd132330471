"""Defines `Report`, which says what a step would do before anything is compiled."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass

from jipu.errors import refusal
from jipu.report import text
from jipu.report.comparison import Comparison
from jipu.report.data import to_dict
from jipu.report.html.page import document, report_fragment
from jipu.report.saving import save_view
from jipu.report.spans import chrome_trace
from jipu.report.step import StepRecord


@dataclass(frozen=True, repr=False)
class Report(StepRecord):
    """Describes a step: its stages, schedule, memory and time. Print it for a summary.

    Times and bytes are modelled unless a field says otherwise. They may improve from release to
    release; the fields stay.

    Attributes:
        name: The function's name.
        ipus: The IPUs reserved, replicas included.
        replicas: The number of copies of the pipeline. The other fields describe one.
        pipelined: Whether a micro-batch loop overlaps work on more than one IPU.
        ops: The ops in program order, with a loop's body once. Each has `primitive`, `scope`,
            `source`, `stage`, `ipu` and `phase` ("forward", "recompute", "backward" or "outer").
        stages: The stages of the main loop, which is the one that takes longest. Each has `id`,
            `ipu`, `name`, `source`, `modelled_forward_seconds` and `modelled_backward_seconds`.
        flows: What those stages send one another.
        stashes: The activations that wait for a backward pass. Each has `stage`, `shape`, `dtype`,
            `depth` (copies in flight), `bytes` (of all copies) and `source`.
        schedules: One for each micro-batch loop, with `actions` by IPU and `bubble`, the idle share
            of the time. `str` gives a grid.
        notes: What may surprise: shared devices, weights that are copied.
        target: The chip that was modelled, or None.
        memory: The peak of each IPU. It is modelled, but `cross_compile` takes it from XLA.
        kernels: The distinct matmul and convolution code on each IPU.
        unmodelled: Primitives that the memory model has no rule for. Each is taken to need its
            results and nothing more.
        chosen: What `auto_partition` and `schedule="auto"` chose; None without them.
        working_copies: The stages that keep working copies of their weights for the whole step.
        measured: The times of a real step, in a report from `measure`; otherwise None.
        seconds: The modelled time of the whole step.
        times: Where that time goes. Each record has `kind`, `seconds`, `ipu`, `stage`, `layer` and
            `source`.
        loops: When each pipelined loop of `schedules` begins, and how long its passes take.
        samples: The size of the batch that the main loop splits; 0 if no argument is split.
        tokens: The entries of that batch, if it is a matrix of integers; otherwise 0.
        flops: The FLOPs of matmuls, convolutions and attention in all replicas. Recomputation does
            not count, and fused causal attention counts half.
        mesh: With a mesh: its `axes`, `is_abstract`, and in `groups` the devices of each IPU and
            replica. Otherwise None.
        collectives: The modelled bytes of a step by kind, such as "all-gather", added up over one
            device of each IPU. Each collective counts as the larger of its operand and result.
        timed_on: The chip whose rates give the modelled times: the target, or with none a preset
            for the kind of device that JAX runs on.
        programs: What XLA made, in the report of `cross_compile` or an `Executable`; else None.
        options: In a report from `explore`, the `Options` that give this layout; otherwise None.
        arguments: In a report from `explore`, the values of the keywords that `vary` names.
        fits: Whether every device or tile holds what it must. With no target, no limit is checked.
        schedule: The main loop's entry of `schedules`.
        utilization: `flops`, as a share of what all the devices could do in 16 bits in `seconds`.
            On a GPU or TPU this is called MFU.

    Examples:
        >>> report = jipu.jit(jipu.stage(1)(jnp.sin)).report(jnp.ones(4))
        >>> [(op.primitive, op.ipu) for op in report.ops]
        [('sin', 1)]
    """

    def compare(self, other: Report, labels: tuple[str, str] = ("before", "after")) -> Comparison:
        """Sets this report beside another.

        Args:
            other: The report to compare with.
            labels: The names of this report and of `other`.

        Returns:
            A comparison to print, to display in a notebook, or to `.save` as .html.

        Examples:
            >>> small, large = (jipu.jit(jnp.sin).report(jnp.ones(n)) for n in (4, 400))
            >>> small.compare(large, labels=("small", "large")).save("both.html")
        """
        if not isinstance(other, Report):
            raise refusal(
                f"A report cannot be compared with a {type(other).__name__}.",
                "Give another Report, such as step.report(*args).",
            )
        if not (isinstance(labels, tuple | list) and [type(x) for x in labels] == [str, str]):
            raise refusal(f"labels is {labels!r}.", 'Give two names, such as ("gpipe", "1f1b").')
        return Comparison((self, other), (labels[0], labels[1]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report to one self-contained file.

        Args:
            path: A name that ends in .html or .json.

        Examples:
            >>> jipu.jit(jnp.sin).report(jnp.ones(4)).save("report.html")
        """
        derived = {"fits": self.fits, "utilization": self.utilization}
        views = {
            ".html": lambda: document(self.name, self._repr_html_()),
            ".json": lambda: json.dumps(derived | to_dict(self)),
        }
        save_view(path, "A report", views)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the modelled and measured timelines as a Chrome trace, which Perfetto opens.

        Args:
            path: A name that ends in .json.

        Examples:
            >>> jipu.jit(jnp.sin).measure(jnp.ones(4)).save_trace("trace.json")
        """
        save_view(path, "A trace", {".json": lambda: chrome_trace(self)})

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return str(report_fragment(self))
