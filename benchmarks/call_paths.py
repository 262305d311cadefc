"""What the way into a collective costs: torch.distributed, async calls, and calls that have a derived route.

    commlayer run -n 2 --backend shm benchmarks/call_paths.py

Each line is one call's time over another's, as the median of rounds in which the two take turns.
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from rounds import measure

import commlayer

#: The most that dist.all_reduce may cost over comm.all_reduce, blocking and async, by backend and size.
TARGETS = {
    ("shm", "4 KiB"): (4, 8),
    ("shm", "1 MiB"): (1.2, 2.4),
    ("mpi", "4 KiB"): (2.5, 5),
    ("mpi", "1 MiB"): (1.1, 2.2),
}
LENGTHS = {"4 KiB": 2**10, "1 MiB": 2**18}


def ways_in(comm, size):
    t = torch.zeros(LENGTHS[size], device=comm.device)
    blocking, not_blocking = TARGETS.get((comm.backend, size), (None, None))
    return {
        f"comm.all_reduce, {size}": (lambda: comm.all_reduce(t), None),
        "comm.all_reduce, async": (lambda: comm.all_reduce(t, async_op=True).wait(), None),
        "dist.all_reduce": (lambda: dist.all_reduce(t), blocking),
        "dist.all_reduce, async": (lambda: dist.all_reduce(t, async_op=True).wait(), not_blocking),
    }


def small_movements(comm):
    share, whole = (torch.zeros(rows, 128, device=comm.device) for rows in (1, comm.world_size))
    ones = [1] * comm.world_size
    return {
        "all_gather, 512 B a rank": (lambda: comm.all_gather(share), None),
        "all_to_all": (lambda: comm.all_to_all(whole), 2),
        "all_to_all with recv_splits": (lambda: comm.all_to_all(whole, recv_splits=ones), 2),
        "gather": (lambda: comm.gather(share), 2),
        "scatter": (lambda: comm.scatter(whole), 2),
    }


def half_type(comm, length):
    single, half = (torch.zeros(length, dtype=dtype, device=comm.device) for dtype in (torch.float32, torch.bfloat16))
    return {
        f"all_reduce, {length:,} x float32": (lambda: comm.all_reduce(single), None),
        "bfloat16": (lambda: comm.all_reduce(half), 2),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2.0, help="time to spend on each table (%(default)s)")
    args = parser.parse_args()

    with commlayer.init() as comm:
        say = print if comm.rank == 0 else lambda *_: None
        say(f"{comm.backend}, {comm.world_size} ranks on {comm.device.type}, torch {torch.__version__}")
        tables = [*(ways_in(comm, size) for size in LENGTHS), small_movements(comm)]
        for table in [*tables, *(half_type(comm, length) for length in (2**4, 2**10, 2**16, 2**22))]:
            times = measure(comm, [call for call, _ in table.values()], args.seconds)
            for index, (name, (_, target)) in enumerate(table.items()):
                ratio = np.median(times[index] / times[0])
                verdict = "" if target is None else f"  at most {target}: {'met' if ratio <= target else 'MISSED'}"
                say(f"{'  ' + name if index else name:34}{np.median(times[index]) * 1e6:10.1f} us{ratio:7.2f}{verdict}")


if __name__ == "__main__":
    main()
