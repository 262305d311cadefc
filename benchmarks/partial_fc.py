"""The time and peak memory of a Partial FC step, beside its bare matrix products and beside insightface's head.

    python benchmarks/partial_fc.py [--ranks 2] [--peer path/to/insightface]

A step is the forward pass, the backward pass and SGD with momentum and weight decay, with ArcFace, on ranks of one
thread. It lasts until the slowest rank ends. Each head gets ranks of its own, and takes turns there with the floor: the
step's three products alone, by the faster of torch.mm and oneDNN. Memory is the peak of a whole rank, read before the
floor runs. bfloat16 is timed where the device has it.
The largest case needs 11 GB, and 18 GB with --peer. The backend and the device come from commlayer's settings.
"""

import argparse
import resource
import statistics
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import commlayer
from commlayer import compat, nn
from commlayer.bench import machine
from commlayer.bench.timing import slowest, time_calls

WARM_UP = 3
SGD = {"lr": 0.1, "momentum": 0.9, "weight_decay": 5e-4}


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


def ours(case):
    head = nn.PartialFC(
        case.size, case.classes, nn.ArcFace(), case.rate, sparse=case.rate < 1, compute_dtype=case.dtype
    )
    return head, commlayer.optim.SGD(head.parameters(), **SGD)


def insightface(case, folder, device):
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    warnings.simplefilter("ignore", FutureWarning)
    from losses import CombinedMarginLoss
    from partial_fc_v2 import PartialFC_V2

    if device.type == "cpu":
        torch.Tensor.cuda = lambda t: t  # This call is the peer's only use of a GPU.
    head = PartialFC_V2(CombinedMarginLoss(64, 1.0, 0.5, 0.0), case.size, case.classes, case.rate).to(device)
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


def measure(comm, case, peer, rounds):
    torch.set_num_threads(1)
    torch.manual_seed(comm.rank)
    head, optimizer = ours(case) if peer is None else insightface(case, peer, comm.device)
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
    times = zip(*([seconds(comm, task) for task in tasks.values()] for _ in range(rounds)), strict=True)
    own, *others = zip(map(statistics.median, times), tasks, strict=True)
    return Result(own[0], *min(others), peak, losses[0].item(), losses[-1].item())


def checkout(text):
    for folder in (Path(text), Path(text, "recognition", "arcface_torch")):
        if (folder / "partial_fc_v2.py").is_file():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{text} has no recognition/arcface_torch/partial_fc_v2.py")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=checkout, metavar="DIR", help="a checkout of insightface, whose code is run")
    parser.add_argument("--rounds", type=int, default=11, help="timed steps, of which the median counts (%(default)s)")
    parser.add_argument("--ranks", type=int, default=2, help="processes, or GPUs (%(default)s)")
    parser.add_argument("--cases", type=int, default=4, help="how many to run, from the smallest (%(default)s)")
    args = parser.parse_args()
    if min(args.rounds, args.ranks) < 1:
        parser.error("--rounds and --ranks must be 1 or more")

    print(machine.describe()["cpu"], torch.backends.cpu.get_cpu_capability())
    columns = (
        f"{'classes':>11}{'size':>6}{'batch':>7}{'rate':>6}{'step, ms':>10}{'over floor':>12}"
        f"{'floor':>20}{'MiB':>7}{'loss':>16}"
    )
    print(columns + (f"{'peer, ms':>10}{'speed-up':>10}{'peer, MiB':>11}{'memory':>8}" if args.peer else ""))
    has_half = commlayer.get_device().type == "cuda" or compat.cpu_multiplies(HALF.dtype)
    for case in (*(*COMPARED, LARGEST)[: args.cases], *[HALF] * has_half):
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


if __name__ == "__main__":
    main()
