"""Margins for a softmax over cosines."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

#: AdaFace's epsilon, which keeps a norm, a deviation and an angle away from their limits.
_EPSILON = 1e-3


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


@dataclass(frozen=True)
class CosFace(Margin):
    """``cos θ - margin``."""

    margin: float = 0.4

    def __call__(self, cosine: Tensor) -> Tensor:
        return cosine - self.margin


@dataclass(frozen=True)
class ArcFace(Margin):
    """``cos(θ + margin)``.

    Past ``θ = π - margin`` that would rise again, so there it is ``cos θ - margin * sin(margin)``. ``straight_through``
    selects insightface's form: ``cos(θ + margin)`` everywhere, with derivative 1 in the cosine.
    """

    margin: float = 0.5
    straight_through: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_angle(self, self.margin)

    def __call__(self, cosine: Tensor) -> Tensor:
        shifted = torch.cos(_angle(cosine) + self.margin)
        if self.straight_through:
            return shifted.detach() + (cosine - cosine.detach())
        return shifted.where(cosine >= math.cos(math.pi - self.margin), cosine - self.margin * math.sin(self.margin))


@dataclass(frozen=True)
class CombinedMargin(Margin):
    """``cos(m1 * θ + m2) - m3``."""

    m1: float = 1.0
    m2: float = 0.0
    m3: float = 0.0

    def __call__(self, cosine: Tensor) -> Tensor:
        return torch.cos(self.m1 * _angle(cosine) + self.m2) - self.m3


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


Margin.register(AdaptiveMargin)  # type: ignore[type-abstract]


class AdaFace(AdaptiveMargin):
    """``cos(θ - margin * q) - margin * (1 + q)``, where a sample's quality ``q`` follows from its embedding's norm.

    ``q`` is ``h`` times the norm's z-score under the running mean and deviation, clamped to [-1, 1]. It passes no
    gradient. ``momentum`` is a new batch's weight in the running statistics.
    """

    needs_all_cosines = False
    norm_mean: Tensor
    norm_std: Tensor

    def __init__(self, scale: float = 64.0, margin: float = 0.4, h: float = 0.333, momentum: float = 0.01) -> None:
        super().__init__(scale)
        _check_angle(self, margin)
        if not 0 <= momentum <= 1:
            raise ValueError(f"AdaFace: momentum is {momentum}, but is a new batch's weight, from 0 to 1.")
        self.margin, self.h, self.momentum = margin, h, momentum
        self.register_buffer("norm_mean", torch.tensor(20.0))
        self.register_buffer("norm_std", torch.tensor(100.0))

    def extra_repr(self) -> str:
        return f"scale={self.scale}, margin={self.margin}, h={self.h}, momentum={self.momentum}"

    def update(self, cosine: Tensor, norm: Tensor) -> None:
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
        self.register_buffer("t", torch.tensor(0.0))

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


def _angle(cosine: Tensor) -> Tensor:
    """Return acos, with derivative 0 instead of infinity at 1 and -1, where the cosine's own gradient vanishes."""
    inside = cosine.abs() < 1
    return cosine.where(inside, 0).acos().where(inside, cosine.detach().clamp(-1, 1).acos())
