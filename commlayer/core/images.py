"""Reductions that a library lacks, as one of its own on an image of the values in another dtype.

A float's bits, with the magnitude of a negative one inverted, order as the floats do. The NaNs then lie at both ends.
Shifting all by the number of NaNs of one sign wraps those round to the other end, where they win a max or a min. The
map is one to one, so the result is exact.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from commlayer import kernels
from commlayer.backend import ReduceOp
from commlayer.core.operands import SIGNED

_CPU_BLOCK = 2**17


class Image(NamedTuple):
    #: The dtype that the library reduces.
    carrier: torch.dtype
    #: The integer type of the values' bits. It is None if the image is a plain conversion.
    bits: torch.dtype | None = None
    #: The bits to invert in a value whose sign bit is set, and the number to add then.
    inverted: int = 0
    shift: int = 0

    def encode(self, t: Tensor, out: Tensor) -> None:
        """Write the image of ``t`` to ``out``, which may be the same memory."""
        if self.bits is None:
            out.copy_(t)
        elif not kernels.launch(
            "elementwise.order_bits", len(t), t.view(self.bits), out, len(t), self.inverted, 0, self.shift
        ):
            for values, image in _blocks(t.view(self.bits), out):
                image.copy_(self._inverted(values).add_(self.shift))

    def decode(self, image: Tensor, out: Tensor) -> None:
        if self.bits is None:
            out.copy_(image)
        elif not kernels.launch(
            "elementwise.order_bits", len(out), image, out.view(self.bits), len(out), self.inverted, self.shift, 0
        ):
            for values, ordered in _blocks(out.view(self.bits), image):
                values.copy_(self._inverted(ordered.to(self.bits).sub(self.shift)))

    def _inverted(self, bits: Tensor) -> Tensor:
        return (bits >> (8 * bits.element_size() - 1)).bitwise_and_(self.inverted).bitwise_xor_(bits)


def ordering(dtype: torch.dtype, op: ReduceOp, carrier: torch.dtype) -> Image:
    """Return the image for a max or min of floats or of unsigned integers."""
    bits = SIGNED[dtype.itemsize]
    if not dtype.is_floating_point:
        return Image(carrier, bits, 0, torch.iinfo(bits).min)
    nans = 2 ** round(-math.log2(torch.finfo(dtype).eps)) - 1
    return Image(carrier, bits, torch.iinfo(bits).max, -nans if op is ReduceOp.MAX else nans)


def _blocks(a: Tensor, b: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """On the CPU, a block stays in cache through all its passes."""
    size = _CPU_BLOCK * torch.get_num_threads() if a.is_cpu else len(a)
    return zip(a.split(size), b.split(size), strict=True)
