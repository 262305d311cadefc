"""Algorithms that average compressed gradients. The replicas stay equal, and an infinity on any rank reaches all."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import bridge
from commlayer.core import collectives
from commlayer.core.communicator import Communicator
from commlayer.nn.algorithms.base import Algorithm

_HEADER_BYTES, _CPU_BLOCK = 8, 2**17
_SEGMENT_ELEMENTS = 2**21


class _Compressed(Algorithm):
    """The base of the compressing algorithms. Sparse gradients are already small, so they are sent uncompressed."""

    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        if (t := bucket.buffer()).is_sparse:
            return self.future(t, self.start(functools.partial(self._average_sparse, t), t))
        return self.on_dense(bucket)

    @abstractmethod
    def on_dense(self, bucket: dist.GradBucket) -> Any: ...

    def _average_sparse(self, t: Tensor) -> None:
        collectives.all_reduce_sparse(self.comm.context, t)
        t.div_(self.comm.world_size)


class _Quantised(_Compressed):
    """Averages a bucket in a narrow dtype.

    The bucket is cut into segments, and each segment into one chunk for each rank. That rank averages the chunk in
    float32, and sends the result to all. A chunk travels as bytes or halves that stand for ``(value + lowest) * step``,
    after a header with those two numbers.
    """

    dtype: ClassVar[torch.dtype]

    @abstractmethod
    def levels(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``step`` and ``lowest`` for chunks with these minima and maxima."""

    def on_dense(self, bucket: dist.GradBucket) -> Any:
        t = bucket.buffer()
        return self.future(t, self.start(functools.partial(self._average, t), t) if t.numel() else None)

    def _average(self, t: Tensor) -> None:
        """Take the segments through each stage in turn, so that one is encoded while another is on the network."""
        for _ in zip(*map(self._stages, t.split(_SEGMENT_ELEMENTS)), strict=True):
            pass

    def _stages(self, t: Tensor) -> Iterator[None]:
        size = self.comm.world_size
        whole = t.to(torch.promote_types(t.dtype, torch.float32))
        chunks = (torch.nn.functional.pad(whole, (0, -len(t) % size)) if len(t) % size else whole).view(size, -1)
        sent = self._packed(chunks)
        self.count(sent.nbytes)
        wait = self.start_exchange(sent, [1] * size)
        yield

        mean, ones = chunks[:1], chunks.new_ones(size)
        for span, block in self._unpacked(wait(), chunks):
            torch.mv(block.T, ones, out=mean[0, span]).div_(size)  # On the CPU, sum(0) is slower.
        wait = self.start_exchange(sent.copy_(self._packed(mean)), [1] * size)
        yield

        for span, block in self._unpacked(wait(), chunks):
            chunks[:, span] = block
        if chunks.data_ptr() != t.data_ptr():
            t.copy_(chunks.flatten()[: len(t)])

    def _packed(self, chunks: Tensor) -> Tensor:
        extremes = [(chunks[:, span].amin(1), chunks[:, span].amax(1)) for span, _ in _blocks(chunks)]
        lows, highs = (torch.stack(each, 1) for each in zip(*extremes, strict=True))
        step, lowest = self.levels(lows.amin(1, keepdim=True), highs.amax(1, keepdim=True))
        packed = chunks.new_empty(len(chunks), _HEADER_BYTES + chunks.shape[1] * self.dtype.itemsize, dtype=torch.uint8)
        packed[:, :_HEADER_BYTES] = torch.cat([step, lowest], 1).float().view(torch.uint8)
        values = packed[:, _HEADER_BYTES:].view(self.dtype)
        shorts = None
        for span, block in _blocks(chunks):
            torch.div(chunks[:, span], step, out=block)
            # Convert through int16, since torch's float-to-byte conversion is not vectorised.
            if self.dtype is torch.uint8:
                shorts = torch.empty_like(block, dtype=torch.int16) if shorts is None else shorts
                block = shorts[:, : block.shape[1]].copy_(block.round_().sub_(lowest).clamp_(0, 255))
            values[:, span] = block
        return packed

    def _unpacked(self, packed: Tensor, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
        step, lowest = packed[:, :_HEADER_BYTES].flatten().clone().view(torch.float32).view(-1, 2).split(1, dim=1)
        values = packed[:, _HEADER_BYTES:].view(self.dtype)
        for span, block in _blocks(like):
            yield span, block.copy_(values[:, span]).add_(lowest).mul_(step)


def _blocks(chunks: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield blocks of columns, each with a scratch buffer. On the CPU, a block is small enough to stay in cache."""
    rows, columns = chunks.shape
    width = min(max(_CPU_BLOCK * torch.get_num_threads() // rows, 1024), columns) if chunks.is_cpu else columns
    scratch = chunks.new_empty(rows, width)
    for start in range(0, columns, width):
        yield slice(start, start + width), scratch[:, : columns - start]


class Half(_Quantised):
    """Sends float16, scaled by a power of 2 for each chunk, so that no chunk overflows or underflows."""

    dtype = torch.float16

    def levels(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        return (torch.maximum(-low, high).log2().ceil() - 15).clamp(min=-126).exp2(), torch.zeros_like(low)


class ByteGrad(_Quantised):
    """Sends 256 levels between a chunk's minimum and maximum.

    As in Bagua, levels are multiples of the step, so 0 stays 0.
    """

    dtype = torch.uint8

    def levels(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        step = torch.where(high == low, high.abs(), high / 255 - low / 255).clamp(min=torch.finfo(torch.float32).tiny)
        return step, (high / step).round() - 255


class PowerSGD(_Compressed):
    """torch's hook, with error feedback, after some steps of plain averaging."""

    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook  # This import is slow.

        super().__init__(module, comm)
        settings, self._hook = comm.context.settings, powerSGD_hook.powerSGD_hook
        self._state = powerSGD_hook.PowerSGDState(
            bridge.BridgeGroup(self.comm),
            matrix_approximation_rank=settings["powersgd_rank"],
            start_powerSGD_iter=settings["powersgd_start"],
            orthogonalization_epsilon=1e-8,  # Without it, a gradient of zeros gives NaN.
        )

    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        if bucket.buffer().is_sparse:
            self._state.maybe_increase_iter(bucket)
        return super().on_bucket(bucket)

    def on_dense(self, bucket: dist.GradBucket) -> Any:
        state, t, index = self._state, bucket.buffer(), bucket.index()
        before = state.total_numel_after_compression
        # torch's hook makes its later calls from callbacks. Wait for each bucket, so that all ranks keep the same
        # order.
        t = self._hook(state, bucket).wait()
        self.count((state.total_numel_after_compression - before) * t.element_size() or t.nbytes)
        # After an overflow a loss scaler skips the step, so drop the hook's state for the bucket too.
        if not t.sum(dtype=torch.promote_types(t.dtype, torch.float32)).isfinite():
            for memory in (state.error_dict, state.p_memory_dict, state.q_memory_dict):
                memory.pop(index, None)
        return self.future(t)
