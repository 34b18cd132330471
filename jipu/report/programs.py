"""Defines the records of what XLA's compiler reports, which is neither modelled nor measured."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class ProgramRecord:
    """Describes one XLA program of a step. Sizes are for one device."""

    name: str  # such as "stage2_backward"; XLA's module is "jit_jipu_stage2_backward"
    ipus: tuple[int, ...]  # every IPU that runs it
    calls: int  # how often one of them runs it in a step; a `while_loop`'s length is a guess
    hlo: str = field(repr=False)  # after optimization
    temp_bytes: int
    collectives: dict[str, int] = field(hash=False)  # bytes of one call, as {"all-gather": 4096}


@dataclass(frozen=True)
class MemoryAnalysis:
    """Gives the fullest device's memory, under the names that JAX uses for one program.

    The peak is the arguments, the outputs and the temporaries, less the aliased bytes.
    """

    argument_size_in_bytes: int
    output_size_in_bytes: int
    alias_size_in_bytes: int  # outputs that are arguments, or take the place of donated ones
    temp_size_in_bytes: int  # everything else at the peak, within programs and between them
    generated_code_size_in_bytes: int
    peak_memory_in_bytes: int
