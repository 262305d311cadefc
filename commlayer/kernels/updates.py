"""The kernels of `commlayer.optim`, which has their torch forms and explains them.

An update reads the gradient, and reads and writes the same rows of the weight and its state, once each. For SGD with
momentum that is 20 bytes for each float32 element, and for AdamW 28. All arithmetic is float32.
"""

# Triton takes a parameter's annotation for its type in the kernel, so only compile-time constants have one.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call"

import triton
import triton.language as tl


@triton.jit
def _mixed(bits):
    """Hash 32 bits, with the constants of MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _gradient(gradient, rows, count, skips, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Return a block of the gradient, its offsets in the weight, and the mask of what is to be updated."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if skips is not None:
        count = tl.where(tl.load(skips) == 0, count, 0)
    inside = places < count
    values = _load(gradient, places, inside)
    if scale is not None:
        values /= tl.load(scale)
    if rows is not None:
        places = tl.load(rows + places // WIDTH, inside, 0) * WIDTH + places % WIDTH
    return values, places, inside


@triton.jit
def _load(t, places, inside):
    return tl.load(t + places, inside, 0).to(tl.float32)


@triton.jit
def _store(t, places, inside, values, steps):
    """Store values. bfloat16 drops the low 16 bits, so noise is first added to them, which rounds stochastically."""
    if t.dtype.element_ty == tl.bfloat16:
        noise = _mixed(places.to(tl.uint32) + _mixed(tl.load(steps).to(tl.uint32))) >> 16
        rounded = ((values.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)
        values = tl.where(values == values, rounded, values)  # Noise could carry a NaN's bits over into a number.
    tl.store(t + places, values, inside)


@triton.jit
def sgd(
    weight,
    gradient,
    rows,
    count,
    skips,
    scale,
    steps,
    lr_tensor,
    lr,
    sign,
    decay,
    momenta,
    momentum,
    undamped,
    NESTEROV: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    g, places, inside = _gradient(gradient, rows, count, skips, scale, WIDTH, BLOCK)
    if lr_tensor is not None:
        lr = tl.load(lr_tensor).to(tl.float32)
    w = _load(weight, places, inside)
    g = sign * g + decay * w
    if momenta is not None:
        m = momentum * _load(momenta, places, inside) + undamped * g
        _store(momenta, places, inside, m, steps)
        g = g + momentum * m if NESTEROV else m
    _store(weight, places, inside, w - lr * g, steps)


@triton.jit
def _bias_correction(share, steps):
    """Return ``1 - beta ** (steps + 1)`` for ``share = 1 - beta``. float32 would lose three digits at first."""
    exponent = (tl.load(steps).to(tl.float64) + 1) * tl.log(1 - tl.cast(share, tl.float64))
    return (1 - tl.exp(exponent)).to(tl.float32)


@triton.jit
def adamw(
    weight,
    gradient,
    rows,
    count,
    skips,
    scale,
    steps,
    lr_tensor,
    lr,
    sign,
    decay,
    means,
    squares,
    peaks,
    mean_share,
    square_share,
    eps,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    g, places, inside = _gradient(gradient, rows, count, skips, scale, WIDTH, BLOCK)
    if lr_tensor is not None:
        lr = tl.load(lr_tensor).to(tl.float32)
    mean, square = _load(means, places, inside), _load(squares, places, inside)
    mean += mean_share * (sign * g - mean)
    square += square_share * (g * g - square)
    _store(means, places, inside, mean, steps)
    _store(squares, places, inside, square, steps)
    if peaks is not None:
        square = tl.maximum(_load(peaks, places, inside), square, tl.PropagateNan.ALL)
        _store(peaks, places, inside, square, steps)
    spread = tl.sqrt(square / _bias_correction(square_share, steps)) + eps
    w = _load(weight, places, inside) * (1 - lr * decay)
    _store(weight, places, inside, w - lr / _bias_correction(mean_share, steps) * mean / spread, steps)


@triton.jit
def rescale(t, factor, overflow, count, BLOCK: tl.constexpr):
    """Multiply ``t`` by ``factor``, and set ``overflow`` unless it is finite. A factor of 1 writes nothing."""
    places, by = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.load(factor).to(tl.float32)
    changes = places < tl.where(by != 1, count, 0)
    if overflow is None:
        values = _load(t, places, changes)
    else:
        values = _load(t, places, places < count)
        tl.store(overflow, 1, tl.sum(values * 0) != 0)
    tl.store(t + places, values * by, changes)
