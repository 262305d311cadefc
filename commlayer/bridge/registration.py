"""Creates a communicator's torch process group: the library's own if torch has it, or else the bridge."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from commlayer import compat, patches
from commlayer.bridge.group import NAME, BridgeGroup
from commlayer.core import world
from commlayer.core.communicator import Communicator
from commlayer.core.context import Context

# torch calls the backend's factory, and the redirect, while commlayer asks it for a group. Both look here.
_registering: list[Communicator] = []
_default_groups = itertools.count()


def start_torch_distributed(comm: Communicator, *, over_bridge: bool = False) -> None:
    """Make ``comm``'s backend torch's default process group, until ``comm`` closes."""
    group, timeout = comm.context.group, _timeout_for_torch(comm)
    hook = sys.excepthook
    with _backend_for(comm, over_bridge) as backend:
        store = dist.PrefixStore("torch", group.store)
        dist.init_process_group(backend, store=store, rank=comm.rank, world_size=comm.world_size, timeout=timeout)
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
        made = compat.new_group(backend, store, group.ranks, f"{NAME}:{group.name}", _timeout_for_torch(comm))
    return _attach_group(comm, made)


def _timeout_for_torch(comm: Communicator) -> timedelta:
    """Add time on NCCL, where torch's timeout ends the process, so that the watchdog names the late rank first."""
    return comm.context.group.timeout + timedelta(seconds=10 if comm.context.transport.enqueues else 0)


def _attach_group(comm: Communicator, group: dist.ProcessGroup) -> dist.ProcessGroup:
    context = comm.context
    context.process_group = group
    if not isinstance(group, BridgeGroup) and group.name() == "gloo":
        patches.apply(patches.Trigger.GLOO)
    context.after_close.callback(setattr, context, "process_group", None)
    if context.transport.enqueues and not isinstance(group, BridgeGroup):
        context.monitor.torch_count = functools.partial(compat.collectives_enqueued, group)

    @context.after_close.callback
    def destroy() -> None:
        if not context.executor.is_in_a_graph:
            compat.destroy_group(group, abort=comm.device.type == "cuda" and context.monitor.gave_up)

    context.after_close.callback(setattr, context.monitor, "torch_count", lambda: None)
    return group


@contextlib.contextmanager
def _backend_for(comm: Communicator, over_bridge: bool = False) -> Iterator[str]:
    """Yield the backend name to pass to torch for a group over ``comm``."""
    _registering.append(comm)
    try:
        # Only the bridge compares or times calls. gloo's own staging of CUDA tensors crashes under FSDP2.
        adapter, is_watched = comm.context.adapter, comm.context.compares_ranks or comm.context.executor.timings
        needs_bridge = over_bridge or is_watched or not adapter.reaches(comm.device)
        yield NAME if needs_bridge else adapter.torch_backend or NAME
    finally:
        _registering.pop()


def create_group(request: Any, open_world: Callable[[Any], Communicator]) -> BridgeGroup:
    """Create a group for torch. ``open_world`` serves an ``init_process_group`` that no init() preceded."""
    compat.skip_flight_recorder(NAME)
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
