"""Pipelines plain JAX over several devices, in the programming model of the IPU."""

import importlib as _importlib
import types as _types

from jipu import targets
from jipu.api.executable import Executable
from jipu.api.jit import jit
from jipu.api.load import load, load_frozen
from jipu.api.save import save
from jipu.errors import Error, OutOfMemoryError
from jipu.frontend.checkpoint import recomputation_checkpoint
from jipu.frontend.micro_batches import grad, pipeline, value_and_grad
from jipu.frontend.rounding import stochastic_round
from jipu.frontend.serialized import serialized
from jipu.frontend.stage import remove_stages, stage, stages
from jipu.options import Options
from jipu.report.report import Report
from jipu.run.collectives import device_get
from jipu.run.devices import configure
from jipu.serve.infeed import Infeed
from jipu.serve.outfeed import Outfeed
from jipu.serve.repeat import repeat
from jipu.serve.runtime import Runtime
from jipu.targets import Target

__version__ = "0.2.0"

__all__ = [
    "Error",
    "Executable",
    "Infeed",
    "Options",
    "OutOfMemoryError",
    "Outfeed",
    "Report",
    "Runtime",
    "Target",
    "configure",
    "device_get",
    "grad",
    "jit",
    "load",
    "load_frozen",
    "pipeline",
    "recomputation_checkpoint",
    "remove_stages",
    "repeat",
    "save",
    "serialized",
    "stage",
    "stages",
    "stochastic_round",
    "targets",
    "value_and_grad",
]


def __getattr__(name: str) -> _types.ModuleType:
    # Each of these imports its framework, so it waits until it is used.
    if name in ("equinox", "nnx", "orbax"):
        return _importlib.import_module(f"jipu.{name}")
    raise AttributeError(f"module 'jipu' has no attribute {name!r}")
