"""Gives communicators their torch process groups: the library's own where torch has it, else the bridge."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from commlayer import compat
from commlayer.bridge.group import NAME, BridgeGroup
from commlayer.core import world
from commlayer.core.communicator import Communicator

# torch's factory cannot be passed a communicator, so the one that is being registered waits here.
_registering: list[Communicator] = []
_default_groups = itertools.count()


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
    _registering.append(comm)
    try:
        yield comm._adapter.torch_backend or NAME
    finally:
        _registering.pop()


def create_group(request: Any, open_world: Callable[[Any], Communicator]) -> BridgeGroup:
    """Be torch's factory for the backend. ``open_world`` serves an ``init_process_group`` that no init() preceded."""
    # DDP sends a bucket as soon as this rank has it, so its calls and the user's interleave differently by rank.
    if _registering:
        return BridgeGroup(_registering[-1]._duplicate("bridge"))
    if dist.is_initialized():  # This is dist.new_group, which only the members get through.
        default = dist.group.WORLD
        parent = default.comm if isinstance(default, BridgeGroup) else world.current()
        ranks = list(request.global_ranks_in_group) or range(parent.world_size)
        return BridgeGroup(parent._subgroup(ranks, f"torch-{request.group_id}"))
    name = f"bridge-{next(_default_groups)}"
    if world.is_open() and not world.belongs_to_torch():
        return BridgeGroup(world.current()._duplicate(name))
    comm = open_world(request)
    return BridgeGroup(comm._duplicate(name), on_shutdown=comm.close)
