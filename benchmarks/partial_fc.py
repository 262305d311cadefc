"""The time and peak memory of a Partial FC step, beside its bare matrix products and beside insightface's head.

    python benchmarks/partial_fc.py [--ranks 2] [--peer path/to/insightface]

A step is the forward pass, the backward pass and SGD with momentum and weight decay, with ArcFace, on ranks of one
thread. It lasts until the slowest rank ends. Each head gets ranks of its own, and takes turns there with the floor: the
step's three products alone, by the faster of torch.mm and oneDNN. Memory is the peak of a whole rank, read before the
floor runs. bfloat16 is timed where the device has it.
The largest case needs 11 GB, and 18 GB with --peer. The backend and the device come from commlayer's settings.

On a GPU the default is one rank, and other tables: one GPU's share of a step with bfloat16 products, in turns with its
floor, with a torch.compile'd softmax, and with cut-cross-entropy and Liger if they are installed.
"""

import argparse
import functools
import resource
import statistics
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import partial_fc_gpu
import rounds
import torch
from torch.nn.functional import cross_entropy

import commlayer
from commlayer import compat, nn
from commlayer.bench import machine
from commlayer.bench.timing import slowest, time_calls

WARM_UP = 3
SGD = partial_fc_gpu.SGD


class Case(NamedTuple):
    classes: int
    size: int
    batch: int
    rate: float
    dtype: torch.dtype = torch.float32


class Result(NamedTuple):
    seconds: float
    floor_seconds: float
    floor_name: str
    peak_bytes: int
    first_loss: float
    last_loss: float


COMPARED = [Case(100_000, 512, 128, 1.0), Case(400_000, 512, 128, 0.1), Case(2_000_000, 512, 64, 0.1)]
LARGEST = Case(10_000_000, 128, 64, 0.1)
HALF = Case(100_000, 512, 128, 1.0, torch.bfloat16)
SMALL = Case(1000, 512, 32, 1.0)


def ours(case):
    head = nn.PartialFC(
        case.size, case.classes, nn.ArcFace(), case.rate, sparse=case.rate < 1, compute_dtype=case.dtype
    )
    return head, commlayer.optim.SGD(head.parameters(), **SGD)


def insightface(folder, device, case, half=False):
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore", FutureWarning)
    from losses import CombinedMarginLoss
    from partial_fc_v2 import PartialFC_V2

    if device.type == "cpu":
        torch.Tensor.cuda = lambda t: t  # This call is the peer's only use of a GPU.
    head = PartialFC_V2(CombinedMarginLoss(64, 1.0, 0.5, 0.0), case.size, case.classes, case.rate, half).to(device)
    return head, torch.optim.SGD(head.parameters(), **SGD)


def floors(case, comm):
    """Return each way to compute the three products, by name."""
    batch, rows = comm.world_size * case.batch, int(case.rate * case.classes / comm.world_size)
    embeddings, centres = (torch.randn(n, case.size, device=comm.device, dtype=case.dtype) for n in (batch, rows))
    logits, for_embeddings, for_centres = embeddings @ centres.T, embeddings.clone(), centres.clone()

    def with_mm():
        torch.mm(embeddings, centres.T, out=logits)
        torch.mm(logits, centres, out=for_embeddings)
        torch.mm(logits.T, embeddings, out=for_centres)

    if case.dtype is not torch.float32 or comm.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return {"torch.mm": with_mm}
    # oneDNN allocates its results, so it gets pieces whose memory is reused. Each input has the layout that it likes.
    pieces = [
        (c, own.contiguous(), own.T.contiguous())
        for c, own in zip(centres.split(512), logits.split(512, 1), strict=True)
    ]
    columns = embeddings.T.contiguous().T

    def with_onednn():
        for piece, by_sample, by_class in pieces:
            compat.onednn_product(piece, embeddings.T)
            compat.onednn_product(by_sample, piece)
            compat.onednn_product(by_class, columns)

    return {"torch.mm": with_mm, "oneDNN": with_onednn}


def seconds(comm, task):
    return float(slowest(comm, time_calls(comm, task, 1)))


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(comm, case, peer, count):
    torch.set_num_threads(1)
    torch.manual_seed(comm.rank)
    head, optimizer = ours(case) if peer is None else insightface(peer, comm.device, case)
    embeddings = torch.randn(case.batch, case.size, device=comm.device)
    labels, losses = torch.randint(case.classes, (case.batch,), device=comm.device), []

    def step():
        optimizer.zero_grad()
        loss = head(embeddings.detach().requires_grad_(), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())

    for _ in range(WARM_UP):
        step()
    peak = comm.all_reduce(torch.tensor(peak_bytes(comm.device)), "max").item()
    tasks = {"step": step} | floors(case, comm)
    times = zip(*([seconds(comm, task) for task in tasks.values()] for _ in range(count)), strict=True)
    own, *others = zip(map(statistics.median, times), tasks, strict=True)
    return Result(own[0], *min(others), peak, losses[0].item(), losses[-1].item())


def fixed_cost(comm, case=SMALL):
    """Return the seconds of a small head's two passes, and of a plain softmax's on a rank's share of the work."""
    torch.set_num_threads(1)
    ranks, head = comm.world_size, ours(case)[0]
    weight = torch.randn(case.classes // ranks, case.size, device=comm.device, requires_grad=True)

    def passes(loss_of, parameter, batch, classes):
        embeddings = torch.randn(batch, case.size, device=comm.device, requires_grad=True)
        labels = torch.randint(classes, (batch,), device=comm.device)

        def run():
            parameter.grad = embeddings.grad = None
            loss_of(embeddings, labels).backward()

        return run

    plain = passes(lambda x, y: cross_entropy(x @ weight.T, y), weight, case.batch * ranks, len(weight))
    return np.median(rounds.measure(comm, [passes(head, head.weight, case.batch, case.classes), plain], 3, 12, 0.02), 1)


def checkout(text):
    for folder in (Path(text), Path(text, "recognition", "arcface_torch")):
        if (folder / "partial_fc_v2.py").is_file():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{text} has no recognition/arcface_torch/partial_fc_v2.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=checkout, metavar="DIR", help="a checkout of insightface, whose code is run")
    parser.add_argument("--rounds", type=int, default=11, help="timed steps, of which the median counts (%(default)s)")
    parser.add_argument("--ranks", type=int, help="processes (2), or GPUs (1)")
    parser.add_argument("--cases", type=int, default=4, help="how many to run, from the smallest (%(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="run one GPU's tables at tiny sizes")
    args, device = parser.parse_args(), commlayer.get_device()
    if args.ranks is None:
        args.ranks = 1 if device.type == "cuda" else 2
    if min(args.rounds, args.ranks) < 1:
        parser.error("--rounds and --ranks must be 1 or more")

    if device.type == "cuda" and args.ranks == 1:
        peer = args.peer and functools.partial(insightface, args.peer, device)
        partial_fc_gpu.main(peer, 1 if args.rehearse else min(args.rounds, 5), args.rehearse)
        return

    print(machine.describe()["cpu"], torch.backends.cpu.get_cpu_capability())
    columns = (
        f"{'classes':>11}{'size':>6}{'batch':>7}{'rate':>6}{'step, ms':>10}{'over floor':>12}"
        f"{'floor':>20}{'MiB':>7}{'loss':>16}"
    )
    print(columns + (f"{'peer, ms':>10}{'speed-up':>10}{'peer, MiB':>11}{'memory':>8}" if args.peer else ""))
    has_half = device.type == "cuda" or compat.cpu_multiplies(HALF.dtype)
    for case in (*(*COMPARED, LARGEST)[: args.cases], *([HALF] if has_half else [])):
        own = commlayer.spawn(measure, args.ranks, (case, None, args.rounds))[0]
        line = f"{case.classes:11,}{case.size:6}{case.batch:7}{case.rate:6}{own.seconds * 1e3:10.1f}"
        line += f"{own.seconds / own.floor_seconds:12.2f}"
        line += f"{own.floor_name + ', ' + str(case.dtype).removeprefix('torch.'):>20}{own.peak_bytes / 2**20:7.0f}"
        line += f"{own.first_loss:.1f} to {own.last_loss:.2g}".rjust(16)
        if args.peer and case in COMPARED:
            peer = commlayer.spawn(measure, args.ranks, (case, args.peer, args.rounds))[0]
            line += f"{peer.seconds * 1e3:10.1f}{peer.seconds / own.seconds:10.2f}"
            line += f"{peer.peak_bytes / 2**20:11.0f}{own.peak_bytes / peer.peak_bytes:8.2f}"
        print(line, flush=True)
    own, plain = commlayer.spawn(fixed_cost, args.ranks)[0]
    print(
        f"{SMALL.classes:,} classes and {SMALL.batch} samples a rank take {own * 1e3:.2f} ms without an optimizer: "
        f"{own / plain:.2f} times a plain softmax."
    )


if __name__ == "__main__":
    main()
