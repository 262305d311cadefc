"""The text that a run prints: a row for each case as it ends, then the tables across backends."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from commlayer.bench.comparison import LEAST_DIFFERENCE, Comparison, differ, topic_of
from commlayer.bench.results import Replayed, Result, Row, Run, Step
from commlayer.tables import aligned, printable, size_text

# After the collective's name, the columns up to #wrong are those of nccl-tests.
_COLUMNS = "{:<15}{:>12}{:>12}{:>11}{:>6}{:>12}{:>8}{:>8}{:>7}{:>8}"
_BARE_COLUMNS = "{:>12}{:>10}"


def heading(backend: str, library: str, world_size: int, *, bare: bool) -> str:
    names = _COLUMNS.format("#", "size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong", "spread")
    units = _COLUMNS.format("#", "(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "", "")
    if bare:
        names, units = names + _BARE_COLUMNS.format("bare", "speed-up"), units + _BARE_COLUMNS.format("(us)", "")
    return f"# {backend}, world size {world_size}: {library}\n{names}\n{units.rstrip()}"


def row(result: Result, *, bare: bool) -> str:
    low, high = result.spread
    case = result.collective, result.size_bytes, result.count, result.dtype, result.op
    figures = f"{result.time_us:.1f}", f"{result.algbw_gbps:.2f}", f"{result.busbw_gbps:.2f}", result.wrong
    line = _COLUMNS.format(*case, *figures, f"{(high - low) / result.time_us:.0%}")
    if result.bare_time_us is not None:
        return line + _BARE_COLUMNS.format(f"{result.bare_time_us:.1f}", f"{result.bare_time_us / result.time_us:.2f}")
    return line + _BARE_COLUMNS.format("-", "-") if bare else line


def summary(runs: Sequence[Run]) -> Iterator[str]:
    comparison = Comparison(runs)
    yield "Times are in us. * marks the fastest, ~ one within the noise of it, ! wrong elements."
    tables = [[str(topic), *_table(table)] for topic, table in comparison.tables.items()]
    for section in (*tables, list(_changes(comparison)), list(_wrong_elements(runs)), list(_advice(comparison))):
        if section:
            yield from ("", *section)


def machine_of(run: Run[Any]) -> str:
    facts = [f"{key} {run.machine[key]}" for key in ("cpu", "cores", "gpus", "hosts", "torch") if run.machine.get(key)]
    return printable(f"{run.name or 'Machine'}: {', '.join(facts) or 'machine unknown'}")


def failures_of(run: Run[Any]) -> list[str]:
    return [printable(f"{backend} failed{_where(run)}: {reason}") for backend, reason in run.failures.items()]


def by_job(runs: Sequence[Run[Row]]) -> dict[str, list[Row]]:
    """Return the rows of each backend's job, labelled with its file too if there are several."""
    jobs: dict[str, list[Any]] = {}
    for run in runs:
        rows: list[Any] = run.results
        for row in rows:
            jobs.setdefault(printable(f"{row.backend} ({run.name})" if len(runs) > 1 else row.backend), []).append(row)
    return jobs


def tied_with(others: Sequence[str]) -> str:
    return f", but within the noise of {' and '.join(others)}" if others else ""


def settings(runs: Sequence[Run[Any]], row: Result | Step | Replayed) -> Iterator[str]:
    """Yield the settings that choose a row's job. The device is left out if it is the default and the only one."""
    is_not_default = row.device == "cpu" and any(run.machine.get("gpus") for run in runs)
    if is_not_default or any(result.device != row.device for run in runs for result in run.results):
        yield f"device = {json.dumps(row.device)}"
    yield f"backend = {json.dumps(row.backend)}"


def _where(run: Run[Any]) -> str:
    return f" in {run.name}" if run.name else ""


def _table(table: dict[str, dict[int, Result]]) -> list[str]:
    lines = [["size", *(f"{label}  " for label in table)]]
    for size in sorted({size for series in table.values() for size in series}):
        results = [series.get(size) for series in table.values()]
        best = min((result for result in results if result and not result.wrong), key=lambda r: r.time, default=None)
        lines.append([size_text(size), *(f"{r.time_us:,.1f} {_mark(r, best)}" if r else "-  " for r in results)])
    return aligned(lines)


def _mark(result: Result, best: Result | None) -> str:
    if result.wrong or best is None:
        return "!"
    return "*" if result is best else " " if differ(result, best) else "~"


def _changes(comparison: Comparison) -> Iterator[str]:
    repeats = list(comparison.changes())
    changes = [repeat for repeat in repeats if differ(repeat[1], repeat[3])]
    if repeats:
        yield f"{len(changes)} of {len(repeats)} repeated cases differ beyond the noise."
    for first_run, first, run, result in changes:
        ratio = result.time_us / first.time_us
        yield printable(
            f"  {result.backend}, {topic_of(result)}, {size_text(result.size_bytes)}: {max(ratio, 1 / ratio):.2f} "
            f"times {'slower' if ratio > 1 else 'faster'} in {run.name} than in {first_run.name}"
        )


def _wrong_elements(runs: Sequence[Run]) -> Iterator[str]:
    for run in runs:
        for backend in dict.fromkeys(result.backend for result in run.results if result.wrong):
            wrong = sum(result.wrong for result in run.results if result.backend == backend)
            yield printable(f"{backend} gave {wrong:,} wrong elements{_where(run)}.")


def _advice(comparison: Comparison) -> Iterator[str]:
    if not comparison.candidates:
        return
    if not (means := comparison.mean_times()):
        yield "No backend is named the fastest: that takes a case on two or more ranks that all have in common."
        return
    best, *others = sorted(means, key=lambda label: (means[label], label))
    if others:
        ties = [label for label in others if means[label] < LEAST_DIFFERENCE * means[best]]
        verdict = f"{best} is fastest overall{tied_with(ties)}"
        ratios = ", ".join(f"{label} {means[label] / means[best]:.2f}" for label in others)
        yield f"{verdict}. The others' times over its own, as geometric means: {ratios}."
        if len({(result.backend, result.device) for run in comparison.runs for result in run.results}) == 1:
            return  # These are runs of one backend, so there is nothing to choose.
    yield f"To use {'it' if others else best}, put this in commlayer.toml:"
    yield from settings(comparison.runs, comparison.candidates[best])
