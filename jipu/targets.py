"""The chips that jipu can model. Nothing here runs on one: they set limits and rates."""

from __future__ import annotations

import dataclasses

from jipu.errors import check_count, refusal

__all__ = ["BOW", "C600", "MK1", "MK2", "Target"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """A model of a chip. The defaults are MK2's; `dataclasses.replace` makes variants.

    Rates are for the whole chip, in FLOPs or bytes per second.
    """

    name: str = "custom"
    tiles: int = 1472
    bytes_per_tile: int = 624 * 1024
    clock_hz: float = 1.325e9
    float16_flops: float = 249.6e12
    float32_flops: float = 62.4e12
    exchange_bandwidth: float = 8e12  # between tiles
    link_bandwidth: float = 320e9  # between IPUs
    host_bandwidth: float = 5.5e9
    max_ipus: int = 64

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type == "int":
                check_count(f"Target.{field.name}", value, minimum=1)
            elif field.type == "float" and not (isinstance(value, int | float) and value > 0):
                raise refusal(f"Target.{field.name} is {value!r}.", "Give a number above 0.")


# Only MK2's exchange, link and host rates are confirmed, so the other chips borrow them.
MK2 = Target(name="MK2")
MK1 = Target(
    name="MK1",
    tiles=1216,
    bytes_per_tile=256 * 1024,
    clock_hz=1.6e9,
    float16_flops=124.5e12,
    float32_flops=31.1e12,
)
BOW = Target(name="BOW", clock_hz=1.85e9, float16_flops=350e12, float32_flops=87e12)
C600 = Target(name="C600", clock_hz=1.5e9, float16_flops=280e12, float32_flops=70e12)


def reserved_ipus(used: int, target: Target | None, round_up: bool) -> int:
    """How many IPUs a program that uses `used` of them takes. Chips come in powers of two."""
    if target is None:
        return used
    reserved = 1 << (used - 1).bit_length()
    if reserved > target.max_ipus:
        raise refusal(
            f"{used} IPUs are used, replicas included, but {target.name} allows a power of two, "
            f"{target.max_ipus} at most.",
            "Use fewer IPUs or replicas, or no target.",
        )
    if reserved != used and not round_up:
        raise refusal(
            f"{used} IPUs are used, but {reserved} must be reserved: {target.name} allows a power "
            f"of two, {target.max_ipus} at most.",
            f"Use {reserved} IPUs, or allow idle ones with Options(auto_round_ipus=True).",
        )
    return reserved
