"""Patches of torch's process groups."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from commlayer.bridge import BridgeGroup


def allow_monitored_barrier(dist: Any) -> None:
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        chosen = dist.group.WORLD if group is None else group
        if not isinstance(chosen, BridgeGroup):
            return original(group, timeout, wait_all_ranks)
        return chosen.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    dist.monitored_barrier = dist.distributed_c10d.monitored_barrier = monitored_barrier


def copy_views_for_gloo(dist: Any) -> None:
    names = {"allreduce", "broadcast", "reduce", "scatter", "reduce_scatter", "alltoall_base", "all_to_all_single"}
    for name in names & vars(dist.ProcessGroup).keys():  # gloo's other calls copy a view, or refuse it.
        setattr(dist.ProcessGroup, name, _through_copies(getattr(dist.ProcessGroup, name)))


def _through_copies(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method whose first argument is what it writes. A call that needs copies blocks."""

    def method(group: torch.distributed.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if not (_has_views(list(args)) and group.name() == "gloo"):
            return original(group, *args, **kwargs)
        copies = _contiguous(list(args))
        (work := original(group, *copies, **kwargs)).wait()
        pairs = zip(args[0], copies[0], strict=True) if isinstance(args[0], list) else [(args[0], copies[0])]
        with torch.inference_mode():
            for t, result in pairs:
                t.copy_(result)
        return work

    return method


def _has_views(value: object) -> bool:
    if isinstance(value, list):
        return any(map(_has_views, value))
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_contiguous()


def _contiguous(value: Any) -> Any:
    if isinstance(value, list):
        return [_contiguous(each) for each in value]
    return value.detach().contiguous() if isinstance(value, Tensor) else value
