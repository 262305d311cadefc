"""What a profile costs a DDP step, and how well bench --replay predicts a profile's time in transfer.

    python benchmarks/profiling.py

For the cost, one job steps two copies of a model in turns, and profiles one. For the prediction, three programs are
profiled on each backend, and the profile from the first backend is replayed on all.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from rounds import measure

import commlayer
from commlayer import nn
from commlayer.profile.collector import Collector


def trainer(comm, layers, width, batch, head=None):
    parts = [torch.nn.Linear(width, width) for _ in range(layers)]
    model = nn.DistributedDataParallel(torch.nn.Sequential(*parts).to(comm.device), comm=comm)
    optimizer = torch.optim.SGD([*model.parameters(), *(head.parameters() if head else ())], lr=1e-4)
    x = torch.randn(batch, width, device=comm.device)

    def step():
        optimizer.zero_grad()
        (head(model(x), torch.arange(batch)) if head else model(x).square().mean()).backward()
        optimizer.step()

    return step


def cost(comm, seconds):
    plain, again, profiled = (comm.split(0) for _ in range(3))
    collector = Collector(profiled.context.group, comm.backend, os.devnull, None)
    profiled.context.executor.timings, rows = collector.timings, []
    for size in ((4, 256, 64), (12, 1024, 64)):
        first, second, ours = measure(comm, [trainer(each, *size) for each in (plain, again, profiled)], seconds, 2)
        rows.append((np.median(first) * 1e3, np.median(ours / first) - 1, np.median(second / first) - 1))
    with contextlib.redirect_stdout(io.StringIO()):
        collector.close()
    return rows


def solver(comm):
    """Return a step of power iteration, on a matrix whose rows are divided among the ranks."""
    rows, x = torch.randn(1000, 1000 * comm.world_size, device=comm.device), torch.ones(1000, device=comm.device)

    def step():
        torch.mv(rows, comm.all_gather(x), out=x)
        x.div_(comm.all_reduce(x.square().sum()).sqrt())

    return step


#: Each program's step, and the number of steps.
PROGRAMS = {
    "DDP": (lambda comm: trainer(comm, 8, 1024, 64), 60),
    "Partial FC": (lambda comm: trainer(comm, 2, 128, 64, nn.PartialFC(128, 20_000)), 300),
    "power iteration": (solver, 3000),
}


def program(comm, name, share):
    make, count = PROGRAMS[name]
    step = make(comm)
    for _ in range(max(int(count * share), 1)):
        step()


def predictions(name, backends, share, folder):
    """Yield each backend's seconds in transfer, as profiled and as predicted."""
    paths = {backend: folder / f"{backend}.json" for backend in backends}
    for backend, path in paths.items():
        launch = [sys.executable, "-m", "commlayer", "profile", "-n", "2", "--backend", backend, "--json", path]
        subprocess.run(
            [*launch, __file__, "--program", name, "--share", str(share)], check=True, stdout=subprocess.PIPE
        )
    flags = ["--replay", paths[backends[0]], "--backends", ",".join(backends), "--json", folder / "replay.json"]
    replay = [sys.executable, "-m", "commlayer", "bench", *flags, "--seconds", str(3 * share)]
    subprocess.run(replay, check=True, stdout=subprocess.PIPE)
    rows = json.loads((folder / "replay.json").read_text())["results"]
    for backend, path in paths.items():
        profiled = sum(calls["transfer_seconds"] for calls in json.loads(path.read_text())["calls"])
        yield backend, profiled, sum(row["seconds"] for row in rows if row["backend"] == backend)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["gloo", "mpi", "shm"])
    parser.add_argument("--share", type=float, default=1.0, help="of the usual length of each run (%(default)s)")
    parser.add_argument("--only", choices=("cost", "prediction"))
    parser.add_argument("--program", choices=PROGRAMS, help="run this program as a rank, and measure nothing")
    args = parser.parse_args()
    if args.program:
        program(commlayer.init(), args.program, args.share)
        return
    for backend in args.backends if args.only != "prediction" else ():
        for step, added, noise in commlayer.spawn(cost, 2, [15 * args.share], backend=backend)[0]:
            print(
                f"{backend:5} a step of {step:5.1f} ms: the profile adds {added:5.1%}, a twin {noise:5.1%}", flush=True
            )
    for name in PROGRAMS if args.only != "cost" else ():
        with tempfile.TemporaryDirectory() as folder:
            for backend, profiled, predicted in predictions(name, args.backends, args.share, Path(folder)):
                print(f"{name:16}{backend:5} profiled {profiled:6.3f} s, predicted {predicted / profiled:4.2f} of that")


if __name__ == "__main__":
    main()
