"""`benchmarks.overlap`'s sleeping stages under `torch.distributed.pipelining`, on gloo.

It needs only PyTorch. Usage: torch_sleeping.py PROCESSES MICRO_BATCHES SECONDS STEPS SCHEDULE...
"""

import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble_v": pipelining.ScheduleZBVZeroBubble,
    "dualpipe_v": pipelining.ScheduleDualPipeV,
}


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x: Tensor, seconds: float) -> Tensor:
        context.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(context, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(context.seconds)
        return gradient, None


class Layer(nn.Module):
    def __init__(self, seconds: float, is_first: bool) -> None:
        super().__init__()
        self.seconds, self.weight = seconds, nn.Parameter(torch.eye(4))
        self.bias = nn.Parameter(torch.zeros(4)) if is_first else None

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.seconds)
        x = x if self.bias is None else x + self.bias
        return SlowGradient.apply(x, self.seconds) @ SlowGradient.apply(self.weight, self.seconds)


def time_step(name: str, count: int, seconds: float, steps: int) -> float:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    own = [rank]
    if name not in ("gpipe", "1f1b"):
        own.append(rank + ranks if name == "interleaved" else 2 * ranks - 1 - rank)
    stages = [
        pipelining.PipelineStage(
            Layer(seconds / len(own), i == 0), i, ranks * len(own), torch.device("cpu")
        )
        for i in own
    ]
    schedule = SCHEDULES[name](stages if own[1:] else stages[0], count, lambda y, _: y.mean())
    x, times = torch.ones(count, 4), []
    for _ in range(1 + steps):
        dist.barrier()
        start = time.perf_counter()
        schedule.step(*[x][: rank == 0], **({"target": x} if stages[-1].is_last else {}))
        times.append(time.perf_counter() - start)
    slowest = torch.tensor(statistics.median(times[1:]))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def work(rank: int, ranks: int, folder: str, numbers: tuple[int, float, int], names: list) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(os.path.join(folder, "rendezvous"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    for name in filter(SCHEDULES.__contains__, names):
        seconds = time_step(name, *numbers)
        if rank == 0:
            print(name, seconds, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    ranks, count, seconds, steps, *names = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        arguments = int(ranks), folder, (int(count), float(seconds), int(steps)), names
        torch.multiprocessing.spawn(work, arguments, int(ranks))
