"""What the checks of replicas and shards add to a training of 1,000 steps.

    commlayer run -n 2 --backend shm benchmarks/agreement.py

Two equal trainings step in turns, one of them without the checks. The steps that compare count with their own
differences in time, and the others with their median difference, which the machine's noise moves far less than a sum.
"""

import argparse
import time
from unittest import mock

import numpy as np
import torch

import commlayer
import commlayer.horovod as hvd
from commlayer import agreement, nn

#: Layers, their width, and a rank's batch.
SIZES = [(2, 64, 32), (4, 256, 64), (4, 512, 64), (20, 128, 32)]


class Unchecked:
    def note(self, head): ...
    def end_call(self, head, labels, loss): ...


def training(comm, kind, layers, width, batch, *, checked):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).to(comm.device)
    x, labels = torch.randn(batch, width, device=comm.device) + comm.rank, torch.arange(batch)
    settings = mock.patch.dict(comm.context.settings, compare_replicas=checked)
    head = nn.PartialFC(width, 8 * width) if kind == "DDP and a head" else None
    if head is not None and not checked:
        vars(head)["_shard_check"] = Unchecked()
    optimizer = torch.optim.SGD([*model.parameters(), *(head.parameters() if head else ())], lr=1e-4, momentum=0.9)
    with settings:
        if kind == "Horovod":
            optimizer = hvd.DistributedOptimizer(optimizer)
        else:
            model = nn.DistributedDataParallel(model)

    def step():
        with settings:
            comm.barrier()
            start = time.perf_counter()
            optimizer.zero_grad()
            (head(model(x), labels) if head else model(x).square().mean()).backward()
            optimizer.step()
            if comm.device.type == "cuda":
                torch.cuda.synchronize()
            return time.perf_counter() - start

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=1000)
    count = parser.parse_args().steps
    with commlayer.init() as comm:
        hvd.init()
        for kind in ("DDP", "DDP and a head", "Horovod"):
            for size in SIZES:
                warm_up = training(comm, kind, *size, checked=True)
                for _ in range(3):
                    warm_up()
                steps, times = (
                    [training(comm, kind, *size, checked=flag) for flag in (False, True)],
                    np.empty((count, 2)),
                )
                for index, row in enumerate(times):
                    for column in (index % 2, 1 - index % 2):
                        row[column] = steps[column]()
                plain, checked = comm.all_reduce(times, "max").T
                compares = np.array([agreement.is_due(index) for index in range(count)])
                added = checked - plain
                comparing, others = added[compares].sum(), np.median(added[~compares]) * (~compares).sum()
                if comm.rank == 0:
                    print(
                        f"{kind:15} {size[0]:2} x {size[1]:4}: step {np.median(plain) * 1e3:6.2f} ms, checks add "
                        f"{(comparing + others) / plain.sum():6.2%}, of which comparing {comparing / plain.sum():6.2%}"
                    )


if __name__ == "__main__":
    main()
