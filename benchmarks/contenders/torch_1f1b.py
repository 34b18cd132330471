"""`torch.distributed.pipelining`: 1F1B, a process per stage, gloo on the loopback interface.

Eager mode with PyTorch's fused attention, layer norm and Adam; the cores are divided among the
processes. Inference has no backward passes to alternate with, and uses the GPipe schedule.
"""

import atexit
import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from benchmarks.contenders import Contender, Job, Results
from benchmarks.transformer import LEARNING_RATE, Params, Transformer


class Layer(nn.Module):
    def __init__(self, model: Transformer, params: Params) -> None:
        super().__init__()
        self.heads = model.heads
        self.params = nn.ParameterDict({name: parameter(params[name].T) for name in params})

    def dense(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, self.params[name], self.params[f"{name}_bias"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.params[name], self.params[f"{name}_bias"])

    def forward(self, h: Tensor) -> Tensor:
        qkv = self.dense("qkv", self.norm("norm1", h)).unflatten(-1, (3, self.heads, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        h = h + self.dense("out", mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(self.dense("up", self.norm("norm2", h)), approximate="tanh")
        return h + self.dense("down", hidden)


class Stage(nn.Module):
    def __init__(self, model: Transformer, rank: int) -> None:
        super().__init__()
        params = model.init()
        self.indices = model.stages[rank]
        self.layers = nn.Sequential(*(Layer(model, params["layers"][i]) for i in self.indices))
        self.ends = nn.ParameterDict()
        if model.vocabulary and rank == 0:
            self.ends["embedding"] = parameter(params["embedding"])
        if model.vocabulary and rank == len(model.cuts):
            self.ends["head"] = parameter(params["head"])

    def forward(self, x: Tensor) -> Tensor:
        h = self.layers(F.embedding(x, self.ends["embedding"]) if "embedding" in self.ends else x)
        return h @ self.ends["head"] if "head" in self.ends else h

    def export(self, values: dict[Tensor, Tensor]) -> Params:
        """A value per parameter, at the paths and in the layout of the JAX model."""
        layers = {
            index: {name: values[p].detach().numpy().T for name, p in layer.params.items()}
            for index, layer in zip(self.indices, self.layers, strict=True)
        }
        return {"layers": layers} | {n: values[p].detach().numpy() for n, p in self.ends.items()}


def parameter(array: object) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array).contiguous())


def cross_entropy(outputs: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(outputs.flatten(0, 1), y.flatten())


def connect(job: Job) -> None:
    # Meeting through a file leaves gloo's own sockets as the only ones, and those on loopback.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    ranks = len(job.model.stages)
    store = dist.FileStore(job.rendezvous, ranks)
    dist.init_process_group(
        "gloo", store=store, rank=job.rank, world_size=ranks, timeout=timedelta(minutes=1)
    )
    atexit.register(dist.destroy_process_group)
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))


def build(job: Job) -> Contender:
    connect(job)
    model = job.model
    module = Stage(model, job.rank)
    stage = PipelineStage(module, job.rank, len(model.stages), torch.device("cpu"))
    x, y = (torch.tensor(a, dtype=torch.long if model.vocabulary else None) for a in model.batch())
    inputs = (x,) if stage.is_first else ()

    if not job.training:
        forward_only = ScheduleGPipe(stage, model.micro_batches)

        @torch.no_grad()
        def infer() -> Results:
            outputs = forward_only.step(*inputs)
            dist.barrier()  # As for the JAX contenders, a step ends when every stage has ended.
            return {"outputs": outputs.numpy()} if stage.is_last else {}

        return Contender(infer, infer)

    criterion = cross_entropy if model.vocabulary else F.mse_loss
    schedule = Schedule1F1B(stage, model.micro_batches, loss_fn=criterion)
    optimizer = torch.optim.Adam(module.parameters(), LEARNING_RATE, fused=True)
    losses: list[Tensor] = []

    def train() -> None:
        optimizer.zero_grad()
        targets = {"target": y, "losses": losses} if stage.is_last else {}
        schedule.step(*inputs, **targets, return_outputs=False)
        optimizer.step()

    def results() -> Results:
        return {
            "loss": torch.stack(losses).mean().item() if stage.is_last else None,
            "params": module.export({p: p for p in module.parameters()}),
            "momentum": module.export({p: s["exp_avg"] for p, s in optimizer.state.items()}),
        }

    return Contender(train, results)
