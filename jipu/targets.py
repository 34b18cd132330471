"""Holds the chips that jipu can model. A target sets limits and rates, and runs nothing.

`A100`, `H100`, `H200`, `B200` and `TPU_V5P` come in any number. Graphcore's `MK1`, `MK2`, `BOW` and
`C600` come in powers of two.

Examples:
    >>> jipu.jit(jnp.sin, jipu.Options(target=jipu.targets.H100)).report(jnp.ones(1000)).fits
    True
"""

from __future__ import annotations

import dataclasses
import functools
import math
import os

import jax

from jipu import probes
from jipu.errors import check_choice, check_count, refusal

__all__ = [
    "A100",
    "B200",
    "BOW",
    "C600",
    "H100",
    "H200",
    "MK1",
    "MK2",
    "TPU_V5P",
    "Target",
    "local",
]

_MAY_BE_ZERO = ("kernel_seconds", "call_seconds", "link_seconds")
_MIB, _GIB = 1 << 20, 1 << 30


class _MemoryFraction:
    """Implements `Target.memory_fraction`, whose default follows the environment, as JAX's does."""

    def __get__(self, target: Target | None, owner: type | None = None) -> float:
        if target is None:
            return None  # type: ignore[return-value]  # the default, which `dataclass` asks for
        if (given := vars(target)["memory_fraction"]) is not None:
            return given
        if target.kind != "gpu":
            return 1.0
        names = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
        name = next(filter(os.environ.get, names), None)
        try:
            return min(1.0, float(os.environ[name])) if name else 0.75
        except ValueError:
            raise refusal(f"{name} is not a number.", "Set it to a share, such as 0.9.") from None

    def __set__(self, target: Target, value: float | None) -> None:
        vars(target)["memory_fraction"] = value


@dataclasses.dataclass(frozen=True, kw_only=True)
class Target:
    """Models a chip. The defaults are those of Graphcore's MK2.

    To make a variant, use `dataclasses.replace` on a preset in `jipu.targets`. Rates are for the
    whole chip, in FLOPs or bytes a second. A GPU, TPU or CPU is modelled as one tile: one pool of
    memory. The fields after `kind` apply only to those three.

    Attributes:
        name: The label in reports.
        tiles: The number of separate memories: 1, except on Graphcore's chips.
        bytes_per_tile: The size of each memory.
        clock_hz: The clock rate.
        float16_flops: The peak rate of matmuls in 16 bits.
        float32_flops: The peak rate of float32 matmuls at JAX's default precision.
        exchange_bandwidth: The bandwidth of the memory, or on Graphcore's chips that between tiles.
        link_bandwidth: The bandwidth from one chip to another in the same host.
        host_bandwidth: The bandwidth between a chip and host memory.
        max_ipus: The most chips that a step may use.
        memory_fraction: The share of the memory that `Report.fits` allows. On a GPU the default is
            JAX's: 0.75, or what `XLA_PYTHON_CLIENT_MEM_FRACTION` says. Elsewhere it is 1.
        kind: "ipu", "gpu", "tpu" or "cpu".
        float8_flops: The peak rate of matmuls in 8 bits. None means `float16_flops`.
        exact_float32_flops: The same in float32 with `precision="highest"`. None means
            `float32_flops`.
        float64_flops: The same in float64. None means `float32_flops`.
        vector_flops: The rate of simple elementwise operations.
        matrix_units: The number of units that share a matmul's work.
        devices_per_host: The number of chips that `link_bandwidth` connects.
        network_bandwidth: The bandwidth from a chip to one in another host.
        ring_links: The number of links that a collective uses at once.
        matmul_efficiency: The share of the peak rate that a large matmul reaches.
        memory_efficiency: The share of the memory's bandwidth that a copy reaches.
        link_efficiency: The share of a link's bandwidth that a long message reaches.
        kernel_seconds: The time to launch a kernel, on the host and on the device.
        call_seconds: The host's time to start a program.
        link_seconds: The latency of a message.
        cores: The number of cores that all CPU devices share. A CPU's rates are one core's.
        thread_gain: How many times as fast a CPU device is when it has all the cores.

    Examples:
        >>> import dataclasses
        >>> half = dataclasses.replace(jipu.targets.A100, name="A100 40GB", bytes_per_tile=40e9)
        >>> x = jax.ShapeDtypeStruct((80_000, 80_000), "float32")
        >>> chips = jipu.targets.A100, half
        >>> [jipu.jit(jnp.sin, jipu.Options(target=chip)).report(x).fits for chip in chips]
        [True, False]
    """

    name: str = "custom"
    tiles: int = 1472
    bytes_per_tile: int = 624 * 1024
    clock_hz: float = 1.325e9
    float16_flops: float = 249.6e12
    float32_flops: float = 62.4e12
    exchange_bandwidth: float = 8e12
    link_bandwidth: float = 320e9
    host_bandwidth: float = 5.5e9
    max_ipus: int = 64
    memory_fraction: _MemoryFraction = _MemoryFraction()
    kind: str = "ipu"
    float8_flops: float | None = None
    exact_float32_flops: float | None = None
    float64_flops: float | None = None
    vector_flops: float = 1e12
    matrix_units: int = 1
    devices_per_host: int = 8
    network_bandwidth: float = 50e9
    ring_links: int = 1
    matmul_efficiency: float = 1.0
    memory_efficiency: float = 1.0
    link_efficiency: float = 1.0
    kernel_seconds: float = 0.0
    call_seconds: float = 0.0
    link_seconds: float = 0.0
    cores: float = 1.0
    thread_gain: float = 1.0

    def __post_init__(self) -> None:
        check_choice("Target.kind", self.kind, ("ipu", "gpu", "tpu", "cpu"))
        if isinstance(size := self.bytes_per_tile, float) and size.is_integer():  # as in 40e9
            object.__setattr__(self, "bytes_per_tile", int(size))
        for field in dataclasses.fields(self):
            name, value = f"Target.{field.name}", vars(self)[field.name]
            if value is None and field.default is None:
                continue
            if field.type == "int":
                check_count(name, value, minimum=1)
            elif field.name in _MAY_BE_ZERO:
                if not (isinstance(value, int | float) and 0 <= value < math.inf):
                    raise refusal(f"{name} is {value!r}.", "Give a number of seconds, 0 or more.")
            elif field.name == "memory_fraction":
                if not (isinstance(value, int | float) and 0 < value <= 1):
                    raise refusal(f"{name} is {value!r}.", "Give a number in (0, 1].")
            elif field.type != "str" and not (isinstance(value, int | float) and value > 0):
                raise refusal(f"{name} is {value!r}.", "Give a number above 0.")
        if self.kind != "ipu" and self.tiles != 1:
            raise refusal(
                f"Target.tiles is {self.tiles}, but a {self.kind.upper()} has one memory.",
                "Give tiles=1, and the size of that memory as bytes_per_tile.",
            )

    @property
    def usable_bytes_per_tile(self) -> int:
        """Returns the limit that `fits` checks: `memory_fraction` of `bytes_per_tile`."""
        return max(1, int(self.bytes_per_tile * self.memory_fraction))

    def unit(self, devices: int = 1) -> str:
        """Returns what reports call the place where a stage runs, which has this many devices."""
        if self.kind in ("ipu", "cpu"):  # a CPU device stands in for an IPU
            return "IPU"
        return self.kind.upper() + " group" * (devices > 1)

    def matmul_flops(self, itemsize: int, is_exact: bool = False) -> float:
        """Returns the peak rate of a matmul whose operands have `itemsize` bytes an element."""
        if itemsize <= 2:
            return (itemsize == 1 and self.float8_flops) or self.float16_flops
        special = self.float64_flops if itemsize > 4 else is_exact and self.exact_float32_flops
        return special or self.float32_flops


def _variant(chip: Target, **changes: object) -> Target:
    """Works like `dataclasses.replace`, but a default `memory_fraction` stays a default."""
    return Target(**vars(chip) | changes)  # type: ignore[arg-type]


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

# The peak rates are the manufacturers'. The efficiencies and fixed costs are those of an H200, and
# docs/targets.md says how they were found. The other chips borrow them.
H100 = Target(
    name="H100",
    kind="gpu",
    tiles=1,
    bytes_per_tile=81_559 * _MIB,
    clock_hz=1.98e9,
    float16_flops=989e12,
    float32_flops=495e12,  # as TensorFloat-32, which is JAX's default
    float8_flops=1979e12,
    exact_float32_flops=67e12,
    float64_flops=67e12,
    vector_flops=33e12,
    matrix_units=132,
    exchange_bandwidth=3.35e12,
    link_bandwidth=450e9,
    host_bandwidth=64e9,
    max_ipus=1 << 20,
    matmul_efficiency=0.81,
    memory_efficiency=0.9,
    link_efficiency=0.8,
    kernel_seconds=1.5e-6,
    call_seconds=150e-6,
    link_seconds=10e-6,
)
H200 = _variant(H100, name="H200", bytes_per_tile=143_771 * _MIB, exchange_bandwidth=4.8e12)
B200 = _variant(
    H100,
    name="B200",
    bytes_per_tile=179 * _GIB,
    clock_hz=1.965e9,
    float16_flops=2250e12,
    float32_flops=1125e12,
    float8_flops=4500e12,
    exact_float32_flops=75e12,
    float64_flops=37e12,
    vector_flops=37e12,
    matrix_units=148,
    exchange_bandwidth=8e12,
    link_bandwidth=900e9,
)
A100 = _variant(
    H100,
    name="A100",
    bytes_per_tile=80 * _GIB,
    clock_hz=1.41e9,
    float16_flops=312e12,
    float32_flops=156e12,
    float8_flops=624e12,  # in integers only
    exact_float32_flops=19.5e12,
    float64_flops=19.5e12,
    vector_flops=9.7e12,
    matrix_units=108,
    exchange_bandwidth=2.04e12,
    link_bandwidth=300e9,
    host_bandwidth=32e9,
    network_bandwidth=25e9,
)
TPU_V5P = _variant(
    A100,
    name="TPU v5p",
    kind="tpu",
    bytes_per_tile=95 * _GIB,
    clock_hz=1.75e9,
    float16_flops=459e12,
    float32_flops=459e12,  # by default JAX multiplies float32 as bfloat16
    float8_flops=918e12,  # in integers only
    exact_float32_flops=459e12 / 6,  # six passes in bfloat16
    float64_flops=459e12 / 36,  # a guess: it is emulated in pairs of float32
    matrix_units=8,
    exchange_bandwidth=2.77e12,
    link_bandwidth=100e9,  # one of the six links from a chip to its torus neighbours
    devices_per_host=4,
    network_bandwidth=100e9,  # the same links connect the hosts of a slice
    ring_links=2,  # both ways along one axis
)
# A typical core for each device. XLA's CPU compiler widens half precision.
CPU = Target(
    name="CPU",
    kind="cpu",
    tiles=1,
    float16_flops=80e9,
    float32_flops=80e9,
    vector_flops=20e9,
    exchange_bandwidth=10e9,
    link_bandwidth=10e9,
    host_bandwidth=10e9,
    max_ipus=H100.max_ipus,
    devices_per_host=H100.max_ipus,
    kernel_seconds=2e-6,
    call_seconds=150e-6,
    cores=H100.max_ipus,
)


def local() -> Target:
    """Describes the devices that JAX runs on, by timing them for about two seconds.

    Returns:
        A target. It is made once for each process, so that plans do not change from call to call.

    Examples:
        >>> here = jipu.targets.local()
        >>> jipu.jit(jnp.sin, jipu.Options(target=here)).report(jnp.ones(1000)).seconds < 1
        True
    """
    return _measured(tuple(jax.local_devices()))


def like(device: probes.Device) -> Target:
    """Returns the preset for `device`'s kind. An unknown GPU is an H100, and any TPU a v5p."""
    known = (chip for chip in (A100, H200, B200) if chip.name in device.device_kind)
    return {"cpu": CPU, "tpu": TPU_V5P}.get(device.platform) or next(known, H100)


@functools.cache
def _measured(devices: tuple[probes.Device, ...]) -> Target:
    chip = _variant(like(devices[0]), name=f"local {devices[0].device_kind}")
    if chip.kind != "cpu":
        chip = _variant(chip, devices_per_host=len(devices))
    return _variant(chip, **probes.measure(devices))


def reserved_ipus(used: int, target: Target | None, round_up: bool) -> int:
    """Returns how many IPUs a program that uses `used` of them takes: a power of two."""
    if target is not None and target.kind != "ipu" and used > target.max_ipus:
        raise refusal(
            f"{used} devices are used, replicas included, but {target.name} has {target.max_ipus}.",
            "Use fewer IPUs or replicas, or no target.",
        )
    if target is None or target.kind != "ipu":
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
