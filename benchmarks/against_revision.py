"""The Communicator's calls in this checkout, over the same calls at an earlier commit.

    commlayer run -n 2 --backend shm benchmarks/against_revision.py 7fbd087

Each rank loads both versions, and they take turns. A ratio is the median over the rounds. Both use shm's compiled core
as it is built now.
"""

import argparse
import contextlib
import importlib
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from rounds import measure

import commlayer

ROOT = Path(__file__).resolve().parents[1]


@contextlib.contextmanager
def package_at(revision):
    """Import that commit's commlayer. The current modules keep working, though they leave ``sys.modules``."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "-C", ROOT, "archive", revision], stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-xC", folder], input=archive, check=True)
        for core in ROOT.glob("backends/commlayer_shm/*.so"):
            (Path(folder) / core.relative_to(ROOT)).symlink_to(core)
        for name in [name for name in sys.modules if name.startswith("commlayer")]:
            del sys.modules[name]
        sys.path[:0] = [folder, f"{folder}/backends"]
        # torch lets a process define an op once, and nothing is compiled here.
        with mock.patch.multiple(torch.library, Library=mock.DEFAULT, register_fake=mock.DEFAULT, create=True):
            yield importlib.import_module("commlayer")


def calls(comm):
    size = comm.world_size
    share, whole, large = (torch.zeros(rows, 128, device=comm.device) for rows in (1, size, 2048))
    half, column, array, ones = whole.bfloat16(), whole[:, 0], np.zeros(256, np.float32), [1] * size
    many = [torch.zeros(16, device=comm.device) for _ in range(20)]
    longest = torch.zeros(2**13 * size, device=comm.device)
    lengths = itertools.cycle(range(1, 2**13))  # More than either version caches.

    def new(times=1):
        return longest[: next(lengths) * times]

    return {
        "all_reduce": lambda: comm.all_reduce(whole),
        "all_reduce, 1 MiB": lambda: comm.all_reduce(large),
        "all_reduce, avg": lambda: comm.all_reduce(whole, "avg"),
        "all_reduce, max, 1 MiB": lambda: comm.all_reduce(large, "max"),
        "all_reduce, bfloat16": lambda: comm.all_reduce(half),
        "all_reduce, strided": lambda: comm.all_reduce(column),
        "all_reduce, NumPy": lambda: comm.all_reduce(array),
        "all_reduce, async": lambda: comm.all_reduce(whole, async_op=True).wait(),
        "all_reduce_many": lambda: comm.all_reduce_many(many),
        "broadcast": lambda: comm.broadcast(whole),
        "broadcast_many": lambda: comm.broadcast_many(many),
        "reduce": lambda: comm.reduce(whole),
        "all_gather": lambda: comm.all_gather(share),
        "all_gather, out": lambda: comm.all_gather(share, out=whole),
        "all_gather, splits": lambda: comm.all_gather(share, splits=ones),
        "all_gather, uneven": lambda: comm.all_gather(share, uneven=True),
        "reduce_scatter": lambda: comm.reduce_scatter(whole),
        "reduce_scatter, out": lambda: comm.reduce_scatter(whole, out=share),
        "all_to_all": lambda: comm.all_to_all(whole),
        "gather": lambda: comm.gather(share),
        "scatter": lambda: comm.scatter(whole),
        "send and recv": lambda: comm.rank < 2 and (comm.recv(share, 0) if comm.rank else comm.send(share, 1)),
        "barrier": comm.barrier,
        "broadcast_object": lambda: comm.broadcast_object("text"),
        "all_gather_object": lambda: comm.all_gather_object("text"),
        "new size: all_reduce": lambda: comm.all_reduce(new()),
        "new size: all_gather": lambda: comm.all_gather(new()),
        "new size: uneven gather": lambda: comm.all_gather(new(), uneven=True),
        "new size: gather": lambda: comm.gather(new()),
        "new size: all_to_all": lambda: comm.all_to_all(new(size)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("revision")
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend on each call (%(default)s)")
    args = parser.parse_args()

    with commlayer.init() as now, package_at(args.revision) as earlier, earlier.init() as then:
        say = print if now.rank == 0 else lambda *_: None
        say(f"{now.backend:24}{'then, us':>10}{'now, us':>10}{'ratio':>7}")
        for (name, old), new in zip(calls(then).items(), calls(now).values(), strict=True):
            before, after = measure(now, [old, new], args.seconds)
            old_us, new_us = np.median(before) * 1e6, np.median(after) * 1e6
            say(f"{name:24}{old_us:10.1f}{new_us:10.1f}{np.median(after / before):7.2f}")


if __name__ == "__main__":
    main()
