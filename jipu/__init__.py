"""Pipeline parallelism for plain JAX, in the programming model of the IPU."""

from jipu.api.executable import Executable
from jipu.api.jit import jit
from jipu.errors import Error
from jipu.options import Options
from jipu.report.report import Report
from jipu.run.collectives import device_get
from jipu.run.devices import configure
from jipu.trace.checkpoint import recomputation_checkpoint
from jipu.trace.micro_batches import pipeline, value_and_grad
from jipu.trace.stage import stage

__all__ = [
    "Error",
    "Executable",
    "Options",
    "Report",
    "configure",
    "device_get",
    "jit",
    "pipeline",
    "recomputation_checkpoint",
    "stage",
    "value_and_grad",
]
