"""Pipeline parallelism for plain JAX, in the programming model of the IPU."""

from jipu.errors import Error
from jipu.trace.checkpoint import recomputation_checkpoint
from jipu.trace.micro_batches import pipeline, value_and_grad
from jipu.trace.stage import stage

__all__ = [
    "Error",
    "pipeline",
    "recomputation_checkpoint",
    "stage",
    "value_and_grad",
]
