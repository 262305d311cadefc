"""``commlayer bench ddp``: whole training steps under each algorithm, beside torch's own DDP in the same job."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from commlayer import nn
from commlayer.bench.results import Step
from commlayer.bench.timing import slowest
from commlayer.core import registry
from commlayer.core.communicator import Communicator
from commlayer.core.settings import ALGORITHMS
from commlayer.nn.algorithms import PowerSGD, interval_of

#: The name of the row that the others are compared with.
BASELINE = "torch's DDP"
_WIDTH, _ROUNDS = 1024, 5


class Workload(NamedTuple):
    algorithms: Sequence[str]
    #: The size of the model's gradients. The model is a stack of square layers of 4 MiB each.
    nbytes: int
    batch_size: int
    steps: int


def measure_all(comm: Communicator, workload: Workload) -> list[Step]:
    """Measure the baseline and each algorithm.

    The baseline uses torch's own library for the device on every backend.
    """
    with comm.context.group.using_interface(f"{(own := registry.DEFAULTS[comm.device.type]).upper()}_SOCKET_IFNAME"):
        group = dist.new_group(backend=own)
    wrappers: dict[str, Callable[[torch.nn.Module], Any]] = {BASELINE: lambda m: TorchDDP(m, process_group=group)}
    wrappers |= {name: _wrapper(comm, name) for name in workload.algorithms}
    workloads = {}
    for name in wrappers:  # A round has whole intervals, or it could miss every average of the weights.
        interval = interval_of(name, comm.context.settings)
        workloads[name] = workload._replace(steps=math.ceil(workload.steps / interval) * interval)
    # The contenders take turns, so that the machine's drift shows in their spreads. Only one model is alive at a time.
    rounds = [
        [
            _measure(comm, workloads[name], wrap, is_plain=name in (BASELINE, ALGORITHMS[0]))
            for name, wrap in wrappers.items()
        ]
        for _ in range(_ROUNDS)
    ]
    results: list[Step] = []
    for name, measured in zip(wrappers, zip(*rounds, strict=True), strict=True):
        (parameters, *_), times, (sent, *_) = zip(*measured, strict=True)
        low, median, high = np.quantile(times, [0.25, 0.5, 0.75]).tolist()
        job = comm.backend, name, comm.world_size, comm.device.type, parameters, workload.batch_size
        speed_up = results[0].step_ms / median if results else 1.0
        results.append(Step(*job, workloads[name].steps, median, speed_up, sent, low, high))
    return results


def _wrapper(comm: Communicator, name: str) -> Callable[[torch.nn.Module], Any]:
    def wrap(module: torch.nn.Module) -> Any:
        comm.context.settings["algorithm"] = name  # Change the setting, as a user's config would.
        return nn.DistributedDataParallel(module, comm=comm)

    return wrap


def _measure(
    comm: Communicator, workload: Workload, wrap: Callable[[torch.nn.Module], Any], *, is_plain: bool
) -> tuple[int, float, int | None]:
    """Return the number of parameters, and a step's milliseconds and bytes sent."""
    torch.manual_seed(comm.rank)
    layers = [torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(max(round(workload.nbytes / (4 * _WIDTH**2)), 1))]
    model = wrap(torch.nn.Sequential(*(part for each in layers for part in (each, torch.nn.Tanh()))).to(comm.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, algorithm = torch.randn(workload.batch_size, _WIDTH, device=comm.device), getattr(model, "algorithm", None)

    def run(steps: int) -> float:
        comm.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        if comm.device.type == "cuda":
            torch.cuda.synchronize(comm.device)
        return float(slowest(comm, time.perf_counter() - start)) / steps * 1e3

    # Warm up: DDP rebuilds its buckets after the first step, and PowerSGD starts compressing later still.
    run(1 + (comm.context.settings["powersgd_start"] if isinstance(algorithm, PowerSGD) else 1))
    before, milliseconds = getattr(algorithm, "bytes_sent", 0), run(workload.steps)
    parameters, size = sum(p.numel() for p in model.parameters()), comm.world_size
    if algorithm is not None:
        return parameters, milliseconds, round((algorithm.bytes_sent - before) / workload.steps)
    return parameters, milliseconds, 2 * 4 * parameters * (size - 1) // size if is_plain else None
