"""The files that a command is asked to write."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commlayer.bench import plot, results
from commlayer.bench.comparison import Comparison
from commlayer.bench.results import Run
from commlayer.errors import ConfigError


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    csv: Path | None = None
    plot: Path | None = None

    def require_possible(self, topics: int, inputs: Iterable[Path] = ()) -> None:
        """Refuse output paths that would fail or overwrite an input, before any time is spent on measuring."""
        taken = {path.resolve() for path in inputs}
        for flag, path in (("--json", self.json), ("--csv", self.csv), ("--plot", self.plot)):
            if path is None:
                continue
            if path.resolve() in taken:
                raise ConfigError(f"{flag} is {path}, which this command also reads or writes. Give it another name.")
            if not _is_writable(path):
                raise ConfigError(f"{flag} is {path}, which cannot be written. Name a file in a folder that exists.")
            taken.add(path.resolve())
        if self.plot is not None:
            plot.require_possible(self.plot, topics)

    def write(self, comparison: Comparison) -> None:
        """Write the files, unless there are no results: an earlier run's files should then stay."""
        if comparison.tables:
            self._write(comparison.runs, lambda path: plot.write_plot(comparison, path))

    def write_steps(self, run: Run[Any], draw: Callable[[Any], None]) -> None:
        if run.results:
            self._write([run], lambda path: plot.write_figure(path, (8, 4), draw))

    def _write(self, runs: Sequence[Run[Any]], draw: Callable[[Path], None]) -> None:
        writers: list[tuple[Path | None, Callable[[Path], None]]] = [
            (self.json, lambda path: results.write_json(runs[0], path)),
            (self.csv, lambda path: results.write_csv(runs, path)),
            (self.plot, draw),
        ]
        for path, write in writers:
            try:
                if path is not None:
                    write(path)
            except OSError as error:
                raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None


def _is_writable(path: Path) -> bool:
    try:
        return not path.is_dir() and path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)
    except OSError:
        return False
