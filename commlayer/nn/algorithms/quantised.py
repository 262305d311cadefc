"""``half`` and ``bytegrad``, which average a bucket in a narrow dtype, with a scale for each block of 1,024 values.

A block travels as bytes or halves that stand for ``(value + lowest) * step``, after a header with those two numbers.
Each rank averages a share of the blocks in float32, and sends the result to all.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import kernels
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.kernels import BLOCK
from commlayer.nn.algorithms.base import Compressing

_HEADER_BYTES = 8
_TINY = torch.finfo(torch.float32).tiny
#: The blocks that a CPU thread works on at a time, which stay in its cache.
_CPU_TILE = 256
_SEGMENT_BLOCKS = 2048


class Blocks:
    """Cuts a part of a bucket into blocks, with an equal share for each rank. A short block is padded with zeros."""

    def __init__(self, bounds: np.ndarray, size: int, device: torch.device) -> None:
        #: Block ``i`` holds the bucket's values from ``bounds[i]`` up to ``bounds[i + 1]``.
        self.bounds = np.pad(bounds, (0, -(len(bounds) - 1) % size), "edge")
        self.on_device = torch.from_numpy(self.bounds).to(device, non_blocking=True)
        self.size, self.count = size, len(self.bounds) - 1
        self._after_short = (np.flatnonzero(np.diff(self.bounds) < BLOCK) + 1).tolist()

    @staticmethod
    def bounds_of(sizes: Sequence[int]) -> np.ndarray:
        """Give each gradient blocks of its own, since a neighbour's larger values would round its own to 0.

        That also keeps apart the queries, keys and values of a fused attention matrix whose width is a multiple of 32,
        and makes the result independent of how DDP has cut its buckets.
        """
        cuts = [0, *itertools.accumulate(sizes)]
        return np.concatenate([*(np.arange(*pair, BLOCK) for pair in itertools.pairwise(cuts)), cuts[-1:]])

    def runs(self, t: Tensor, span: slice, tile: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Pair the parts of the bucket ``t`` that a span of blocks holds with their places in a tile."""
        start, stop, flat = span.start, span.start + len(tile), tile.view(-1)
        inner = self._after_short[bisect_right(self._after_short, start) : bisect_left(self._after_short, stop)]
        parts = [(t[self.bounds[a] : self.bounds[b]], a - start) for a, b in itertools.pairwise([start, *inner, stop])]
        return [(part, flat[row * BLOCK :][: len(part)]) for part, row in parts]


class _Quantised(Compressing):
    dtype: ClassVar[torch.dtype]
    counts_steps = False

    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        super().__init__(module, comm)
        self._segments: dict[tuple[object, ...], list[Blocks]] = {}

    @staticmethod
    @abstractmethod
    def levels(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``step`` and ``lowest`` for blocks with these minima and maxima."""

    def on_dense(self, bucket: dist.GradBucket) -> Work[None]:
        t, sizes = bucket.buffer(), [p.numel() for p in bucket.parameters()]
        if (key := (t.device, *sizes)) not in self._segments:
            bounds = Blocks.bounds_of(sizes)
            step = len(bounds) if self.comm.context.group.all_on_gpus else _SEGMENT_BLOCKS
            parts = [bounds[first : first + step + 1] for first in range(0, len(bounds) - 1, step)]
            self._segments[key] = [Blocks(part, self.comm.world_size, t.device) for part in parts]
        return self.start(self._average, t, self._segments[key])

    def _average(self, t: Tensor, segments: list[Blocks]) -> None:
        """Take the segments through each stage in turn, so that a CPU encodes one while another is on the network."""
        for _ in zip(*(self._stages(t, blocks) for blocks in segments), strict=True):
            pass

    def _stages(self, t: Tensor, blocks: Blocks) -> Iterator[None]:
        size = self.comm.world_size
        packed = self.encode(t, blocks)
        self.count(packed.nbytes)
        wait = self.start_exchange(packed, [1] * size)
        yield
        self.average(wait(), packed)
        wait = self.start_exchange(packed, [1] * size)
        yield
        self.decode(wait(), t, blocks)

    @classmethod
    def encode(cls, t: Tensor, blocks: Blocks) -> Tensor:
        """Return the packed blocks, with a row of them for each rank."""
        width = cls.dtype.itemsize
        packed = t.new_empty(blocks.size, blocks.count // blocks.size, _HEADER_BYTES + BLOCK * width, dtype=torch.uint8)
        if not kernels.launch("elementwise.encode", blocks.count * BLOCK, t, packed, blocks.on_device, width):
            rows = packed.flatten(0, 1)
            for span, scratch in _tiles(rows):
                runs = blocks.runs(t, span, scratch)
                if len(values := runs[0][0]) < scratch.numel():
                    values = scratch.zero_()
                    for part, place in runs:
                        place.copy_(part)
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
    def decode(cls, packed: Tensor, t: Tensor, blocks: Blocks) -> None:
        width = cls.dtype.itemsize
        if not kernels.launch("elementwise.decode", blocks.count * BLOCK, t, packed, blocks.on_device, width):
            rows = packed.flatten(0, 1)
            for span, scratch in _tiles(rows):
                step, runs = cls._unpack(rows[span], scratch), blocks.runs(t, span, scratch)
                if len(values := runs[0][0]) == scratch.numel():
                    torch.mul(scratch, step, out=values.view_as(scratch))
                else:
                    scratch.mul_(step)
                    for part, place in runs:
                        part.copy_(place)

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
