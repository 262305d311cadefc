"""The shm backend beside bare gloo and bare mpi4py, in the same processes.

    commlayer run -n 2 --backend mpi benchmarks/shm.py

Each round times a batch of float32 calls through each, in an order that rotates. A batch takes as long as its slowest
rank, and a speed-up is the median over the rounds. Under another backend than mpi, mpi4py is left out, which suits
more ranks than cores. Under Open MPI's mpiexec, mpi4py is Open MPI's.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
from pathlib import Path

import numpy as np
import torch
from rounds import measure

import commlayer
from commlayer.backend import variables
from commlayer.bench import cases
from commlayer.bench.sizes import size_range
from commlayer.bench.timing import buffers
from commlayer.core import registry
from commlayer.core.settings import load_settings
from commlayer.tables import size_text

COLLECTIVES = "all_reduce,broadcast,all_gather,reduce_scatter"


def target(library, case, world_size):
    if world_size > 2 or library == "DeepSpeed":
        return 1.0
    if case.collective == "all_reduce" and case.size_bytes <= 2**20:
        if library == "gloo":
            return 10.0
        if case.size_bytes >= 2**16:
            return 1.5
    return 1 / 1.1


class DeepSpeed:
    """Its shared-memory all-reduce, compiled from its source. That takes ninja, and on x86-64 it needs AVX-512."""

    def __init__(self, source, world):
        from torch.utils import cpp_extension

        files = [str(source / "csrc/cpu/comm" / name) for name in ("shm_interface.cpp", "shm.cpp")]
        module = cpp_extension.load("deepspeed_shm", files, extra_cflags=["-O2", "-fopenmp"])
        job = f"benchmark-{world.broadcast_object(os.getpid())}"  # DeepSpeed names its files after the port.
        with variables({"LOCAL_SIZE": str(world.world_size), "MASTER_PORT": job}):
            module.initialize(world.world_size, world.rank)
        world.barrier()
        for file in Path("/dev/shm").glob(f"deepspeed*_{job}_{world.rank}"):
            file.unlink()

    def bare(self, collective, out, t, op):
        return functools.partial(torch.ops.deepspeed.inference_all_reduce_.default, t)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--collectives", default=COLLECTIVES, help="(%(default)s)")
    parser.add_argument("--from", dest="smallest", default="64", help="the first size (%(default)s)")
    parser.add_argument("--to", dest="largest", default="64M", help="the last size (%(default)s)")
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend on each row (%(default)s)")
    parser.add_argument("--deepspeed", type=Path, help="DeepSpeed's source folder, to time all_reduce beside its own")
    args = parser.parse_args()

    with contextlib.ExitStack() as stack:
        world = stack.enter_context(commlayer.init("gloo", device="cpu"))

        def adapter(name, **options):
            group = world.context.group.subgroup(range(world.world_size), name)
            return registry.load_usable(name)(dataclasses.replace(group, options=options))

        ours = stack.enter_context(commlayer.Communicator(adapter("shm"), "shm"))
        libraries = {"gloo": world.context.adapter}
        if load_settings({})["backend"] == "mpi":
            libraries["mpi4py"] = stack.enter_context(contextlib.closing(adapter("mpi", cuda_aware=None)))
        if args.deepspeed:
            libraries["DeepSpeed"], args.collectives = DeepSpeed(args.deepspeed, world), "all_reduce"
        say = print if world.rank == 0 else lambda *_: None
        say(f"{world.world_size} ranks, torch {torch.__version__}")
        say(
            f"{'':15}{'size':>8}{'shm us':>11}"
            + "".join(f"{name + ' us':>14}{'speed-up':>10}{'':7}" for name in libraries)
        )
        misses = 0
        sizes = size_range(args.smallest, args.largest, 4)
        for case in cases.make_cases(args.collectives, "float32", "sum", sizes, world.world_size):
            out, t = buffers(ours, case)
            bare = {name: library.bare(case.collective, out, t, case.op) for name, library in libraries.items()}
            call = functools.partial(cases.COLLECTIVES[case.collective].call, ours, out, t, case.op)
            own, *others = measure(ours, [call, *bare.values()], args.seconds)
            line = f"{case.collective:15}{size_text(case.size_bytes):>8}{np.median(own) * 1e6:11.1f}"
            for name, theirs in zip(bare, others, strict=True):
                ratio = np.median(theirs / own)
                misses += (missed := ratio < target(name, case, world.world_size))
                line += f"{np.median(theirs) * 1e6:14.1f}{ratio:10.2f}{' MISSED' if missed else '':7}"
            say(line.rstrip())
        say(f"{misses} missed")


if __name__ == "__main__":
    main()
