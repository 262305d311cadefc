"""commlayer.horovod beside the real Horovod, with its default settings, in the same processes.

    commlayer run -n 2 --backend mpi benchmarks/horovod_drop_in.py

Each line is commlayer's time over Horovod's, as the median of rounds in which they take turns.
"""

import argparse

import horovod.torch as real
import numpy as np
import torch
from mpi4py import MPI
from rounds import measure

import commlayer
import commlayer.horovod as ours


def allreduce(hvd, length):
    t = torch.zeros(length)
    return lambda: hvd.allreduce_(t)


def step(hvd, width):
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(24)))
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0), model.named_parameters())
    batch = torch.randn(32, width)

    def run():
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    return run


CASES = {
    "allreduce_, 4 KiB": (allreduce, 2**10),
    "allreduce_, 4 MiB": (allreduce, 2**20),
    "a step, 0.4M parameters": (step, 128),
    "a step, 25M parameters": (step, 1024),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3.0, help="time to spend on each line (%(default)s)")
    args = parser.parse_args()

    with commlayer.init() as comm:
        say = print if comm.rank == 0 else lambda *_: None
        real.init(MPI.COMM_WORLD)
        ours.init()
        say(f"{comm.backend:26}{'Horovod, ms':>12}{'commlayer, ms':>15}  ratio")
        for name, (make, size) in CASES.items():
            theirs, mine = measure(comm, [make(real, size), make(ours, size)], args.seconds)
            say(f"{name:26}{np.median(theirs) * 1e3:12.2f}{np.median(mine) * 1e3:15.2f}{np.median(mine / theirs):7.2f}")
        real.shutdown()


if __name__ == "__main__":
    main()
