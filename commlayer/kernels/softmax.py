"""The kernels of `nn.partial_fc.fused`, which explains them.

With float32 centres and bfloat16 products, `unit_rows` moves 6 bytes for each element of the selected centres, and
`through_norm` 10. `exponentials` writes 2 bytes for each logit, which the two backward products then read.
"""

# Triton takes a parameter's annotation for its type in the kernel, so only compile-time constants have one.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl

_ZERO_NORM = tl.constexpr(1e-12)


@triton.jit
def _widened(x):
    if x.dtype.primitive_bitwidth < 32:
        x = x.to(tl.float32)
    return x


@triton.jit
def _directions(weight, rows, places, inside, columns, SIZE: tl.constexpr):
    """Load some of the selected centres. Return them normalised, and the reciprocals of their norms."""
    if rows is not None:
        places = tl.load(rows + places, inside, 0)
    w = _widened(tl.load(weight + places * SIZE + columns, inside & (columns < SIZE), 0))
    norm = tl.sqrt(tl.sum(w * w, 1))[:, None]
    inverse = 1 / tl.where(norm < _ZERO_NORM, 1, norm)
    return w * inverse, inverse


@triton.jit(do_not_specialize=["start", "count"])
def unit_rows(
    units, weight, rows, start, count, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """Gather the selected centres from ``start`` on, normalise them and round them. The padding gets zeros."""
    at, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    directions, _ = _directions(weight, rows, start + at, start + at < count, columns, SIZE)
    tl.store(units + at * WIDTH + columns, directions, columns < WIDTH)


@triton.jit(do_not_specialize=["start", "count"])
def through_norm(
    pulls,
    weight,
    rows,
    start,
    count,
    gradient,
    factor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Turn the unit centres' gradient into the centres': drop its part along each, and divide by the norm."""
    at, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = start + at < count
    directions, inverse = _directions(weight, rows, start + at, inside, columns, SIZE)
    pull = _widened(tl.load(pulls + at * WIDTH + columns, columns < WIDTH, 0))
    across = (pull - directions * tl.sum(pull * directions, 1)[:, None]) * (inverse * tl.load(factor))
    tl.store(gradient + (start + at) * SIZE + columns, across, inside & (columns < SIZE))


@triton.jit
def _block(batch, M: tl.constexpr, N: tl.constexpr):
    """Return a program's samples, and the index and the classes of its block.

    Neighbouring programs share their classes, whose centres then come from the cache.
    """
    programs = tl.cdiv(batch, M)
    index = tl.program_id(0) // programs
    return tl.program_id(0) % programs * M + tl.arange(0, M), index, index * N + tl.arange(0, N)


@triton.jit(do_not_specialize=["start", "count", "batch"])
def exponentials(
    tile,
    samples,
    units,
    positions,
    sums,
    start,
    count,
    batch,
    stride,
    threshold,
    SMOOTHS: tl.constexpr,
    WIDTH: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
):
    """Store ``2 ** score`` in ``tile``, and 0 where a score has no gradient: at the own class, or above ``threshold``.

    The scores are ``samples @ units.T`` in a 16-bit tile. A wider tile holds them already. For each block of classes,
    ``sums`` gets rows with each sample's highest score, its sum of exponentials and, with ``SMOOTHS``, of scores.
    """
    at, index, classes = _block(batch, M, N)
    places, inside = tile + at.to(tl.int64)[:, None] * stride + classes[None, :], at < batch
    if tile.dtype.element_ty.primitive_bitwidth > 16:
        scores = tl.load(places, inside[:, None], 0)
    else:
        left = samples + tl.minimum(at, batch - 1).to(tl.int64)[:, None] * WIDTH + tl.arange(0, K)[None, :]
        right = units + classes.to(tl.int64)[None, :] * WIDTH + tl.arange(0, K)[:, None]
        scores = tl.zeros((M, N), tl.float32)
        for k in range(0, WIDTH, K):
            scores = tl.dot(tl.load(left + k), tl.load(right + k), scores)

    own = (tl.load(positions + at, inside, -1) - start).to(tl.int32)
    is_other = (classes[None, :] != own[:, None]) & (classes < count - start)[None, :]
    scores = tl.where(is_other, scores, -float("inf"))
    sums += index.to(tl.int64) * (2 + SMOOTHS) * batch + at
    tl.store(sums, tl.max(scores, 1), inside)
    if threshold is not None:
        is_filtered = scores > threshold
        scores = tl.where(is_filtered, 0, scores)
    powers = tl.exp2(scores)
    tl.store(sums + batch, tl.sum(powers, 1), inside)
    if SMOOTHS:
        tl.store(sums + 2 * batch, tl.sum(tl.where(is_other, scores, 0), 1), inside)
    if threshold is not None:
        powers = tl.where(is_filtered, 0, powers)
    tl.store(places, powers, inside[:, None])


@triton.jit(do_not_specialize=["batch"])
def smooth(tile, inverse_totals, smoothing, batch, stride, M: tl.constexpr, N: tl.constexpr):
    """Turn the exponentials into probabilities less ``smoothing``. Zeros stay, since they have no gradient."""
    at, _, classes = _block(batch, M, N)
    places, inside = tile + at.to(tl.int64)[:, None] * stride + classes[None, :], at < batch
    powers = _widened(tl.load(places, inside[:, None], 0))
    smoothed = powers * tl.load(inverse_totals + at, inside, 0)[:, None] - tl.load(smoothing + at, inside, 0)[:, None]
    tl.store(places, tl.where(powers != 0, smoothed, 0), inside[:, None])
