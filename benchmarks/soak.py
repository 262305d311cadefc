"""Whether memory, threads and file descriptors stay flat over a million calls and a thousand subgroups.

    commlayer run -n 2 --backend mpi benchmarks/soak.py [--calls N] [--splits N]

Each row has the largest value among the ranks. The first tenth warms up, and the last row is the end over that.
"""

import argparse
import itertools
import time

import psutil
import torch

import commlayer

STAGES = 10


def mixed_calls(comm):
    """Make calls with more shapes than the call cache holds, through each kind of route."""
    for size in itertools.cycle(range(2, 10_000, 2)):
        t = torch.zeros(size)
        yield from [lambda t=t: comm.all_reduce(t)] * 3
        yield lambda t=t: comm.broadcast(t, comm.world_size - 1)
        yield lambda t=t: comm.all_gather(t)
        yield lambda t=t: comm.reduce_scatter(t)
        yield lambda t=t: comm.all_reduce(t.half(), "max")
        yield lambda t=t: comm.all_reduce(t, async_op=True).wait()
        yield lambda t=t: comm.all_to_all(t.numpy())
        yield comm.barrier


def usage(comm):
    process = psutil.Process()
    mine = [process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()]
    return comm.all_reduce(torch.tensor(mine), "max")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--splits", type=int, default=1000)
    arguments = parser.parse_args()
    with commlayer.init(device="cpu") as comm:
        say = print if comm.rank == 0 else lambda _: None
        say(f"{'calls':>9}{'splits':>8}{'MiB':>9}{'threads':>9}{'files':>7}{'seconds':>9}")
        calls, rows, start = mixed_calls(comm), [], time.monotonic()
        for stage in range(1, STAGES + 1):
            for call in itertools.islice(calls, arguments.calls // STAGES):
                call()
            for _ in range(arguments.splits // STAGES):
                with comm.split(0) as part:
                    part.all_reduce(torch.ones(1), async_op=True).wait()
            rows.append(usage(comm))
            done = f"{arguments.calls * stage // STAGES:9}{arguments.splits * stage // STAGES:8}"
            say("{}{:9.1f}{:9.0f}{:7.0f}{:9.0f}".format(done, *rows[-1].tolist(), time.monotonic() - start))
        say("{:>17}{:9.3f}{:9.2f}{:7.2f}".format("ratio", *(rows[-1] / rows[0]).tolist()))


if __name__ == "__main__":
    main()
