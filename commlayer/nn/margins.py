"""Margins for a softmax over cosines."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor


@dataclass(frozen=True)
class Margin(ABC):
    """The logits are ``scale`` times the cosines, after the margin has lowered each sample's own class's."""

    scale: float = 64.0

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise ValueError(f"{type(self).__name__}: scale is {self.scale}, but must be above 0. 64 is usual.")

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
    """``cos(θ + margin)``, and ``cos θ - margin * sin(margin)`` past ``θ = π - margin``, where that would rise again.

    ``straight_through`` is insightface's form: ``cos(θ + margin)`` everywhere, with derivative 1 in the cosine.
    """

    margin: float = 0.5
    straight_through: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.margin < math.pi:
            raise ValueError(f"ArcFace: margin is {self.margin}, but is an angle in radians, below π. 0.5 is usual.")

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


def described(margin: Margin) -> str:
    """Give text that is equal on two ranks if their margins are. A ``repr`` may show an address or a GPU's index."""

    def shown(value: object) -> str:
        if isinstance(value, Tensor) and not value.is_meta:
            value = value.tolist()
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(shown, value))}]"
        if isinstance(value, bool | str | None):
            return repr(value)
        return f"{float(value):.15g}" if isinstance(value, Real) else type(value).__name__

    values = ", ".join(f"{name} = {shown(value)}" for name, value in vars(margin).items())
    return f"{type(margin).__name__}({values})"


def _angle(cosine: Tensor) -> Tensor:
    """acos, with derivative 0 instead of infinity at 1 and -1, where the cosine's own gradient vanishes."""
    inside = cosine.abs() < 1
    return cosine.where(inside, 0).acos().where(inside, cosine.detach().clamp(-1, 1).acos())
