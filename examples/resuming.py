"""Orbax checkpoints of a training state. They hold whole arrays, and nothing about the stages."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

import jipu


class Checkpoints:
    """A folder that keeps the latest step. The one before goes only once that is complete."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        options = ocp.CheckpointManagerOptions(
            step_prefix="step", max_to_keep=1, enable_async_checkpointing=False
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._manager = ocp.CheckpointManager(folder.resolve(), options=options)
        except OSError as error:
            raise SystemExit(
                f"Cannot keep checkpoints in {folder}: {error}. Name a writable folder."
            ) from None

    def latest_step(self) -> int:
        """0 if there is no checkpoint."""
        return self._manager.latest_step() or 0

    def save(self, step: int, state: Any) -> None:
        try:
            self._manager.save(step, args=ocp.args.StandardSave(jipu.orbax.saveable(state)))
        except (OSError, ValueError) as error:
            raise SystemExit(
                f"Cannot save step {step} in {self.folder}: {error}\n"
                "Name a folder that has room and that you can write to."
            ) from None

    def restore(self, step: int, shapes: Any, shardings: Any) -> Any:
        """Reads each array straight to the devices that `shardings` names."""
        wanted = jax.tree.map(
            lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding),
            shapes,
            shardings,
        )
        try:
            return self._manager.restore(step, args=ocp.args.StandardRestore(wanted))
        except Exception as error:  # Orbax raises nothing narrower for a damaged array
            raise SystemExit(
                f"Cannot resume from step {step} in {self.folder}: {error}\n"
                "It is damaged, or of another model. Name that model, or another folder."
            ) from None
