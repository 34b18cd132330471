"""Records what the planner chose, in terms that the user can turn into marks and options."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from jipu.report.printable import printable


@dataclass(frozen=True)
class CutRecord:
    """Says where a stage begins. `jipu.stage(stage, ipu=ipu).begin()` there makes the same cut."""

    stage: int
    ipu: int
    scope: str  # the `named_scope` path of its first op
    source: str = field(compare=False)  # the line that it begins at
    visit: int  # which run of that line it is, from 1: in a loop over layers, the layer
    primitive: str  # of its first op
    splits_layer: bool  # whether the cut is inside one of the model's repeated layers
    unit: str = "IPU"  # what `ipu` is called

    def __str__(self) -> str:
        line = os.path.basename(self.source)
        visit = f", pass {self.visit}" if self.visit > 1 else ""
        scope = f" in {self.scope}" if self.scope else ""
        return printable(
            f"Stage {self.stage} ({self.unit} {self.ipu}) begins at {line}{visit}: "
            f"{self.primitive}{scope}{', inside a layer' if self.splits_layer else ''}"
        )


@dataclass(frozen=True)
class ScanRecord:
    """Describes a scan over layers that is cut into stages."""

    source: str = field(compare=False)
    mark: str  # what makes the same cuts, such as "jipu.stages([0, 1, 2, 3])"

    def __str__(self) -> str:
        return printable(f"Around the scan at {os.path.basename(self.source)}: with {self.mark}:")


@dataclass(frozen=True)
class ChoiceRecord:
    """Holds the outcome of `auto_partition` and `schedule="auto"`. `str` gives a line for each."""

    cuts: tuple[CutRecord, ...] = ()
    # The `Options.place` that makes these cuts; empty if scopes cannot name them all.
    place: dict[str, int] = field(default_factory=dict, hash=False)
    recomputed: tuple[int, ...] = ()  # the stages that were given "stage", so as to fit
    schedule: str = ""  # under "auto": a preset's name, or "list" for one made from the costs
    depths: tuple[int, ...] = ()  # under "auto": the most micro-batches in flight, by stage
    splits_backward: bool = False
    modelled_seconds: float = 0.0  # what was minimised: the report's `seconds`
    scans: tuple[ScanRecord, ...] = ()

    @property
    def options(self) -> str:
        """Returns the keywords of `Options` that make the same choices, as far as any can."""
        settings = {
            "place": self.place,
            "recompute": dict.fromkeys(self.recomputed, "stage"),
            "schedule": "auto" if self.schedule == "list" else self.schedule,
        }
        return ", ".join(f"{name}={value!r}" for name, value in settings.items() if value)

    @property
    def sentences(self) -> list[str]:
        lines = [str(each) for each in (*self.scans, *self.cuts)]
        if len(self.recomputed) == 1:
            lines.append(f"Stage {self.recomputed[0]} recomputes its forward pass, to fit")
        elif self.recomputed:
            stages = ", ".join(map(str, self.recomputed))
            lines.append(f"Stages {stages} recompute their forward passes, to fit")
        if self.schedule:
            depths = f", with {', '.join(map(str, self.depths))} in flight" if self.depths else ""
            split = " and split backward passes" if self.splits_backward else ""
            lines.append(f"The {self.schedule} schedule{depths}{split}")
        return lines

    def __str__(self) -> str:
        return "\n".join(
            [*self.sentences, *([f"As options: {self.options}"] if self.options else [])]
        )
