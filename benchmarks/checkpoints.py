"""checkpoint.save and load beside torch.distributed.checkpoint, which has no checksums.

    commlayer run -n 2 benchmarks/checkpoints.py --megabytes 400 --tensors 100

The contenders take turns, each saving over its own last checkpoint. Loads read from the page cache. A figure is the
median over the rounds of the slowest rank's time.
"""

import argparse
import collections
import resource
import statistics
import tempfile
import time
import warnings

import torch
import torch.distributed.checkpoint as dcp

import commlayer
from commlayer import checkpoint


def peak_mebibytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=400)
    parser.add_argument("--tensors", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to make the temporary folder")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")

    with commlayer.init() as comm, tempfile.TemporaryDirectory(dir=options.folder) as own:
        torch.manual_seed(0)
        elements, folder = options.megabytes * 10**6 // 4 // options.tensors, comm.broadcast_object(own)
        model = torch.nn.ParameterList(torch.rand(elements).to(comm.device) for _ in range(options.tensors))
        state, ours, torchs = {"model": model}, f"{folder}/ours", f"{folder}/torch"

        before = peak_mebibytes()
        checkpoint.save(ours, state)
        checkpoint.load(ours, state)
        memory = comm.all_reduce(peak_mebibytes() - before, "max")

        contenders = {
            "torch's save": lambda: dcp.save(state, checkpoint_id=torchs),
            "save": lambda: checkpoint.save(ours, state),
            "async save's stall": lambda: checkpoint.save(ours, state, async_op=True),
            "torch's load": lambda: dcp.load(state, checkpoint_id=torchs),
            "load": lambda: checkpoint.load(ours, state),
        }
        times = collections.defaultdict(list)
        for _ in range(options.rounds + 1):
            for name, call in contenders.items():
                comm.barrier()
                start = time.perf_counter()
                result = call()
                times[name].append(comm.all_reduce(time.perf_counter() - start, "max"))
                if isinstance(result, commlayer.Work):
                    result.wait()
        median = {name: statistics.median(each[1:]) for name, each in times.items()}
        comm.barrier()

    if comm.rank == 0:
        for name, reference in (("save", "torch's save"), ("load", "torch's load"), ("async save's stall", "save")):
            print(f"{name:20} {median[name]:6.3f} s, {median[name] / median[reference]:.2f} of {reference}")
        print(f"A blocking save and a load raise the peak memory by {memory:.0f} MiB.")


if __name__ == "__main__":
    main()
