"""What commlayer costs over the bare library.

    commlayer run -n 2 --backend gloo benchmarks/overhead.py

Each round times a batch of float32 calls three ways, in an order that rotates: through the library, through the
library again, and through commlayer. A batch takes as long as its slowest rank. A ratio is the median over the rounds.
The noise is how far from 1 the library's ratio to itself can lie, by the 99% confidence interval of that median.
"""

import argparse
import itertools
import math
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

import commlayer

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter")
SIZES = [64 * 4**step for step in range(11)]
BATCH_SECONDS = 0.002
MIN_ROUNDS = 30


def through_commlayer(comm, whole, share):
    """``whole`` has the size in the table, and ``share`` is one rank's part of it."""
    return {
        "all_reduce": lambda: comm.all_reduce(whole),
        "broadcast": lambda: comm.broadcast(whole),
        "all_gather": lambda: comm.all_gather(share, out=whole),
        "reduce_scatter": lambda: comm.reduce_scatter(whole, out=share),
    }


def through_torch(whole, share):
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "broadcast": lambda: dist.broadcast(whole, 0),
        "all_gather": lambda: gather(whole, share),
        "reduce_scatter": lambda: scatter(share, whole),
    }


def through_mpi4py(whole, share):
    from mpi4py import MPI

    world, in_place = MPI.COMM_WORLD, MPI.IN_PLACE
    return {
        "all_reduce": lambda: world.Allreduce(in_place, whole.numpy()),
        "broadcast": lambda: world.Bcast(whole.numpy()),
        "all_gather": lambda: world.Allgather(share.numpy(), whole.numpy()),
        "reduce_scatter": lambda: world.Reduce_scatter_block(whole.numpy(), share.numpy()),
    }


def through_horovod(whole, share):
    import horovod.torch as hvd

    return {
        "all_reduce": lambda: hvd.allreduce_(whole, op=hvd.Sum),
        "broadcast": lambda: hvd.broadcast_(whole, 0),
        "all_gather": lambda: hvd.allgather(share),
        "reduce_scatter": lambda: hvd.reducescatter(whole, op=hvd.Sum),
    }


BARE = {"gloo": through_torch, "nccl": through_torch, "mpi": through_mpi4py, "horovod": through_horovod}


def target(backend, size):
    return 1.25 if backend == "mpi" and size < 2**20 else 1.05


def time_batch(comm, call, repeats):
    comm.barrier()
    call()  # Untimed, so that each contender starts with its own threads awake and its own data in the cache.
    if comm.device.type == "cuda":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    if comm.device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def slowest(comm, seconds):
    return comm.all_reduce(np.array(seconds), "max")


def measure(comm, contenders, budget):
    """Give the seconds for one call, as an array of rounds by (bare, bare again, ours)."""
    once = slowest(comm, np.median([time_batch(comm, call, 2) for call in contenders * 2])).item()
    repeats = math.ceil(BATCH_SECONDS / once)
    rounds = max(MIN_ROUNDS, int(budget / (3 * (repeats + 1) * once)))
    times = np.empty((rounds, 3))
    for row, order in zip(times, itertools.cycle(itertools.permutations(range(3)))):
        for column in order:
            row[column] = time_batch(comm, contenders[column], repeats)
    return slowest(comm, times)


def noise_of(ratios):
    medians = np.median(np.random.default_rng(0).choice(ratios, (1000, len(ratios))), axis=1)
    return np.abs(np.quantile(medians, [0.005, 0.995]) - 1).max()


def size_text(size):
    power = (size.bit_length() - 1) // 10
    return f"{size >> 10 * power} {('B', 'KiB', 'MiB')[power]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--seconds", type=float, default=2.0, help="time to spend on each row (%(default)s)")
    args = parser.parse_args()

    with commlayer.init() as comm:
        if comm.backend not in BARE:
            sys.exit(f"There are no bare calls for {comm.backend!r}, only for {', '.join(BARE)}.")
        say = print if comm.rank == 0 else lambda *_: None
        say(f"{comm.backend}, {comm.world_size} ranks on {comm.device.type}, torch {torch.__version__}")
        say(f"{'':15}{'size':>8}{'bare us':>11}{'ours us':>11}{'ours/bare':>11}{'bare/bare':>11}{'noise':>7}  target")
        misses = 0
        for collective, size in itertools.product(args.collectives, SIZES):
            share = torch.zeros(max(1, size // 4 // comm.world_size), device=comm.device)
            whole = share.repeat(comm.world_size)
            bare = BARE[comm.backend](whole, share)[collective]
            contenders = [bare, bare, through_commlayer(comm, whole, share)[collective]]
            first, second, ours = measure(comm, contenders, args.seconds).T
            ratio, noise, limit = np.median(ours / first), noise_of(second / first), target(comm.backend, size)
            verdict = "met" if ratio <= limit else "within noise" if ratio <= 1 + noise else "MISSED"
            misses += verdict == "MISSED"
            say(
                f"{collective:15}{size_text(size):>8}{np.median(first) * 1e6:11.1f}{np.median(ours) * 1e6:11.1f}"
                f"{ratio:11.2f}{np.median(second / first):11.2f}{noise:7.2f}  {limit} {verdict}"
            )
        say(f"{misses} missed")


if __name__ == "__main__":
    main()
