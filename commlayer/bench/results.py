"""A run's results, and their files. docs/benchmarking.md has the format."""

from __future__ import annotations

import csv
import dataclasses
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypeVar

from commlayer.errors import ConfigError, first_line

_VERSION = 1
#: Two values of `Step.algorithm`: the row that the others are compared with, and commlayer's with the same gradients.
BASELINE, EXACT = "torch's DDP", "gradient_allreduce"
Row = TypeVar("Row", default="Result")


@dataclass(frozen=True)
class Result:
    backend: str
    collective: str
    dtype: str
    op: str
    world_size: int
    size_bytes: int
    time_us: float
    algbw_gbps: float
    busbw_gbps: float
    wrong: int
    device: str = "cpu"
    count: int | None = None
    #: The quartiles of the rounds' times. `time_us` is their median.
    time_low_us: float | None = None
    time_high_us: float | None = None
    rounds: int | None = None
    calls_per_round: int | None = None
    bare_time_us: float | None = None

    @property
    def time(self) -> float:
        return self.time_us

    @property
    def spread(self) -> tuple[float, float]:
        return self.time_low_us or self.time_us, self.time_high_us or self.time_us


@dataclass(frozen=True)
class Step:
    """A row of ``bench ddp``."""

    backend: str
    algorithm: str
    world_size: int
    device: str
    parameters: int
    batch_size: int
    #: The steps in a round.
    steps: int
    #: The median of the rounds' means, on the slowest rank.
    step_ms: float
    #: The baseline's time over this one's, in the same job.
    speed_up: float
    #: The bytes that one rank sends in one step, assuming a ring all-reduce. None for a library's own engine.
    bytes_sent: int | None = None
    #: The quartiles of the rounds.
    step_low_ms: float | None = None
    step_high_ms: float | None = None

    @property
    def time(self) -> float:
        return self.step_ms

    @property
    def spread(self) -> tuple[float, float]:
        return self.step_low_ms or self.step_ms, self.step_high_ms or self.step_ms


@dataclass(frozen=True)
class Replayed:
    """A row of ``bench --replay``: what all of a profile's calls of one kind would spend in transfer."""

    backend: str
    device: str
    world_size: int
    call: str
    count: int
    size_bytes: int
    seconds: float


@dataclass
class Run(Generic[Row]):
    machine: dict[str, Any]
    results: list[Row] = field(default_factory=list)
    #: Why a backend did not finish, by its name.
    failures: dict[str, str] = field(default_factory=dict)
    #: The file that the run was read from, if any.
    name: str = ""


def kind_of(row: object) -> type[Any]:
    """Tell the class of a row in JSON by a field that it alone has."""
    if isinstance(row, dict) and "algorithm" in row:
        return Step
    return Replayed if isinstance(row, dict) and "call" in row else Result


def write_json(run: Run[Any], path: Path) -> None:
    rows = [dataclasses.asdict(result) for result in run.results]
    content = {"version": _VERSION, "machine": run.machine, "results": rows, "failures": run.failures}
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_csv(runs: Iterable[Run[Any]], path: Path) -> None:
    """Write the results as CSV. Runs that were read from files get a last column with the file's name."""
    rows = [
        dataclasses.asdict(result) | ({"file": run.name} if run.name else {}) for run in runs for result in run.results
    ]
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        writer.writerows(map(_escaped, row.values()) for row in rows)


def read_json(path: Path) -> Run[Any]:
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or not isinstance(content.get("results"), list):
            raise ValueError("it has no list of results")
        if content.get("version", _VERSION) != _VERSION:
            raise ConfigError(f"{path} has format version {content['version']!r}. Upgrade commlayer to read it.")
        kind = kind_of(next(iter(content["results"]), None))
        results = [_row(kind, row, number) for number, row in enumerate(content["results"], 1)]
        return Run(dict(content.get("machine") or {}), results, dict(content.get("failures") or {}), str(path))
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{path} is not what commlayer bench --json writes: {first_line(error)}.") from None


def _row(kind: type[Any], row: object, number: int) -> Any:
    values = {}
    for column in dataclasses.fields(kind):
        value = row.get(column.name) if isinstance(row, dict) else None
        value = "none" if value is None and column.name == "op" else value
        if value is None and column.default is not dataclasses.MISSING:
            continue
        if column.type == "str":
            is_right = isinstance(value, str)
        else:
            may_be_zero = column.name in ("wrong", "algbw_gbps", "busbw_gbps", "bytes_sent") or kind is Replayed
            is_right = (
                isinstance(value, int | float) and math.isfinite(value) and (value > 0 or (may_be_zero and not value))
            )
        if not is_right:
            raise ValueError(f"result {number} has no valid {column.name}")
        values[column.name] = value
    return kind(**values)


def _escaped(value: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
