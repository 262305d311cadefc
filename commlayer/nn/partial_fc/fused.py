"""One shard's part of the softmax on a GPU, in Triton kernels. `softmax` has the torch form.

Cosines are bounded, so their exponentials need no running maximum, and bfloat16 has the range to hold them. The
forward product's epilogue stores the exponentials and their sums. The softmax's division is one factor for each
sample, which goes into the small matrices, so only the two backward products read the exponentials again.

float16 lacks that range, so it serves the forward product alone. Triton would multiply float32 as TF32, so cuBLAS makes
that product, and the kernel runs only its epilogue.
"""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from commlayer import kernels
from commlayer.errors import first_line
from commlayer.nn.partial_fc.centres import Selection, lengths_of, select, tile_rows
from commlayer.nn.partial_fc.memory import Kept
from commlayer.nn.partial_fc.softmax import LN_2, UNSHIFTED, Options, Sums, TiledSoftmax, Weights

#: A program's block of samples, classes and dimensions in the forward product. These were the fastest on an H200.
_SAMPLES, _CLASSES, _DIMENSIONS = 128, 128, 64
#: The samples in a block where a kernel only passes over a tile.
_SAMPLES_IN_A_PASS = 32
#: Tensor cores need the dimensions padded to a multiple of this.
_ALIGNMENT = 16
#: The elements in a program's rows, where a kernel passes over the centres.
_ROW_ELEMENTS = 2048

_failed: set[torch.device] = set()


def covers(weight: Tensor, units: Tensor, selection: Selection, options: Options) -> bool:
    """Return whether the kernels can compute this step."""
    if not (weight.is_cuda and weight.is_contiguous() and selection.size and len(units)) or weight.device in _failed:
        return False
    if selection.sub_centers > 1 or options.change is not None or options.scale / LN_2 > UNSHIFTED:
        return False
    if options.dtype is not units.dtype and units.dtype is torch.float64:
        return False
    kind = selection.rows is not None, options.smooths, options.threshold is not None
    return _works(weight.device, weight.dtype, weight.shape[1], options.dtype, *kind)


class FusedSoftmax:
    """The forward and backward pass of one step, with `TiledSoftmax`'s methods.

    A tile's exponentials are ``[samples, classes]``, and its classes are padded to whole blocks. One buffer holds a
    tile's unit centres, and then their gradient.
    """

    def __init__(self, weight: Tensor, units: Tensor, selection: Selection, options: Options) -> None:
        self._weight, self._selection, self._options = weight, selection, options
        (batch, size), dtype = units.shape, options.dtype
        self._rows, self._width = _padded(selection.size, _CLASSES), _padded(size, _ALIGNMENT)
        self._units = units if size == self._width else torch.nn.functional.pad(units, (0, self._width - size))
        self._unit = options.scale / LN_2
        self._samples = torch.mul(self._units, self._unit, out=torch.empty_like(self._units, dtype=dtype))
        self._wide_range = torch.bfloat16 if dtype is torch.float16 else dtype
        # A single tile need not gather its centres twice. Below this batch, that would take more memory than logits do.
        fits = batch > size and self._rows * (batch + self._width) * dtype.itemsize <= options.budget
        self._size = _padded(_blocks(tile_rows(units, 1), 1 if dtype.itemsize == 2 else 4), _CLASSES)
        self._size = self._rows if fits and dtype is torch.bfloat16 else min(self._size, self._rows)
        self._kept = Kept(weight, self._rows, batch, self._wide_range, self._size, options.budget)
        self._centres: Tensor | None = None

    def sums(self) -> Sums:
        centres, highest, totals = self._buffer(), [], []
        for span in self._spans():
            rounded = self._unit_rows(centres, span, self._options.dtype)
            _, sums = self._exponentials(rounded, span, self._kept.tile(span))
            highest.append(sums[:, 0].amax(0))
            totals.append(sums[:, 1:].sum(0))
        if len(totals) == 1 and self._kept.tile(span) is not None and self._options.dtype is self._wide_range:
            self._centres = centres
        total = functools.reduce(torch.add, totals)
        logits = total[1] * LN_2 if self._options.smooths else None
        return Sums(total[0].log(), functools.reduce(torch.maximum, highest) / self._unit, logits)

    def gradients(
        self, log_total: Tensor, weights: Weights, smoothing: Tensor | None, *, of_units: bool, of_rows: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        kept, held, self._centres = self._kept.taken(), self._centres, None
        buffer, grad_units = self._buffer() if held is None else held, None
        grad_rows = kept.gradient()[: self._selection.size] if of_rows else None
        # Only a sample that has no other class has a total below the bound, and its reciprocal could overflow.
        inverse_totals = log_total.clamp(min=-self._options.scale - 1).neg_().exp_()
        shares = weights.shared(inverse_totals if smoothing is None else torch.ones_like(inverse_totals))[:, None]
        weighted = torch.mul(self._units, shares, out=torch.empty_like(self._units, dtype=self._wide_range))
        for span in self._spans():
            memory, centres = kept.tile(span), held
            if memory is None:
                tile, _ = self._exponentials(centres := self._unit_rows(buffer, span, self._options.dtype), span, None)
            else:
                tile = memory.view(len(self._units), -1)
            if centres is None or centres.dtype is not self._wide_range:
                centres = self._unit_rows(buffer, span, self._wide_range)
            if smoothing is not None:
                programs = _blocks(len(tile), _SAMPLES_IN_A_PASS) * tile.shape[1] // _CLASSES
                arguments = inverse_totals, smoothing, *tile.shape, _SAMPLES_IN_A_PASS, _CLASSES
                kernels.run("softmax.smooth", programs, tile, *arguments)
            if of_units:
                pulled = (
                    torch.mm(tile, centres, out_dtype=torch.float32) if tile.itemsize == 2 else torch.mm(tile, centres)
                )
                grad_units = pulled if grad_units is None else grad_units.add_(pulled)
            if grad_rows is not None:
                torch.mm(tile.T, weighted, out=centres)
                self._over_rows("softmax.through_norm", centres, span, grad_rows, weights.factor)
        if grad_units is not None:
            grad_units = grad_units.mul_(shares).mul_(weights.factor)[:, : self._weight.shape[1]]
        return grad_units, grad_rows

    def _spans(self) -> Iterator[slice]:
        return (slice(start, min(start + self._size, self._rows)) for start in range(0, self._rows, self._size))

    def _buffer(self) -> Tensor:
        return self._units.new_empty(self._size, self._width, dtype=self._wide_range)

    def _unit_rows(self, buffer: Tensor, span: slice, dtype: torch.dtype) -> Tensor:
        self._over_rows("softmax.unit_rows", centres := buffer[: span.stop - span.start].view(dtype), span)
        return centres

    def _over_rows(self, kernel: str, centres: Tensor, span: slice, *arguments: Any) -> None:
        """Launch a kernel in which a program holds some whole rows."""
        block = 1 << (self._width - 1).bit_length()
        rows, warps = max(_ROW_ELEMENTS // block, 1), min(max(block // 512, 4), 16)
        selected = self._weight, self._selection.rows, span.start, self._selection.size
        shape = self._weight.shape[1], self._width, rows, block
        kernels.run(kernel, len(centres) // rows, centres, *selected, *arguments, *shape, num_warps=warps)

    def _exponentials(self, centres: Tensor, span: slice, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return a tile's exponentials, in ``memory`` if given, and the sums of each block of classes."""
        shape, options, is_fused = (len(self._units), len(centres)), self._options, centres.itemsize == 2
        tile = centres.new_empty(shape, dtype=self._wide_range) if memory is None else memory.view(shape)
        sums = self._units.new_empty(len(centres) // _CLASSES, 2 + options.smooths, len(tile))
        if not is_fused:
            torch.mm(self._samples, centres.T, out=tile)
        block = _SAMPLES if is_fused else _SAMPLES_IN_A_PASS, _CLASSES, math.gcd(_DIMENSIONS, self._width)
        kernels.run(
            "softmax.exponentials",
            len(sums) * _blocks(len(tile), block[0]),
            *(tile, self._samples, centres, self._selection.positions, sums, span.start, self._selection.size, *shape),
            None if options.threshold is None else options.threshold * self._unit,
            *(options.smooths, self._width, *block),
            num_warps=4,
            num_stages=3,
        )
        return tile, sums


def _blocks(count: int, block: int) -> int:
    return -(-count // block)


def _padded(count: int, block: int) -> int:
    return _blocks(count, block) * block


@functools.cache
def _works(device: torch.device, stored: torch.dtype, size: int, dtype: torch.dtype, *kind: bool) -> bool:
    """Compile the kernels for one kind of step, and compare them with the torch path. If they fail, say so."""
    if dtype.itemsize == 2 and torch.cuda.get_device_capability(device) < (8, 0):  # It has no bfloat16.
        return False
    try:
        if _agrees_with_torch(device, stored, size, dtype, *kind):
            return True
        problem = "they give other results than torch's operations"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton is missing, or cannot compile, as on a host without a C compiler.
        problem = first_line(error)
    _failed.add(device)
    logging.getLogger("commlayer").warning(
        f"PartialFC cannot use its Triton kernels on {device} ({problem}), so torch's slower operations replace them."
    )
    return False


@torch.inference_mode(False)  # The torch path uses autograd for some options.
@torch.no_grad()
def _agrees_with_torch(device: torch.device, stored: torch.dtype, size: int, dtype: torch.dtype, *kind: bool) -> bool:
    samples, smooths, filters = kind
    generator, wide = torch.Generator().manual_seed(0), torch.promote_types(stored, torch.float32)
    classes, batch = _CLASSES + 22, 40
    # The cosines of sign vectors are 2 / size apart. A threshold halfway between two of them is safe from rounding.
    signs = torch.randint(2, (classes, size), generator=generator, device="cpu") * 2 - 1
    threshold = 1 - (size // 20 * 2 + 1) / size if filters else None
    weight, priority = signs.to(device, stored), torch.rand(classes + 1, generator=generator, device="cpu").to(device)
    units = weight[:batch].to(wide) / lengths_of(weight[:batch].to(wide))
    count = classes - 9 if samples else classes
    selection = select(torch.arange(batch, device=device) * 5, range(classes), 1, count, lambda: priority)
    shares = torch.linspace(-1, 1, batch, dtype=wide, device=device)
    weights, smoothing = Weights(shares[-1] * 3, shares), shares.abs() / classes if smooths else None

    def results(path: type[TiledSoftmax | FusedSoftmax], dtype: torch.dtype) -> list[Tensor]:
        softmax = path(weight, units, selection, Options(4, dtype, math.inf, None, threshold, smooths))
        sums = softmax.sums()
        gradients = softmax.gradients(sums.log_sum_exp + 1, weights, smoothing, of_units=True, of_rows=True)
        return [t.to(wide) for t in (*sums, *gradients) if t is not None]

    pairs = zip(results(FusedSoftmax, dtype), results(TiledSoftmax, wide), strict=True)
    return all((ours - exact).norm() <= 0.05 * exact.norm() + 1e-3 for ours, exact in pairs)
