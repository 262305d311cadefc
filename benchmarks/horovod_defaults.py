"""Horovod's MPI controller with its own default settings, against those that commlayer gives it.

    commlayer run -n 2 --backend horovod benchmarks/horovod_defaults.py

Each round starts Horovod once with each, and times a 4 KiB float32 all-reduce and the demo's training. With Horovod's
settings the all-reduce is the bare library's call. The figures are rank 0's medians over the rounds.
"""

import argparse
import contextlib
import io
import runpy
import statistics
import time
from pathlib import Path

import horovod.torch as hvd
import torch

import commlayer
from commlayer.backend import variables

CALLS = 500
HOROVODS_OWN = {"HOROVOD_CYCLE_TIME": 1, "HOROVOD_CACHE_CAPACITY": 1024}


def seconds(call, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def measure(example, *, bare):
    t = torch.zeros(1024)
    with variables(HOROVODS_OWN if bare else {}), commlayer.init(device="cpu", horovod={"controller": "mpi"}) as comm:
        comm.barrier()
        call = seconds((lambda: hvd.allreduce_(t, op=hvd.Sum)) if bare else (lambda: comm.all_reduce(t)), CALLS)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return call, seconds(lambda: example["train"](comm, example["parse_arguments"]([])), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="starts of Horovod with each (%(default)s)")
    args = parser.parse_args()

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "partial_fc.py"))
    rounds = [measure(example, bare=True) + measure(example, bare=False) for _ in range(args.rounds)]
    their_call, their_demo, our_call, our_demo = map(statistics.median, zip(*rounds, strict=True))
    if commlayer.launch.detect().rank == 0:
        print(f"{'':22}{'Horovod':>10}{'commlayer':>11}{'speed-up':>10}")
        print(f"{'4 KiB all-reduce, us':22}{their_call * 1e6:10.0f}{our_call * 1e6:11.0f}{their_call / our_call:10.2f}")
        print(f"{'demo, s':22}{their_demo:10.2f}{our_demo:11.2f}{their_demo / our_demo:10.2f}")


if __name__ == "__main__":
    main()
