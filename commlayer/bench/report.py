"""The text that a run prints: a row for each case as it ends, then the tables across backends."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from commlayer.bench.comparison import Comparison, differ, printable, topic_of
from commlayer.bench.results import Result, Run
from commlayer.bench.sizes import size_text

# Up to #wrong these are nccl-tests' columns, with the collective before them.
_COLUMNS = "{:<15}{:>12}{:>12}{:>11}{:>6}{:>12}{:>8}{:>8}{:>7}{:>8}"
_BARE_COLUMNS = "{:>12}{:>10}"


def heading(backend: str, library: str, world_size: int, *, bare: bool) -> str:
    names = _COLUMNS.format("#", "size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong", "spread")
    units = _COLUMNS.format("#", "(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "", "")
    if bare:
        names, units = names + _BARE_COLUMNS.format("bare", "speed-up"), units + _BARE_COLUMNS.format("(us)", "")
    return f"# {backend}, world size {world_size}: {library}\n{names}\n{units.rstrip()}"


def row(result: Result) -> str:
    low, high = result.spread
    case = result.collective, result.size_bytes, result.count, result.dtype, result.op
    figures = f"{result.time_us:.1f}", f"{result.algbw_gbps:.2f}", f"{result.busbw_gbps:.2f}", result.wrong
    line = _COLUMNS.format(*case, *figures, f"{(high - low) / result.time_us:.0%}")
    if result.bare_time_us is not None:
        line += _BARE_COLUMNS.format(f"{result.bare_time_us:.1f}", f"{result.bare_time_us / result.time_us:.2f}")
    return line


def summary(comparison: Comparison) -> str:
    sections = [[_machine(run) for run in comparison.runs]]
    if comparison.tables:
        sections[0].append("Times are in us. * marks the fastest, ~ one within the noise of it, ! wrong elements.")
    sections += [[str(topic), *_table(table)] for topic, table in comparison.tables.items()]
    sections += [list(part(comparison)) for part in (_changes, _problems, _advice)]
    return "\n\n".join("\n".join(section) for section in sections if section)


def _machine(run: Run) -> str:
    facts = [f"{key} {run.machine[key]}" for key in ("cpu", "cores", "gpus", "hosts", "torch") if run.machine.get(key)]
    return printable(f"{run.name or 'Machine'}: {', '.join(facts) or 'machine unknown'}")


def _table(table: dict[str, dict[int, Result]]) -> list[str]:
    lines = [["size", *(f"{label}  " for label in table)]]
    for size in sorted({size for series in table.values() for size in series}):
        results = [series.get(size) for series in table.values()]
        best = min((result for result in results if result and not result.wrong), key=_time, default=None)
        lines.append([size_text(size), *(f"{r.time_us:,.1f} {_mark(r, best)}" if r else "-  " for r in results)])
    return _aligned(lines)


def _time(result: Result) -> float:
    return result.time_us


def _mark(result: Result, best: Result | None) -> str:
    if result.wrong or best is None:
        return "!"
    return "*" if result is best else " " if differ(result, best) else "~"


def _aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*lines, strict=True)]
    return ["".join(map(str.rjust, line, widths)).rstrip() for line in lines]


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


def _problems(comparison: Comparison) -> Iterator[str]:
    for run in comparison.runs:
        where = f" in {run.name}" if run.name else ""
        for backend in dict.fromkeys(result.backend for result in run.results if result.wrong):
            wrong = sum(result.wrong for result in run.results if result.backend == backend)
            yield printable(f"{backend} gave {wrong:,} wrong elements{where}.")
        yield from (printable(f"{backend} failed{where}: {reason}") for backend, reason in run.failures.items())


def _advice(comparison: Comparison) -> Iterator[str]:
    if (winner := comparison.winner()) is None:
        return
    if winner.others:
        others = ", ".join(f"{label} {ratio:.2f}" for label, ratio in winner.others.items())
        yield f"{winner.label} is fastest overall. The others' times over its own, as geometric means: {others}."
    yield (
        "To use it, put this in commlayer.toml:"
        if winner.others
        else f"To use {winner.label}, put this in commlayer.toml:"
    )
    if comparison.devices_differ:
        yield f"device = {json.dumps(winner.example.device)}"
    yield f"backend = {json.dumps(winner.example.backend)}"
