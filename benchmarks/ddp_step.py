"""A DDP step over the bridge, against the same step on torch's own gloo.

    commlayer run -n 2 --backend mpi benchmarks/ddp_step.py

One job trains three copies of a model with 25M parameters, in rotating order: on gloo, on gloo again, which shows the
noise, and over the bridge. A step is the forward pass, the backward pass and SGD, and lasts until the slower rank ends.
"""

import statistics

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import commlayer
from commlayer.backend import loopback_interface, variables
from commlayer.bench.timing import slowest, time_calls

LAYERS, WIDTH, WARM_UP, ROUNDS = 24, 1024, 3, 21
BATCHES = (8, 128)


def trainer(group):
    layers = (part for _ in range(LAYERS) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.LayerNorm(WIDTH)))
    model = DistributedDataParallel(torch.nn.Sequential(*layers), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        optimizer.zero_grad()
        model(batch).abs().mean().backward()
        optimizer.step()

    return step


def seconds(comm, step, batch):
    return float(slowest(comm, time_calls(comm, lambda: step(batch), 1)))


def main():
    with commlayer.init(device="cpu") as comm, variables({"GLOO_SOCKET_IFNAME": loopback_interface()}):
        steps = [trainer(dist.new_group(backend="gloo")), trainer(dist.new_group(backend="gloo")), trainer(None)]
        lines = [f"{'batch':>6}{'gloo, ms':>10}{comm.backend + ', ms':>14}{'ratio':>8}{'gloo to itself':>16}"]
        for size in BATCHES:
            batch, times = torch.randn(size, WIDTH), [[], [], []]
            for round_ in range(WARM_UP + ROUNDS):
                for which in (round_ % 3, (round_ + 1) % 3, (round_ + 2) % 3):
                    times[which].append(seconds(comm, steps[which], batch))
            gloo, again, ours = (statistics.median(series[WARM_UP:]) for series in times)
            lines.append(f"{size:6}{gloo * 1e3:10.0f}{ours * 1e3:14.0f}{ours / gloo:8.2f}{again / gloo:16.2f}")
        if comm.rank == 0:
            print("\n".join(lines))


if __name__ == "__main__":
    main()
