"""`Report`: what a step would do, known before anything is compiled."""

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
    """Where each op runs and in what order. `str(report)` is a summary.

    >>> report = jipu.jit(jipu.stage(1)(jnp.sin)).report(jnp.ones(4))
    >>> [(op.primitive, op.ipu) for op in report.ops]
    [('sin', 1)]

    Attributes:
        name: The function's.
        ipus: The IPUs reserved, replicas included.
        replicas: Copies of the pipeline. All that follows describes one.
        pipelined: Whether a micro-batch loop overlaps work on more than one IPU.
        ops: In program order, a loop's body once.
        stages: Those of the main loop: the one that takes longest.
        flows: What those stages send one another.
        stashes: What waits for a backward pass; never weights.
        schedules: One for each micro-batch loop.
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
        times: Where that time goes on each IPU: by stage, layer and kind of work.
        loop_starts: When each pipelined loop of `schedules` begins, in modelled seconds.
        samples: The size of the batch that the main loop splits; 0 if no argument is split.
        tokens: The entries of that batch, if it is a matrix of integers; otherwise 0.
        flops: Those of its matmuls, convolutions and attention in all replicas, without what is
            computed again. `utilization` is their share of the peak of all the devices.
        mesh: With `Options.mesh`, its axes and the devices of each IPU; otherwise None.
        collectives: The modelled bytes of a step by kind, such as "all-gather", added up over one
            device of each IPU. Each collective counts as the larger of its operand and result.
        timed_on: The chip whose rates give the modelled times: the target, or with none a preset
            for the kind of device that JAX runs on.
        programs: What XLA made, in the report of `cross_compile` or an `Executable`; else None.
        options: In a report from `explore`, the `Options` that give this layout; otherwise None.
        arguments: There, the values of the keywords that `vary` names.
    """

    def compare(self, other: Report, labels: tuple[str, str] = ("before", "after")) -> Comparison:
        """This report and `other` side by side, to print, display in a notebook or save."""
        if not isinstance(other, Report):
            raise refusal(
                f"A report cannot be compared with a {type(other).__name__}.",
                "Give another Report, such as step.report(*args).",
            )
        if not (isinstance(labels, tuple | list) and [type(x) for x in labels] == [str, str]):
            raise refusal(f"labels is {labels!r}.", 'Give two names, such as ("gpipe", "1f1b").')
        return Comparison((self, other), (labels[0], labels[1]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as one self-contained .html file, or as .json."""
        derived = {"fits": self.fits, "utilization": self.utilization}
        views = {
            ".html": lambda: document(self.name, self._repr_html_()),
            ".json": lambda: json.dumps(derived | to_dict(self)),
        }
        save_view(path, "A report", views)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the modelled and measured timelines as a .json Chrome trace, for Perfetto."""
        save_view(path, "A trace", {".json": lambda: chrome_trace(self)})

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return str(report_fragment(self))
