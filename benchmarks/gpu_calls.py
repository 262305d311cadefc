"""What commlayer's calls and compression cost on a GPU, over the bare library or a copy.

    commlayer run -n 1 --backend nccl benchmarks/gpu_calls.py
    commlayer run -n 2 --backend gloo --devices 0,0 benchmarks/gpu_calls.py
    commlayer run -n 2 --backend shm --devices 0,0 benchmarks/gpu_calls.py

A ratio is the median of rounds in which the two take turns. On one rank a small call's kernel is shorter than its
launch, so the times on NCCL are the host's. The staged backends are compared with bare gloo on the same CUDA tensors.
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from rounds import measure

import commlayer
from commlayer.nn.algorithms.quantised import Blocks, ByteGrad, Half

OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "avg": dist.ReduceOp.AVG}


def on_nccl(comm, scale):
    """Yield each row's name, the reference, ours, and the most that their ratio may be."""
    rows = (torch.float32, "sum", 1), (torch.float32, "max", 1.5), (torch.bfloat16, "avg", 1.5)
    for dtype, op, target in rows:
        t = torch.zeros(4096 // dtype.itemsize, dtype=dtype, device=comm.device)
        name = f"4 KiB {str(dtype).removeprefix('torch.')} {op}"
        yield name, lambda t=t, op=OPS[op]: dist.all_reduce(t, op), lambda t=t, op=op: comm.all_reduce(t, op), target
    share, whole = (torch.zeros(1024 * rows, device=comm.device) for rows in (1, comm.world_size))
    yield (
        "4 KiB async sum",
        lambda: dist.all_reduce(share, async_op=True).wait(),
        lambda: comm.all_reduce(share, async_op=True).wait(),
        1,
    )
    gather, scatter = (
        comm.context.adapter.bare(*each, None)
        for each in (("all_gather", whole, share), ("reduce_scatter", share, whole))
    )
    yield "4 KiB all_gather", gather, lambda: comm.all_gather(share, out=whole), 1
    yield "4 KiB reduce_scatter", scatter, lambda: comm.reduce_scatter(whole, out=share), 1
    bucket = torch.randn(int(25 * 2**18 * scale), device=comm.device)
    copy = torch.empty_like(bucket)
    blocks = Blocks(Blocks.bounds_of([len(bucket)]), 8, bucket.device)
    for kind, target in ((ByteGrad, 3), (Half, None)):
        name = f"{bucket.nbytes / 2**20:.3g} MiB {kind.__name__}, coded twice"
        yield (
            name,
            lambda: copy.copy_(bucket),
            lambda kind=kind: kind.decode(kind.encode(bucket, blocks), copy, blocks),
            target,
        )


def staged(comm, scale):
    gloo, t = dist.new_group(backend="gloo"), torch.zeros(int(2**24 * scale), device=comm.device)
    targets = {("gloo", "max"): 1.2, ("shm", "sum"): 0.4}
    for op in ("sum", "max"):
        yield (
            f"{t.nbytes / 2**20:.3g} MiB float32 {op}",
            lambda op=op: dist.all_reduce(t, OPS[op], gloo),
            lambda op=op: comm.all_reduce(t, op),
            targets.get((comm.backend, op)),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=0.7, help="time to spend on each row (%(default)s)")
    parser.add_argument("--scale", type=float, default=1.0, help="of the large tensors, to rehearse (%(default)s)")
    args = parser.parse_args()

    with commlayer.init(device="cuda") as comm:
        say = print if comm.rank == 0 else lambda *_: None
        say(f"{comm.backend}, {comm.world_size} ranks on {torch.cuda.get_device_name()}, torch {torch.__version__}")
        say(f"{'':32}{'theirs, us':>12}{'ours, us':>12}{'ratio':>7}  target")
        for name, theirs, ours, target in (on_nccl if comm.backend == "nccl" else staged)(comm, args.scale):
            reference, own = measure(comm, [theirs, ours], args.seconds)
            ratio = np.median(own / reference)
            verdict = "" if target is None else f"{target} {'met' if ratio <= target else 'MISSED'}"
            say(f"{name:32}{np.median(reference) * 1e6:12.1f}{np.median(own) * 1e6:12.1f}{ratio:7.2f}  {verdict}")


if __name__ == "__main__":
    main()
