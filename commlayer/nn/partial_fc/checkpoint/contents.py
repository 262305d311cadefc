"""What a checkpoint holds, whichever layout its files have."""

from __future__ import annotations

from dataclasses import dataclass, field

from commlayer.core import pickles

WEIGHT = "weight"


@pickles.plain
@dataclass(frozen=True)
class Part:
    """One file, which holds the classes from ``start`` up to ``stop``."""

    file: str
    start: int
    stop: int
    #: None in a layout without checksums.
    crc32: str | None = None


@pickles.plain
@dataclass(frozen=True)
class MarginState:
    """The file that holds the margin's state dict. ``kind`` is the margin's class name."""

    kind: str
    file: str
    crc32: str


@pickles.plain
@dataclass(frozen=True)
class Scalar:
    """Optimizer state that is one number. ``dtype`` is None unless it is a tensor."""

    value: float
    dtype: str | None


@pickles.plain
@dataclass(frozen=True)
class OptimizerState:
    #: The name of the ``torch.optim`` base class, or else of the optimizer's own class. None if there is no state yet.
    kind: str | None
    #: The keys of the state that has a row for each class.
    rows: list[str] = field(default_factory=list)
    scalars: dict[str, Scalar] = field(default_factory=dict)


@pickles.plain
@dataclass(frozen=True)
class Contents:
    id: str
    num_classes: int
    embedding_size: int
    shards: list[Part]
    optimizer: OptimizerState | None
    sub_centers: int = 1
    margin: MarginState | None = None
