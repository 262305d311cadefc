"""Creates a communicator's torch process group: the library's own if torch has it, or else the bridge."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from commlayer import compat
from commlayer.bridge.group import NAME, BridgeGroup
from commlayer.core import world
from commlayer.core.communicator import Communicator
from commlayer.core.context import Context

# torch's backend factory takes no argument of ours, so the communicator being registered is passed in this list.
_registering: list[Communicator] = []
_default_groups = itertools.count()


def start_torch_distributed(comm: Communicator, *, over_bridge: bool = False) -> None:
    """Make ``comm``'s backend torch's default process group, until ``comm`` closes."""
    group = comm.context.group
    hook = sys.excepthook
    with _backend_for(comm, over_bridge) as backend:
        store = dist.PrefixStore("torch", group.store)
        dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.world_size, timeout=group.timeout)
    if comm.world_size == 1:
        sys.excepthook = hook  # Undo torch's hook, which puts "[rank0]:" before each line of a traceback.
    assert dist.group.WORLD is not None
    _attach_group(comm, dist.group.WORLD)


def is_registering() -> bool:
    """Whether commlayer itself is asking torch for a group."""
    return bool(_registering)


def process_group(comm: Communicator) -> dist.ProcessGroup:
    """Return a torch process group of ``comm``'s ranks. The first call is collective."""
    comm.context.executor.require_open("DistributedDataParallel")
    if (known := comm.context.process_group) is not None:
        return known
    group = comm.context.group
    with _backend_for(comm) as backend:
        store = dist.PrefixStore("torch", group.store)
        return _attach_group(comm, compat.new_group(backend, store, group.ranks, f"{NAME}:{group.name}", group.timeout))


def _attach_group(comm: Communicator, group: dist.ProcessGroup) -> dist.ProcessGroup:
    context = comm.context
    context.process_group = group
    context.after_close.callback(setattr, context, "process_group", None)
    on_gpu = comm.device.type == "cuda"
    context.after_close.callback(lambda: compat.destroy_group(group, abort=on_gpu and context.monitor.gave_up))
    return group


@contextlib.contextmanager
def _backend_for(comm: Communicator, over_bridge: bool = False) -> Iterator[str]:
    """Yield the backend name to pass to torch for a group over ``comm``."""
    _registering.append(comm)
    try:
        # With check, use the bridge on every backend: only the bridge compares calls and accepts every layout.
        yield NAME if over_bridge or comm.context.compares_ranks else comm.context.adapter.torch_backend or NAME
    finally:
        _registering.pop()


def create_group(request: Any, open_world: Callable[[Any], Communicator]) -> BridgeGroup:
    """Create a group for torch. ``open_world`` serves an ``init_process_group`` that no init() preceded."""
    # Each group gets a duplicate context. DDP sends a bucket as soon as this rank has it, so DDP's calls and the user's
    # interleave differently on each rank, and need separate orders.
    if _registering:
        return _group_over(_registering[-1].context.duplicate("bridge"))
    timeout = own_timeout(request)
    if dist.is_initialized():  # This is dist.new_group, which calls the factory on the members only.
        default = dist.group.WORLD
        parent = default.comm if isinstance(default, BridgeGroup) else world.current()
        ranks = list(request.global_ranks_in_group) or range(parent.world_size)
        return _group_over(parent.context.subgroup(ranks, f"torch-{request.group_id}", timeout), timeout)
    name = f"bridge-{next(_default_groups)}"
    if world.is_open() and not world.belongs_to_torch():
        return _group_over(world.current().context.duplicate(name, timeout), timeout)
    comm = open_world(request)
    return _group_over(comm.context.duplicate(name), timeout, comm.close)


def own_timeout(request: Any) -> timedelta | None:
    """Return the timeout that the program passed to torch, or None if the ``timeout`` setting applies."""
    return None if request.timeout == dist.default_pg_timeout else request.timeout


def _group_over(
    context: Context, timeout: timedelta | None = None, on_shutdown: Callable[[], None] | None = None
) -> BridgeGroup:
    return BridgeGroup(Communicator.over(context), on_shutdown, has_own_timeout=timeout is not None)
