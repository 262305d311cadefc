"""``commlayer bench ddp``: whole training steps under each algorithm, beside torch's own DDP in the same job."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from commlayer import nn
from commlayer.bench.results import BASELINE, EXACT, Step
from commlayer.bench.timing import Call, slowest, time_calls
from commlayer.core import registry
from commlayer.core.communicator import Communicator
from commlayer.nn.algorithms import PowerSGD, interval_of

_WIDTH, _ROUNDS = 1024, 5


class Workload(NamedTuple):
    algorithms: Sequence[str]
    #: The size of the model's gradients. The model is a stack of square layers of 4 MiB each.
    nbytes: int
    batch_size: int
    steps: int


class _Round(NamedTuple):
    parameters: int
    steps: int
    step_ms: float
    bytes_sent: int | None


def measure_all(workload: Workload, comm: Communicator, _heartbeat: Call) -> list[Step]:
    """Measure each algorithm, and the baseline. That uses torch's own library for the device, on every backend."""
    library = registry.DEFAULTS[comm.device.type]
    with comm.context.group.using_interface(f"{library.upper()}_SOCKET_IFNAME"):
        group = dist.new_group(backend=library)
    rounds: dict[str, list[_Round]] = {name: [] for name in (BASELINE, *workload.algorithms)}
    # The contenders take turns, so that the machine's drift shows in their spreads. Only one model is alive at a time.
    for _ in range(_ROUNDS):
        for name, own in rounds.items():
            own.append(_round(comm, workload, name, group))
    results: list[Step] = []
    for name, own in rounds.items():
        low, median, high = np.quantile([each.step_ms for each in own], [0.25, 0.5, 0.75]).tolist()
        job = comm.backend, name, comm.world_size, comm.device.type, own[0].parameters, workload.batch_size
        speed_up = results[0].step_ms / median if results else 1.0
        results.append(Step(*job, own[0].steps, median, speed_up, own[0].bytes_sent, low, high))
    return results


def _round(comm: Communicator, workload: Workload, name: str, baseline_group: dist.ProcessGroup) -> _Round:
    settings = comm.context.settings
    torch.manual_seed(comm.rank)
    layers = [torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(max(round(workload.nbytes / (4 * _WIDTH**2)), 1))]
    model: Any = torch.nn.Sequential(*(part for each in layers for part in (each, torch.nn.Tanh()))).to(comm.device)
    if name == BASELINE:
        model = TorchDDP(model, process_group=baseline_group)
    else:
        settings["algorithm"] = name  # Change the setting, as a user's config would.
        model = nn.DistributedDataParallel(model, comm=comm)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch, algorithm = torch.randn(workload.batch_size, _WIDTH, device=comm.device), getattr(model, "algorithm", None)

    def step() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    # Warm up: DDP rebuilds its buckets after the first step, and PowerSGD starts compressing later still.
    time_calls(comm, step, 1 + (settings["powersgd_start"] if isinstance(algorithm, PowerSGD) else 1))
    interval = interval_of(name, settings)  # A round has whole intervals, or it could miss every average of weights.
    steps, before = math.ceil(workload.steps / interval) * interval, getattr(algorithm, "bytes_sent", 0)
    step_ms = float(slowest(comm, time_calls(comm, step, steps))) / steps * 1e3
    parameters, sent = sum(p.numel() for p in model.parameters()), None
    if algorithm is not None:
        sent = round((algorithm.bytes_sent - before) / steps)
    elif name in (BASELINE, EXACT):
        sent = 2 * 4 * parameters * (comm.world_size - 1) // comm.world_size
    return _Round(parameters, steps, step_ms, sent)
