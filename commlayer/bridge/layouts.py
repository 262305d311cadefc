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
    for name in ("allreduce", "broadcast", "reduce", "scatter", "reduce_scatter"):  # The others copy, or refuse.
        setattr(dist.ProcessGroup, name, _through_copies(getattr(dist.ProcessGroup, name)))


def _through_copies(original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method whose first argument lists the tensors that it writes. A call that needs copies blocks."""

    def method(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if not (args and isinstance(args[0], list) and _has_views(list(args)) and group.name() == "gloo"):
            return original(group, *args, **kwargs)
        copies = _contiguous(list(args))
        (work := original(group, *copies, **kwargs)).wait()
        with torch.no_grad():
            for t, result in zip(args[0], copies[0], strict=True):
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
