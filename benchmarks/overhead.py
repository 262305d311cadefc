"""What commlayer costs over the bare library.

    commlayer run -n 2 --backend gloo benchmarks/overhead.py

Each round times a batch of float32 calls three ways, in an order that rotates: through the library, through the
library again, and through commlayer. A batch takes as long as its slowest rank. A ratio is the median over the rounds.
The noise is how far from 1 the library's ratio to itself can lie, by the 99% confidence interval of that median.
"""

import argparse
import functools

import numpy as np
import torch
from rounds import measure

import commlayer
from commlayer.bench import cases
from commlayer.bench.timing import bare_call, buffers
from commlayer.tables import size_text

COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter")
SIZES = [64 * 4**step for step in range(11)]


def target(backend, size):
    return 1.25 if backend == "mpi" and size < 2**20 else 1.05


def noise_of(ratios):
    medians = np.median(np.random.default_rng(0).choice(ratios, (1000, len(ratios))), axis=1)
    return np.abs(np.quantile(medians, [0.005, 0.995]) - 1).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--seconds", type=float, default=2.0, help="time to spend on each row (%(default)s)")
    args = parser.parse_args()

    with commlayer.init() as comm:
        say = print if comm.rank == 0 else lambda *_: None
        say(f"{comm.backend}, {comm.world_size} ranks on {comm.device.type}, torch {torch.__version__}")
        say(f"{'':15}{'size':>8}{'bare us':>11}{'ours us':>11}{'ours/bare':>11}{'bare/bare':>11}{'noise':>7}  target")
        misses = 0
        for case in cases.make_cases(",".join(args.collectives), "float32", "sum", SIZES, comm.world_size):
            collective, size, (out, t) = case.collective, case.size_bytes, buffers(comm, case)
            if (bare := bare_call(comm, case, out, t)) is None:
                continue
            contenders = [bare, bare, functools.partial(cases.COLLECTIVES[collective].call, comm, out, t, case.op)]
            first, second, ours = measure(comm, contenders, args.seconds, at_least=30)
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
