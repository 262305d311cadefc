"""One rank of a job in which the last rank goes wrong: ``faulty_rank.py FAULT``, in an empty folder.

Each rank writes its process id there, and prints what it caught as a line of JSON.
"""

import gc
import json
import os
import signal
import sys
import time
from pathlib import Path

import commlayer

TIMEOUT = 5


def say(**facts):
    print(json.dumps({"rank": commlayer.get_rank(), **facts}), flush=True)


def import_torch():
    """Freezing the objects of the import saves each rank a second of garbage collection."""
    gc.disable()
    import torch

    gc.freeze()
    gc.enable()
    return torch


def start_together():
    """Importing torch on a busy machine would use up the timeout."""
    Path(f"{commlayer.get_rank()}.pid").write_text(str(os.getpid()))
    while len(list(Path().glob("*.pid"))) < commlayer.get_world_size():
        time.sleep(0.02)


def go_wrong(comm, fault):
    if fault == "raises":
        raise KeyError("the last rank's own fault")
    if fault == "exits":
        raise SystemExit(0)
    if fault in ("killed", "stopped"):
        if os.fork() == 0:  # Like a data loader's worker, it has copies of all the sockets.
            time.sleep(15)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    if fault == "skips":
        comm.barrier()
    time.sleep(60)


def main(fault, call="all_reduce"):
    torch = import_torch()
    comm, is_last = None, commlayer.get_rank() == commlayer.get_world_size() - 1
    commlayer.get_device()  # This loads the adapter.
    model = torch.nn.Linear(1, 1)
    if call == "backward":
        torch.optim.SGD(model.parameters(), lr=1)  # This imports torch._dynamo, which DDP would do within the timeout.
    start_together()
    if fault == "never starts" and is_last:
        time.sleep(60)
    start = time.monotonic()
    try:
        comm = commlayer.init(
            timeout=TIMEOUT if fault in ("late", "one by one", "stopped", "never starts", "none") else 600
        )
        model = commlayer.nn.DistributedDataParallel(model) if call == "backward" else None
        comm.all_reduce(torch.ones(3))
        say(ready=time.time())
        start = time.monotonic()
        if fault == "differs":
            comm.all_reduce(torch.ones(3, 2) if is_last else torch.ones(2, 3))
        elif fault == "none":
            time.sleep((TIMEOUT + 3) * (comm.rank == 0))
        elif is_last:
            go_wrong(comm, fault)
        elif fault == "one by one" and comm.rank == 0:
            while not Path("rank 1 has ended").exists():
                time.sleep(0.02)
            comm.all_reduce(torch.ones(3))
        elif call == "backward":
            model(torch.ones(1)).backward()
        elif call == "irecv":
            torch.distributed.irecv(torch.ones(3), comm.world_size - 1).wait()
        elif call == "async":
            comm.all_reduce(torch.ones(3), async_op=True).wait()
        else:
            comm.all_reduce(torch.ones(3))
    except commlayer.CommError as error:
        say(error=f"{type(error).__name__}: {error}", seconds=time.monotonic() - start)
        if comm is not None:
            start = time.monotonic()
            try:
                comm.barrier()
            except type(error):
                comm.close()
                say(closed=time.monotonic() - start)
        sys.exit(9)


if __name__ == "__main__":
    main(*sys.argv[1:])
