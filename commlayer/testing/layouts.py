"""The same values in different memory layouts and kinds of array, with guard values around them."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

LAYOUTS = ("contiguous", "offset", "strided", "column", "transposed", "channels_last", "lazy", "reversed")

_GUARD = 0x55


class Placed:
    """A copy of ``values`` in a layout, inside a larger buffer. ``array`` is what a call gets."""

    def __init__(self, values: Tensor, layout: str, kind: str, device: torch.device) -> None:
        shape, view = _plan(tuple(values.shape), layout)
        self._view = view
        self._flipped = layout == "reversed" and kind != "torch" and values.dim() > 0
        self._buffer = torch.empty(shape, dtype=values.dtype, device="cpu" if kind == "numpy" else device)
        self._buffer.view(-1).view(torch.uint8).fill_(1 if values.dtype is torch.bool else _GUARD)
        self._before = self._buffer.clone()
        tensor = view(self._buffer)
        if layout == "lazy" and kind == "torch" and values.is_complex():
            tensor = tensor.conj()
        tensor.copy_(values.flip(0) if self._flipped else values)
        self.array = as_kind(tensor, kind)
        if self._flipped:
            self.array = self.array[::-1]

    def surroundings_intact(self) -> bool:
        now = self._buffer.clone()
        self._view(now).copy_(self._view(self._before))
        return same_bits(now, self._before)


def _plan(shape: tuple[int, ...], layout: str) -> tuple[tuple[int, ...], Callable[[Tensor], Tensor]]:
    """Return a buffer's shape, and how to view ``shape`` in it."""
    if layout == "offset":
        return (3, *shape), lambda buffer: buffer[1]
    if layout == "column":
        return (*shape, 3), lambda buffer: buffer[..., 1]
    if layout == "strided" and shape:
        return (2 * shape[0] + 1, *shape[1:]), lambda buffer: buffer[1::2]
    if layout == "transposed":
        return shape[::-1], lambda buffer: buffer.permute(list(range(len(shape)))[::-1])
    if layout == "channels_last" and len(shape) > 2:
        return (shape[0], *shape[2:], shape[1]), lambda buffer: buffer.movedim(-1, 1)
    return shape, lambda buffer: buffer


def as_kind(tensor: Tensor, kind: str) -> Any:
    """View a tensor as a torch, numpy or cupy array."""
    if kind == "numpy":
        return tensor.numpy()
    return importlib.import_module("cupy").from_dlpack(tensor) if kind == "cupy" else tensor


def on_host(array: Any) -> Tensor:
    """Copy any kind of array into a contiguous CPU tensor."""
    if not isinstance(array, Tensor):
        return torch.from_numpy(np.array(array.get() if hasattr(array, "get") else array, order="C"))
    return torch.empty(array.shape, dtype=array.dtype).copy_(array.detach())


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return not a.numel() or torch.equal(*(on_host(t).view(-1).view(torch.uint8) for t in (a, b)))
