"""NCCL's raw-pointer calls, carried out on host memory over gloo."""

import ctypes
import os
import threading

import torch
import torch.distributed as dist

DTYPES = {
    0: torch.int8,
    1: torch.uint8,
    2: torch.int32,
    4: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.float64,
}
REDUCTIONS = [torch.sum, torch.prod, torch.amax, torch.amin, lambda x, dim: x.sum(dim) / len(x)]
INVALID_ARGUMENT = 4

communicators = [None]  # A handle is an index; 0 means failure.
open_groups = {}  # Keyed by thread id: Rust threads lose threading.local between callbacks.


def memory(address, count, dtype):
    if not count:
        return torch.empty(0, dtype=dtype)
    raw = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(raw, dtype=dtype)


def from_everyone(group, tensor):
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    group.allgather([parts], [tensor.clone()]).wait()
    return torch.stack(parts)


def exchange(transfers):
    to_self = [t.clone() for call, group, t, peer in transfers if call == "send" and peer == group.rank()]
    pending = []
    for call, group, tensor, peer in transfers:
        if peer != group.rank():
            pending.append(getattr(group, call)([tensor], peer, 0))
        elif call == "recv":
            tensor.copy_(to_self.pop(0))
    for work in pending:
        work.wait()


def carry_out(call, handle, send, recv, count, dtype_code, op, peer):
    thread = threading.get_ident()
    if call == "init":
        store = dist.FileStore(f"{os.environ['STAND_IN_FOLDER']}/{ctypes.string_at(send, 16).hex()}", count)
        communicators.append(dist.ProcessGroupGloo(store, peer, count))
        return len(communicators) - 1
    if call == "group_start":
        open_groups[thread] = []
        return 0
    if call == "group_end":
        exchange(open_groups.pop(thread, []))
        return 0

    group, dtype = communicators[handle], DTYPES[dtype_code]
    size, rank = group.size(), group.rank()
    if not 0 <= peer < size:
        return INVALID_ARGUMENT
    if call in ("send", "recv"):
        transfer = (call, group, memory(send or recv, count, dtype), peer)
        if thread in open_groups:
            open_groups[thread].append(transfer)
        else:
            exchange([transfer])
        return 0

    # NCCL hangs where ranks make different calls, and gloo would abort. Comparing doubles the time, so it is optional.
    if (
        "STAND_IN_COMPARES" in os.environ
        and len(from_everyone(group, torch.tensor([len(call), count])).unique(dim=0)) > 1
    ):
        threading.Event().wait()
    inputs = from_everyone(group, memory(send, count * size if call == "reduce_scatter" else count, dtype))
    if call == "all_gather":
        memory(recv, count * size, dtype).copy_(inputs.flatten())
    elif call == "broadcast":
        memory(recv, count, dtype).copy_(inputs[peer])
    elif call == "reduce_scatter":
        memory(recv, count, dtype).copy_(REDUCTIONS[op](inputs, dim=0).view(size, count)[rank])
    elif call == "all_reduce" or peer == rank:
        memory(recv, count, dtype).copy_(REDUCTIONS[op](inputs, dim=0))
    return 0
