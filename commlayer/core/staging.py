"""Staging: copies a tensor that the library cannot use where it lies into a buffer that it can, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from commlayer.core import streams
from commlayer.core.operands import operand
from commlayer.core.routes import Function
from commlayer.errors import UnsupportedError

#: A chunk is large enough to hide a call's fixed cost. Only the first one's copy and the last one's are not overlapped.
CHUNK_BYTES = 4 << 20
#: The primitives that treat each element of a rank's share alike, and so can run chunk by chunk.
CHUNKED = frozenset({"broadcast", "all_reduce", "reduce", "all_gather", "reduce_scatter"})

_CPU = torch.device("cpu")


def whole(device: torch.device, needs_copy: list[bool], reads: bool, writes: bool, function: Function) -> Function:
    """Wrap ``function`` so that it gets flat tensors on ``device``."""

    def run(*given: Any) -> None:
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                run(*given)
            return
        operands = [operand(x) for x in given]
        # A communicator on the CPU does not look for captures, but may be given a GPU's tensors.
        if streams.is_capturing() and any(x.device != device for x in operands):
            raise UnsupportedError("a call that is staged through the host cannot be captured in a CUDA graph")
        flat: list[Any] = [
            _buffer(x.tensor, device) if copy else x.flat for x, copy in zip(operands, needs_copy, strict=True)
        ]
        if reads and needs_copy[-1]:
            operands[-1].read_into(flat[-1])
        function(*flat)
        if writes and needs_copy[0]:
            operands[0].write_from(flat[0])

    return run


def in_chunks(reads: bool, writes: bool, function: Function) -> Function:
    """Wrap ``function`` so that it gets flat tensors on the host, a chunk at a time.

    All copies from the GPU are enqueued first, and each copy back as soon as its chunk has arrived. So the GPU copies
    in both directions while the library transfers.
    """

    def run(*flat: Tensor) -> None:
        share = min(map(len, flat))
        # The longer tensor of an all_gather or a reduce_scatter has a row for each rank.
        rows = [t.view(-1, share) for t in flat]
        width = max(CHUNK_BYTES // max(map(len, rows)) // flat[0].element_size(), 1)
        chunks = []
        for parts in zip(*(each.split(width, 1) for each in rows), strict=True):
            buffers = [part[0] if part.is_cpu and len(part) == 1 else _buffer(part, _CPU) for part in parts]
            if reads:
                _copy_rows(buffers[-1].view_as(parts[-1]), parts[-1])
            chunks.append((parts, buffers, streams.mark(parts[-1] if reads else None)))
        for parts, buffers, copied in chunks:
            streams.wait_on_host(copied)
            function(*buffers)
            if writes:
                _copy_rows(parts[0], buffers[0].view_as(parts[0]))

    return run


def _buffer(like: Tensor, device: torch.device) -> Tensor:
    # torch's allocator caches pinned memory, so this is cheap.
    is_pinned = like.is_cuda and device == _CPU and like.numel() > 0
    return torch.empty(like.numel(), dtype=like.dtype, device=device, pin_memory=is_pinned)


def _copy_rows(target: Tensor, source: Tensor) -> None:
    """Copy row by row, since only a contiguous copy between the host and a GPU is asynchronous."""
    for to, values in zip(target, source, strict=True):
        if to.data_ptr() != values.data_ptr():
            to.copy_(values, non_blocking=True)
