"""The kernels of `core.images` and `nn.algorithms.quantised`, which have their torch forms and explain them.

Each reads its input once and writes its output once. For float32 gradients under bytegrad, encoding moves 5 bytes for
each element and so does decoding, where a copy moves 8.
"""

# Triton takes a parameter's annotation for its type in the kernel, so only compile-time constants have one.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

_TINY = tl.constexpr(2.0**-126)
_HEADER_BYTES = tl.constexpr(8)


@triton.jit
def _offsets(BLOCK: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def order_bits(
    source, target, count, INVERTED: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, BLOCK: tl.constexpr
):
    """Subtract ``BEFORE``, invert bits of the negative values, and add ``AFTER``, all in the narrower of the types."""
    offsets = _offsets(BLOCK)
    bits = tl.load(source + offsets, offsets < count)
    if target.dtype.element_ty.primitive_bitwidth < source.dtype.element_ty.primitive_bitwidth:
        bits = bits.to(target.dtype.element_ty)
    bits -= tl.full((), BEFORE, bits.dtype)
    bits = tl.where(bits < 0, bits ^ tl.full((), INVERTED, bits.dtype), bits) + tl.full((), AFTER, bits.dtype)
    tl.store(target + offsets, bits.to(target.dtype.element_ty), offsets < count)


@triton.jit
def _row(packed, index, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Return the pointers to a packed block's two header fields, and to its values."""
    start = packed + index.to(tl.int64) * (_HEADER_BYTES + WIDTH * BLOCK)
    values = start + _HEADER_BYTES
    if WIDTH == 2:
        values = values.to(tl.pointer_type(tl.float16))
    return start.to(tl.pointer_type(tl.float32)), values + tl.arange(0, BLOCK)


@triton.jit
def _store_block(x, packed, index, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    header, values = _row(packed, index, WIDTH, BLOCK)
    low, high = tl.min(x), tl.max(x)
    largest = tl.maximum(-low, high)
    if WIDTH == 2:
        power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        step = tl.maximum(power * 2.0**-14, _TINY)
        lowest = tl.zeros_like(step)
        tl.store(values, (x / step).to(tl.float16))
    else:
        step = tl.maximum(tl.maximum(high / 255 - low / 255, largest * 2.0**-20), _TINY)
        lowest = tl.floor(high / step + 0.5) - 255
        tl.store(values, tl.minimum(tl.maximum(tl.floor(x / step + 0.5) - lowest, 0), 255).to(tl.uint8))
    tl.store(header, step + tl.sum(x * 0))  # The sum is NaN unless all values are finite. min and max drop a NaN.
    tl.store(header + 1, lowest)


@triton.jit
def _load_block(packed, index, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    header, values = _row(packed, index, WIDTH, BLOCK)
    return (tl.load(values).to(tl.float32) + tl.load(header + 1)) * tl.load(header)


@triton.jit
def _within(bounds, BLOCK: tl.constexpr):
    """Return the offsets of this program's block in the bucket, and which of them belong to it."""
    offsets = tl.load(bounds + tl.program_id(0)) + tl.arange(0, BLOCK)
    return offsets, offsets < tl.load(bounds + tl.program_id(0) + 1)


@triton.jit
def encode(t, packed, bounds, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offsets, mask = _within(bounds, BLOCK)
    _store_block(tl.load(t + offsets, mask, 0).to(tl.float32), packed, tl.program_id(0), WIDTH, BLOCK)


@triton.jit
def average(arrived, packed, RANKS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Average the ranks' versions of a block, and write one copy of the result for each rank."""
    index, blocks = tl.program_id(0), tl.num_programs(0)
    mean = tl.zeros((BLOCK,), tl.float32)
    for rank in range(RANKS):
        mean += _load_block(arrived, rank * blocks + index, WIDTH, BLOCK) / RANKS
    for rank in range(RANKS):
        _store_block(mean, packed, rank * blocks + index, WIDTH, BLOCK)


@triton.jit
def decode(t, packed, bounds, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    offsets, mask = _within(bounds, BLOCK)
    values = _load_block(packed, tl.program_id(0), WIDTH, BLOCK)
    tl.store(t + offsets, values.to(t.dtype.element_ty), mask)
