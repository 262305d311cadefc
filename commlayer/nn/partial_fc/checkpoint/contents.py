"""What a checkpoint holds, whichever layout its files have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from commlayer.errors import CheckpointError, first_line

WEIGHT = "weight"


@dataclass(frozen=True)
class Part:
    """The file with the classes from ``start`` up to ``stop``."""

    file: str
    start: int
    stop: int


@dataclass(frozen=True)
class Scalar:
    """Optimizer state that is one number. ``dtype`` is None unless it is a tensor."""

    value: float
    dtype: str | None


@dataclass(frozen=True)
class OptimizerState:
    #: The class in ``torch.optim`` whose state this is, else the optimizer's own. None if there is no state yet.
    kind: str | None
    #: The keys of the state that has a row for each class.
    rows: list[str] = field(default_factory=list)
    scalars: dict[str, Scalar] = field(default_factory=dict)


@dataclass(frozen=True)
class Contents:
    id: str
    num_classes: int
    embedding_size: int
    shards: list[Part]
    optimizer: OptimizerState | None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever error its parser raises."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. Restore it, or load an earlier checkpoint.") from None
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(
            f"{path} is truncated, damaged or not part of a head's checkpoint ({cause}). "
            "Restore it, or load an earlier checkpoint."
        ) from error
