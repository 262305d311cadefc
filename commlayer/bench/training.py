"""``commlayer bench ddp``: whole training steps under each algorithm, beside torch's own DDP in the same job."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from commlayer import nn
from commlayer.bench.results import Run
from commlayer.bench.timing import slowest
from commlayer.core import registry
from commlayer.core.communicator import Communicator
from commlayer.core.settings import ALGORITHMS
from commlayer.nn.algorithms import PowerSGD

#: The name of the row that the others are compared with.
BASELINE = "torch's DDP"
_WIDTH = 1024


class Workload(NamedTuple):
    algorithms: Sequence[str]
    #: The size of the model's gradients. The model is a stack of square layers of 4 MiB each.
    nbytes: int
    batch_size: int
    steps: int


@dataclass(frozen=True)
class Step:
    backend: str
    algorithm: str
    world_size: int
    device: str
    parameters: int
    batch_size: int
    steps: int
    #: The mean over the steps, on the slowest rank.
    step_ms: float
    #: The baseline's time over this one's, in the same job.
    speed_up: float
    #: The bytes that one rank sends in one step, assuming a ring all-reduce. None for a library's own engine.
    bytes_sent: int | None


def measure_all(comm: Communicator, workload: Workload) -> list[Step]:
    """Measure the baseline and each algorithm.

    The baseline uses torch's own library for the device on every backend.
    """
    with comm.context.group.using_interface(f"{(own := registry.DEFAULTS[comm.device.type]).upper()}_SOCKET_IFNAME"):
        group = dist.new_group(backend=own)
    wrappers: dict[str, Callable[[torch.nn.Module], Any]] = {BASELINE: lambda m: TorchDDP(m, process_group=group)}
    wrappers |= {name: _wrapper(comm, name) for name in workload.algorithms}
    results: list[Step] = []
    for name, wrap in wrappers.items():
        parameters, seconds, sent = _measure(comm, workload, wrap, is_plain=name in (BASELINE, ALGORITHMS[0]))
        speed_up = results[0].step_ms / (seconds * 1e3) if results else 1.0
        job = comm.backend, name, comm.world_size, comm.device.type
        results.append(Step(*job, parameters, workload.batch_size, workload.steps, seconds * 1e3, speed_up, sent))
    return results


def _wrapper(comm: Communicator, name: str) -> Callable[[torch.nn.Module], Any]:
    def wrap(module: torch.nn.Module) -> Any:
        comm.context.settings["algorithm"] = name  # Change the setting, as a user's config would.
        return nn.DistributedDataParallel(module, comm=comm)

    return wrap


def _measure(
    comm: Communicator, workload: Workload, wrap: Callable[[torch.nn.Module], Any], *, is_plain: bool
) -> tuple[int, float, int | None]:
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
        return float(slowest(comm, time.perf_counter() - start)) / steps

    # Warm up: DDP rebuilds its buckets after the first step, and PowerSGD starts compressing later still.
    run(1 + (comm.context.settings["powersgd_start"] if isinstance(algorithm, PowerSGD) else 1))
    before, seconds = getattr(algorithm, "bytes_sent", 0), run(workload.steps)
    parameters, size = sum(p.numel() for p in model.parameters()), comm.world_size
    if algorithm is not None:
        return parameters, seconds, round((algorithm.bytes_sent - before) / workload.steps)
    return parameters, seconds, 2 * 4 * parameters * (size - 1) // size if is_plain else None


def table(steps: Sequence[Step]) -> str:
    first, columns = steps[0], "{:<20}{:>10}{:>10}{:>12}{:>10}"
    lines = [
        f"# {first.backend}, {first.world_size} ranks on {first.device}: {first.parameters:,} parameters, "
        f"batch {first.batch_size} a rank, {first.steps} steps",
        columns.format("algorithm", "step, ms", "speed-up", "sent, MB", "share"),
    ]
    for step in steps:
        sent = "-" if step.bytes_sent is None else f"{step.bytes_sent / 1e6:.2f}"
        share = "-" if step.bytes_sent is None or not first.bytes_sent else f"{step.bytes_sent / first.bytes_sent:.3f}"
        lines.append(columns.format(step.algorithm, f"{step.step_ms:.1f}", f"{step.speed_up:.2f}", sent, share))
    return "\n".join(lines)


def draw(run: Run[Step], figure: Any) -> None:
    """Draw bars for the time and the bytes of each algorithm, with a colour for each backend."""
    backends, names = (list(dict.fromkeys(getattr(s, key) for s in run.results)) for key in ("backend", "algorithm"))
    times, sizes = figure.subplots(1, 2, sharey=True)
    for index, backend in enumerate(backends):
        steps, height = [step for step in run.results if step.backend == backend], 0.8 / len(backends)
        places = [names.index(step.algorithm) - 0.4 + (index + 0.5) * height for step in steps]
        times.barh(places, [step.step_ms for step in steps], height, label=backend)
        sizes.barh(places, [(step.bytes_sent or 0) / 1e6 for step in steps], height)
    times.set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5), xlabel="a step, ms")
    sizes.set(xlabel="sent by a rank in a step, MB")
    figure.legend(loc="outside upper center", ncols=len(backends), frameon=False)
