"""The table, the verdict and the plot of ``commlayer bench --replay``."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from commlayer.bench import plot, report
from commlayer.bench.comparison import LEAST_DIFFERENCE
from commlayer.bench.results import Replayed, Run
from commlayer.errors import ConfigError
from commlayer.tables import aligned, counted, printable, size_text

_MOST_ROWS = 12


def summary(runs: Sequence[Run[Replayed]]) -> Iterator[str]:
    series = report.by_job(runs)
    kinds = [[(row.call, row.count, row.size_bytes) for row in rows] for rows in series.values()]
    if kinds.count(kinds[0]) < len(kinds):
        raise ConfigError("These files replay different profiles, so their times cannot be compared.")
    totals = {name: sum(row.seconds for row in rows) for name, rows in series.items()}
    table = [["call", "count", "mean size", *series]]
    for rows in list(zip(*series.values(), strict=True))[:_MOST_ROWS]:
        call = printable(rows[0].call), f"{rows[0].count:,}", size_text(rows[0].size_bytes)
        table.append([*call, *(f"{row.seconds:.3f}" for row in rows)])
    if (rest := len(kinds[0]) - _MOST_ROWS) > 0:
        sums = (sum(row.seconds for row in rows[_MOST_ROWS:]) for rows in series.values())
        table.append([counted(rest, "other kind"), "", "", *(f"{seconds:.3f}" for seconds in sums)])
    table.append(["all", "", "", *(f"{total:.3f}" for total in totals.values())])
    yield from ("The seconds that the profile's calls would spend in transfer:", "", *aligned(table, left=1), "")
    best, *others = sorted(totals, key=totals.__getitem__)
    if others:
        ties = [name for name in others if totals[name] < LEAST_DIFFERENCE * totals[best]]
        savings = ", ".join(f"{totals[name] - totals[best]:.3f} s over {name}" for name in others)
        yield f"{best} is fastest{report.tied_with(ties)}. It would save {savings}."
    yield f"To use {best}, put this in commlayer.toml:"
    yield from report.settings(runs, series[best][0])


def write_plot(runs: Sequence[Run[Replayed]], path: Path) -> None:
    def draw(figure: Any) -> None:
        axes, series = figure.subplots(), report.by_job(runs)
        axes.barh(list(series), [sum(row.seconds for row in rows) for rows in series.values()])
        axes.set(xlabel="the profile's calls in transfer, s", ylim=(len(series) - 0.5, -0.5))

    plot.write_figure(path, (6, 3), draw)
