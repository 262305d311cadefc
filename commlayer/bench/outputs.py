"""The files that a command is asked to write."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commlayer.bench import plot, replay_report, report, results, training_report
from commlayer.bench.results import Replayed, Result, Run, Step
from commlayer.environment import is_writable
from commlayer.errors import ConfigError

#: For each kind of row, the functions that give the summary's lines and write the plot.
_PRESENTED: dict[type, tuple[Callable[..., Iterable[str]], Callable[..., None]]] = {
    Result: (report.summary, plot.write_plot),
    Step: (training_report.summary, training_report.write_plot),
    Replayed: (replay_report.summary, replay_report.write_plot),
}


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    csv: Path | None = None
    plot: Path | None = None
    #: The files that the command reads, and so must not overwrite.
    inputs: Sequence[Path] = ()

    def require_possible(self, topics: int) -> None:
        """Refuse output paths that would fail or overwrite an input, before any time is spent on measuring."""
        taken = {path.resolve() for path in self.inputs}
        for flag, path in (("--json", self.json), ("--csv", self.csv), ("--plot", self.plot)):
            if path is None:
                continue
            if path.resolve() in taken:
                raise ConfigError(f"{flag} is {path}, which this command also reads or writes. Give it another name.")
            if not is_writable(path):
                raise ConfigError(f"{flag} is {path}, which cannot be written. Name a file in a folder that exists.")
            taken.add(path.resolve())
        if self.plot is not None:
            plot.require_possible(self.plot, topics)

    def finish(self, runs: Sequence[Run[Any]]) -> None:
        """Write the files, and print the summary. Without results, an earlier run's files stay."""
        lines = [*map(report.machine_of, runs), *(line for run in runs for line in report.failures_of(run))]
        try:
            if kinds := {type(result) for run in runs for result in run.results}:
                if len(kinds) > 1:
                    raise ConfigError("These files come from different benchmarks. Compare each kind apart.")
                summary, draw = _PRESENTED[kinds.pop()]
                lines += summary(runs)
                self._write(runs, lambda path: draw(runs, path))
        finally:
            encoding = sys.stdout.encoding  # The encoding may lack some letters of a name in a file.
            print("\n".join(["", *lines]).encode(encoding, "replace").decode(encoding), flush=True)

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
