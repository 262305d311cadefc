"""A profile, and its JSON file. docs/profiling.md has the format."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commlayer.errors import ConfigError, first_line

_VERSION = 1


@dataclass
class Calls:
    """The totals of one kind of call, whose sizes lie within a factor of two."""

    name: str
    dtype: str
    op: str
    uneven: bool
    #: The number of ranks that take part.
    ranks: int
    count: int = 0
    tensors: int = 0
    #: The input of the rank that has the most.
    bytes: int = 0
    #: The time of the rank that spent the least in each call, which came last and so did not wait.
    transfer_seconds: float = 0.0
    #: What the other ranks spent beyond that, as a mean over them.
    wait_seconds: float = 0.0
    #: The last rank's time since its previous call, up to `LONGEST_GAP_SECONDS` for each call.
    gap_seconds: float = 0.0
    #: What the last rank's training thread computed during calls that ran in the background.
    overlap_seconds: float = 0.0


LONGEST_GAP_SECONDS = 0.01


@dataclass
class Profile:
    backend: str
    device: str
    world_size: int
    seconds: float
    calls: list[Calls]
    #: The time that each rank has waited.
    wait_seconds: list[float]
    #: The ranks that the others wait for, and the line where they wait most.
    stragglers: list[int]
    line: str

    def write(self, path: Path) -> None:
        path.write_text(json.dumps({"profile": _VERSION, **dataclasses.asdict(self)}, indent=1) + "\n", "utf-8")

    @classmethod
    def read(cls, path: Path) -> Profile:
        try:
            content = json.loads(path.read_bytes())
            if not isinstance(content, dict) or "profile" not in content:
                raise ValueError("it has no profile")
            if (version := content.pop("profile")) != _VERSION:
                raise ConfigError(f"{path} has format version {version!r}. Upgrade commlayer to read it.")
            profile = cls(**content)
            profile.calls = [_checked(Calls(**row)) for row in content["calls"]]
            _checked(profile)
            if not all(each.count and 0 < each.ranks <= profile.world_size for each in profile.calls):
                raise ValueError("a call has no count, or no valid ranks")
        except OSError as error:
            raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise ConfigError(f"{path} is not what commlayer profile --json writes: {first_line(error)}.") from None
        return profile


def _checked(part: Any) -> Any:
    for column in dataclasses.fields(part):
        value = getattr(part, column.name)
        kind: Any = {"str": str, "int": int, "float": (int, float)}.get(str(column.type), object)
        if not isinstance(value, kind) or (isinstance(value, int | float) and not 0 <= value < 2**63):
            raise ValueError(f"{column.name} is {str(value)[:40]}")
    return part
