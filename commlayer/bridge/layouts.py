"""Makes torch's own gloo group right on any layout. It takes a view's memory for dense, and corrupts its neighbours."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@functools.cache
def mend_gloo() -> None:
    names = {"allreduce", "broadcast", "reduce", "scatter", "reduce_scatter", "alltoall_base", "all_to_all_single"}
    for name in names & vars(dist.ProcessGroup).keys():  # gloo's other calls copy a view, or refuse it.
        setattr(dist.ProcessGroup, name, _through_copies(getattr(dist.ProcessGroup, name)))


def _through_copies(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method whose first argument is what it writes. A call that needs copies blocks."""

    def method(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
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
