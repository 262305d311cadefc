"""Gives communicators their torch process groups: the library's own where torch has it, else the bridge."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from commlayer import compat
from commlayer.bridge.group import NAME, BridgeGroup
from commlayer.core.communicator import Communicator
from commlayer.core.world import current

# torch's factory cannot be passed a communicator, so the one that is being registered waits here.
_registering: list[Communicator] = []


def start_torch_distributed(comm: Communicator) -> None:
    """Make ``comm``'s backend torch's default process group, until ``comm`` closes."""
    group = comm._adapter.group
    hook = sys.excepthook
    with _backend_for(comm) as backend:
        store = dist.PrefixStore("torch", group.store)
        dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.world_size, timeout=group.timeout)
    if comm.world_size == 1:
        sys.excepthook = hook  # torch's own puts "[rank0]:" before each line of a traceback.
    assert dist.group.WORLD is not None
    _adopt(comm, dist.group.WORLD)


def process_group(comm: Communicator) -> dist.ProcessGroup:
    """Give a torch process group of ``comm``'s ranks. All of them must ask together the first time."""
    comm._dispatcher.require_open("DistributedDataParallel")
    if comm._process_group is not None:
        return comm._process_group
    group = comm._adapter.group
    with _backend_for(comm) as backend:
        store = dist.PrefixStore("torch", group.store)
        return _adopt(comm, compat.new_group(backend, store, group.ranks, f"{NAME}:{group.name}", group.timeout))


def _adopt(comm: Communicator, group: dist.ProcessGroup) -> dist.ProcessGroup:
    comm._process_group = group
    comm._cleanup.callback(setattr, comm, "_process_group", None)
    comm._cleanup.callback(lambda: compat.destroy_group(group, abort=comm._abandoned and comm.device.type == "cuda"))
    return group


@contextlib.contextmanager
def _backend_for(comm: Communicator) -> Iterator[str]:
    """Give the name under which torch makes a group for ``comm``."""
    native = comm._adapter.torch_backend
    if native is None and not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    _registering.append(comm)
    try:
        yield native or NAME
    finally:
        _registering.pop()


def _create(request: Any, _options: object) -> BridgeGroup:
    if _registering:
        # DDP sends a bucket as soon as this rank has it, so its calls and the user's interleave differently by rank.
        return BridgeGroup(_registering[-1]._duplicate("bridge"))
    # From dist.new_group, which only the members get through.
    return BridgeGroup(current()._subgroup(list(request.global_ranks_in_group), f"torch-{request.group_id}"))
