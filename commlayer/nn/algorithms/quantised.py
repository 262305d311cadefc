"""``half`` and ``bytegrad``, which average a bucket in a narrow dtype, with a scale for each block of 1,024 values.

A block travels as bytes or halves that stand for ``(value + lowest) * step``, after a header with those two numbers.
Each rank averages a share of the blocks in float32, and sends the result to all.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import kernels
from commlayer.core.work import Work
from commlayer.kernels import BLOCK
from commlayer.nn.algorithms.base import Compressing

_HEADER_BYTES = 8
_TINY = torch.finfo(torch.float32).tiny
#: The blocks that a CPU thread works on at a time, which stay in its cache.
_CPU_TILE = 256
_SEGMENT_ELEMENTS = 2**21


class _Quantised(Compressing):
    dtype: ClassVar[torch.dtype]
    counts_steps = False

    @staticmethod
    @abstractmethod
    def levels(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``step`` and ``lowest`` for blocks with these minima and maxima."""

    def on_dense(self, bucket: dist.GradBucket) -> Work[None]:
        return self.start(self._average, bucket.buffer())

    def _average(self, t: Tensor) -> None:
        """Take the segments through each stage in turn, so that a CPU encodes one while another is on the network."""
        segments = [t] if self.comm.context.group.all_on_gpus else t.split(_SEGMENT_ELEMENTS)
        for _ in zip(*map(self._stages, segments), strict=True):
            pass

    def _stages(self, t: Tensor) -> Iterator[None]:
        size = self.comm.world_size
        packed = self.encode(t, size)
        self.count(packed.nbytes)
        wait = self.start_exchange(packed, [1] * size)
        yield
        self.average(wait(), packed)
        wait = self.start_exchange(packed, [1] * size)
        yield
        self.decode(wait(), t)

    @classmethod
    def encode(cls, t: Tensor, size: int) -> Tensor:
        """Return the packed blocks of ``t``, padded with zeros to an equal share for each of ``size`` ranks."""
        share, width = -(-len(t) // (size * BLOCK)), cls.dtype.itemsize
        packed = t.new_empty(size, share, _HEADER_BYTES + BLOCK * width, dtype=torch.uint8)
        if not kernels.launch("elementwise.encode", size * share * BLOCK, t, packed, len(t), width):
            rows = packed.flatten(0, 1)
            for span, scratch in _tiles(rows):
                values = t[span.start * BLOCK : span.stop * BLOCK]
                if len(values) < scratch.numel():
                    values = torch.nn.functional.pad(values, (0, scratch.numel() - len(values)))
                cls._pack(values.view_as(scratch), rows[span], scratch)
        return packed

    @classmethod
    def average(cls, arrived: Tensor, packed: Tensor) -> None:
        """Average the ranks' versions of this rank's share, and write a copy for each rank to ``packed``."""
        size, share = arrived.shape[:2]
        if not kernels.launch("elementwise.average", share * BLOCK, arrived, packed, size, cls.dtype.itemsize):
            for (span, mean), (_, scratch) in zip(_tiles(packed[0]), _tiles(packed[0]), strict=True):
                step = cls._unpack(arrived[0, span], mean)
                mean.mul_(step / size)
                for rows in arrived[1:, span]:
                    step = cls._unpack(rows, scratch)
                    mean.addcmul_(scratch, step / size)
                cls._pack(mean, packed[0, span], scratch)
            packed[1:] = packed[0]

    @classmethod
    def decode(cls, packed: Tensor, t: Tensor) -> None:
        if not kernels.launch("elementwise.decode", len(t), t, packed, len(t), cls.dtype.itemsize):
            rows = packed.flatten(0, 1)
            for span, scratch in _tiles(rows):
                step, values = cls._unpack(rows[span], scratch), t[span.start * BLOCK : span.stop * BLOCK]
                if len(values) == scratch.numel():
                    torch.mul(scratch, step, out=values.view_as(scratch))
                else:
                    values.copy_(scratch.mul_(step).view(-1)[: len(values)])

    @classmethod
    def _pack(cls, blocks: Tensor, rows: Tensor, scratch: Tensor) -> None:
        step, lowest = cls.levels(blocks.amin(1, keepdim=True).float(), blocks.amax(1, keepdim=True).float())
        rows[:, :_HEADER_BYTES].view(torch.float32).copy_(torch.cat([step, lowest], 1))
        values = torch.div(blocks, step, out=scratch)
        if cls.dtype is torch.uint8:  # Convert through int16, since torch's float-to-byte conversion is not vectorised.
            values = values.round_().sub_(lowest).clamp_(0, 255).short()
        rows[:, _HEADER_BYTES:].view(cls.dtype).copy_(values)

    @classmethod
    def _unpack(cls, rows: Tensor, out: Tensor) -> Tensor:
        """Write the blocks to ``out`` in units of their steps, and return those steps."""
        header = rows[:, :_HEADER_BYTES].view(torch.float32)
        out.copy_(rows[:, _HEADER_BYTES:].view(cls.dtype))
        if cls.dtype is torch.uint8:
            out.add_(header[:, 1:])
        return header[:, :1]


def _tiles(rows: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yield spans of packed blocks, each with a float32 scratch buffer."""
    height = min(_CPU_TILE * torch.get_num_threads(), len(rows)) if rows.is_cpu else len(rows)
    scratch = rows.new_empty(height, BLOCK, dtype=torch.float32)
    for start in range(0, len(rows), height):
        yield slice(start, start + height), scratch[: len(rows) - start]


class Half(_Quantised):
    """Sends float16, scaled by a power of 2 for each block, so that no block overflows or underflows."""

    dtype = torch.float16

    @staticmethod
    def levels(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        power = (torch.maximum(-low, high).view(torch.int32) & 0x7F800000).view(torch.float32)
        return (power * 2.0**-14).clamp(min=_TINY), torch.zeros_like(low)


class ByteGrad(_Quantised):
    """Sends 256 levels between a block's minimum and maximum.

    As in Bagua, levels are multiples of the step, so 0 stays 0.
    """

    dtype = torch.uint8

    @staticmethod
    def levels(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        # The second bound keeps a level's number exact in float32, even if the values are nearly equal.
        step = torch.maximum(high / 255 - low / 255, torch.maximum(-low, high) * 2.0**-20).clamp(min=_TINY)
        return step, (high / step).round() - 255
