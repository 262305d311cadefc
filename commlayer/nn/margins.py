"""Margins for a softmax over cosines."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from commlayer.core import streams

#: AdaFace's epsilon, which keeps a norm, a deviation and an angle away from their limits.
_EPSILON = 1e-3
#: How far from 1 the norm of a normalised embedding may be, in bfloat16.
_UNIT_TOLERANCE = 0.01
#: Only the cosines 1 and -1 have a smaller sine, even in float64.
_ZERO_SINE = 1e-10

#: A margin's values, and their derivatives in the cosines.
Sloped = tuple[Tensor, Tensor | float]


@dataclass(frozen=True)
class Margin(ABC):
    """A fixed margin.

    It lowers the cosine of each sample's own class, and the logits are ``scale`` times the cosines.
    """

    scale: float = 64.0

    def __post_init__(self) -> None:
        _check_scale(self)

    @abstractmethod
    def __call__(self, cosine: Tensor) -> Tensor:
        """Apply the margin to the cosines between samples and their own classes. The scale is not applied."""


class _ClosedForm(Margin):
    """A margin that knows its derivative, which saves a small head a fifth of its operations."""

    def __call__(self, cosine: Tensor) -> Tensor:
        return self.with_slope(cosine)[0]

    @abstractmethod
    def with_slope(self, cosine: Tensor) -> Sloped: ...


def closed_form(margin: Margin | AdaptiveMargin, cosine: Tensor) -> Sloped | None:
    """Apply a built-in margin without autograd. Return None for any other, and for one that holds a tensor."""
    if type(margin).__call__ is not _ClosedForm.__call__ or any(isinstance(v, Tensor) for v in vars(margin).values()):
        return None
    assert isinstance(margin, _ClosedForm)
    return margin.with_slope(cosine)


@dataclass(frozen=True)
class CosFace(_ClosedForm):
    """``cos θ - margin``."""

    margin: float = 0.4

    def with_slope(self, cosine: Tensor) -> Sloped:
        return cosine - self.margin, 1.0


@dataclass(frozen=True)
class ArcFace(_ClosedForm):
    """``cos(θ + margin)``.

    Past ``θ = π - margin`` that would rise again, so there it is ``cos θ - margin * sin(margin)``. ``straight_through``
    selects insightface's form: ``cos(θ + margin)`` everywhere, with derivative 1 in the cosine.
    """

    margin: float = 0.5
    straight_through: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_angle(self, self.margin)

    def with_slope(self, cosine: Tensor) -> Sloped:
        shifted, slope = _turned(cosine, 1, self.margin, self.straight_through)
        if not isinstance(slope, Tensor):
            return shifted, slope
        is_past = cosine < math.cos(math.pi - self.margin)
        lowered = torch.where(is_past, cosine - self.margin * math.sin(self.margin), shifted)
        return lowered, slope.masked_fill_(is_past, 1)


@dataclass(frozen=True)
class CombinedMargin(_ClosedForm):
    """``cos(m1 * θ + m2) - m3``. ``straight_through`` selects insightface's gradient: derivative 1 in the cosine."""

    m1: float = 1.0
    m2: float = 0.0
    m3: float = 0.0
    straight_through: bool = False

    def with_slope(self, cosine: Tensor) -> Sloped:
        turned, slope = _turned(cosine, self.m1, self.m2, self.straight_through)
        return turned - self.m3, slope


class AdaptiveMargin(torch.nn.Module, ABC):
    """A margin that may use the embeddings' norms, keep state, have parameters, and change other classes' cosines.

    Its methods get one entry for each sample of the global batch, the same on every rank.
    """

    #: Set this to False to save a small collective. A cosine is then 0 if another rank holds the sample's class.
    needs_all_cosines = True

    def __init__(self, scale: float = 64.0) -> None:
        super().__init__()
        self.scale = scale
        _check_scale(self)

    def update(self, cosine: Tensor, norm: Tensor) -> None:
        """Update the running state. The head calls this first in each training step, without gradients."""

    @abstractmethod
    def forward(self, cosine: Tensor, norm: Tensor) -> Tensor:
        """Apply the margin, elementwise, to the cosines between samples and their own classes.

        Do not apply the scale.
        """

    def others(self, cosine: Tensor) -> Callable[[Tensor], Tensor] | None:
        """Return an elementwise function that changes the other classes' cosines, or None.

        The function gets tiles of ``[classes, samples]``. The backward pass calls it again, so it must hold a copy of
        any state, and draw no random numbers.
        """
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follow a cast only to float32 or wider. In 16 bits, a running mean would stop short of its target."""

        def wide(t: Tensor) -> Tensor:
            cast = fn(t)
            return t.to(cast.device) if cast.is_floating_point() and cast.itemsize < min(t.itemsize, 4) else cast

        return super()._apply(wide, recurse)  # type: ignore[no-untyped-call]


Margin.register(AdaptiveMargin)  # type: ignore[type-abstract]


class AdaFace(AdaptiveMargin):
    """``cos(θ - margin * q) - margin * (1 + q)``, where a sample's quality ``q`` follows from its embedding's norm.

    ``q`` is ``h`` times the norm's z-score under the running mean and deviation, clamped to [-1, 1]. It passes no
    gradient. ``momentum`` is a new batch's weight in the running statistics.
    """

    needs_all_cosines = False
    norm_mean: Tensor
    norm_std: Tensor
    _has_seen_lengths = False

    def __init__(self, scale: float = 64.0, margin: float = 0.4, h: float = 0.333, momentum: float = 0.01) -> None:
        super().__init__(scale)
        _check_angle(self, margin)
        if not 0 <= momentum <= 1:
            raise ValueError(f"AdaFace: momentum is {momentum}, but is a new batch's weight, from 0 to 1.")
        self.margin, self.h, self.momentum = margin, h, momentum
        self.register_buffer("norm_mean", torch.tensor(20.0, dtype=torch.float32))
        self.register_buffer("norm_std", torch.tensor(100.0, dtype=torch.float32))

    def extra_repr(self) -> str:
        return f"scale={self.scale}, margin={self.margin}, h={self.h}, momentum={self.momentum}"

    def update(self, cosine: Tensor, norm: Tensor) -> None:
        # Reading the norms waits for the GPU, so this check ends with the first batch that passes it.
        if not self._has_seen_lengths and len(norm) > 1 and not streams.is_capturing() and norm.isfinite().all():
            if ((norm - 1).abs() < _UNIT_TOLERANCE).all():
                raise ValueError(
                    "AdaFace takes a sample's quality from its embedding's norm, but every embedding has norm 1. Pass "
                    "them as they are before normalising. If the backbone returns (embeddings, norms), as the AdaFace "
                    "authors' does, pass embeddings * norms."
                )
            self._has_seen_lengths = True
        norm = norm.clamp(_EPSILON, 100).where(norm.isfinite(), torch.nan)
        _move(self.norm_mean, norm.mean(), self.momentum)
        if len(norm) > 1:
            _move(self.norm_std, norm.std(), self.momentum)

    def forward(self, cosine: Tensor, norm: Tensor) -> Tensor:
        distance = (norm.detach().clamp(_EPSILON, 100) - self.norm_mean) / (self.norm_std + _EPSILON)
        quality = (distance * self.h).clamp(-1, 1)
        angle = (_angle(cosine) - self.margin * quality).clamp(_EPSILON, math.pi - _EPSILON)
        return angle.cos() - self.margin * (1 + quality)


class CurricularFace(AdaptiveMargin):
    """`ArcFace`, where another class's cosine ``c`` becomes ``c * (t + c)`` if it is above ``cos(θ + margin)``.

    ``t`` starts at 0, and each step moves it by 0.01 toward the batch's mean cosine with the own classes.
    """

    t: Tensor

    def __init__(self, scale: float = 64.0, margin: float = 0.5) -> None:
        super().__init__(scale)
        _check_angle(self, margin)
        self.margin = margin
        self.register_buffer("t", torch.tensor(0.0, dtype=torch.float32))

    def extra_repr(self) -> str:
        return f"scale={self.scale}, margin={self.margin}"

    def update(self, cosine: Tensor, norm: Tensor) -> None:
        _move(self.t, cosine.mean(), 0.01)

    def forward(self, cosine: Tensor, norm: Tensor) -> Tensor:
        return ArcFace(self.scale, self.margin)(cosine)

    def others(self, cosine: Tensor) -> Callable[[Tensor], Tensor]:
        bar, t = torch.cos(_angle(cosine) + self.margin), self.t.clone()
        return lambda others: torch.where(others > bar, others * (t + others), others)


def _move(state: Tensor, target: Tensor, share: float) -> None:
    """Move ``state`` toward ``target``, unless the batch was empty or has overflowed."""
    state.copy_(torch.where(target.isfinite(), state + share * (target - state), state))


def _check_scale(margin: Margin | AdaptiveMargin) -> None:
    if not 0 < margin.scale < math.inf:
        raise ValueError(f"{type(margin).__name__}: scale is {margin.scale}, but must be above 0. 64 is usual.")


def _check_angle(margin: object, angle: float) -> None:
    if not 0 <= angle < math.pi:
        name = type(margin).__name__
        raise ValueError(f"{name}: margin is {angle}, but is an angle in radians, below π. 0.5 is usual.")


def described(margin: Margin | AdaptiveMargin) -> str:
    """Describe a margin, for comparing ranks. A ``repr`` would not do, since it may show an address or a GPU index."""

    def shown(value: object) -> str:
        if isinstance(value, Tensor) and not value.is_meta:
            value = value.tolist()
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, bool | str | None):
            return repr(value)
        return f"{float(value):.15g}" if isinstance(value, Real) else type(value).__name__

    of_a_module = vars(torch.nn.Module()) if isinstance(margin, AdaptiveMargin) else ()
    values = ", ".join(f"{name} = {shown(value)}" for name, value in vars(margin).items() if name not in of_a_module)
    return f"{type(margin).__name__}({values})"


def _turned(cosine: Tensor, factor: float, shift: float, straight_through: bool) -> Sloped:
    """Return ``cos(factor * θ + shift)`` and its derivative, which like `_angle`'s is 0 at 1 and -1."""
    angle = _angle(cosine)
    turned = (angle if factor == 1 else angle * factor) + shift
    if straight_through:
        return turned.cos().detach() + (cosine - cosine.detach()), 1.0
    slope = turned.sin() / torch.threshold_(angle.sin(), _ZERO_SINE, math.inf)
    return turned.cos(), slope if factor == 1 else slope * factor


def _angle(cosine: Tensor) -> Tensor:
    """Return acos, with derivative 0 instead of infinity at 1 and -1, where the cosine's own gradient vanishes."""
    if not cosine.requires_grad:
        return cosine.clamp(-1, 1).acos()
    inside = cosine.abs() < 1
    return cosine.where(inside, 0).acos().where(inside, cosine.detach().clamp(-1, 1).acos())
