"""The tables, the verdict and the plot of ``commlayer bench ddp``."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from commlayer.bench import plot, report
from commlayer.bench.comparison import differ
from commlayer.bench.results import BASELINE, EXACT, Run, Step
from commlayer.tables import aligned, counted, printable

#: Each backend's job, by its label. A job's first row is its baseline.
Jobs = dict[str, list[Step]]


def summary(runs: Sequence[Run[Step]]) -> Iterator[str]:
    by_workload: dict[object, Jobs] = collections.defaultdict(dict)
    for name, steps in report.by_job(runs).items():
        yield from ("", *_table(name, steps))
        by_workload[steps[0].world_size, steps[0].parameters, steps[0].batch_size][name] = steps
    for jobs in by_workload.values():
        yield from ("", *_verdict(runs, jobs))


def _table(name: str, steps: Sequence[Step]) -> Iterator[str]:
    first, rows = steps[0], [["algorithm", "step, ms", "spread", "speed-up", "sent, MB", "share"]]
    yield (
        f"# {name}, {counted(first.world_size, 'rank')} on {printable(first.device)}: {first.parameters:,} parameters, "
        f"batch {first.batch_size} a rank"
    )
    for step in steps:
        spread = "-" if step.step_low_ms is None else f"{(step.spread[1] - step.spread[0]) / step.step_ms:.0%}"
        sent = "-" if step.bytes_sent is None else f"{step.bytes_sent / 1e6:.2f}"
        share = "-" if step.bytes_sent is None or not first.bytes_sent else f"{step.bytes_sent / first.bytes_sent:.3f}"
        rows.append([printable(step.algorithm), f"{step.step_ms:.1f}", spread, f"{step.speed_up:.2f}", sent, share])
    yield from aligned(rows, left=1)


def _verdict(runs: Sequence[Run[Step]], jobs: Jobs) -> Iterator[str]:
    """Name the fastest choice. An algorithm changes the training, so it must also beat the best exact gradients."""
    choices = {
        f"{name} with {printable(step.algorithm)}": step
        for name, (baseline, *steps) in jobs.items()
        for step in steps
        if _beats(step, baseline)
    }
    faster = sorted(choices, key=lambda name: choices[name].step_ms)
    if not faster:
        yield f"Nothing is faster than {BASELINE} beyond the noise."
        return
    best, exact = faster[0], next((name for name in faster if choices[name].algorithm == EXACT), None)
    if exact is not None and not _beats(choices[best], choices[exact]):
        best = exact
    chosen = choices[best]
    ties = [name for name in faster if name != best and not differ(choices[name], chosen)]
    yield f"{best} is fastest, at {chosen.speed_up:.2f} times the speed of {BASELINE}{report.tied_with(ties)}."
    if chosen.algorithm != EXACT:
        other = f"{exact} has {choices[exact].speed_up:.2f}" if exact else f"nothing beats {BASELINE}"
        yield f"That algorithm changes the training, so check your accuracy. With exact gradients, {other}."
    yield "To use it, put this in commlayer.toml. A script that was written for torch's DDP also needs --redirect."
    yield from report.settings(runs, chosen)
    if chosen.algorithm != EXACT:
        yield f"algorithm = {json.dumps(chosen.algorithm)}"


def _beats(one: Step, other: Step) -> bool:
    return one.step_ms < other.step_ms and differ(one, other)


def write_plot(runs: Sequence[Run[Step]], path: Path) -> None:
    """Draw bars for the time and the bytes of each algorithm, with a colour for each backend."""
    jobs = report.by_job(runs)
    names = list(dict.fromkeys(step.algorithm for steps in jobs.values() for step in steps))

    def draw(figure: Any) -> None:
        (times, sizes), height, bars = figure.subplots(1, 2, sharey=True), 0.8 / len(jobs), {}
        for index, (name, steps) in enumerate(jobs.items()):
            for step in steps:
                # Every job's baseline runs on torch's own library, and not on the job's backend.
                series, colour = (BASELINE, "0.6") if step.algorithm == BASELINE else (name, f"C{index}")
                place = names.index(step.algorithm) - 0.4 + (index + 0.5) * height
                spread = [[abs(end - step.step_ms)] for end in step.spread]
                bars[series] = times.barh(place, step.step_ms, height, color=colour, xerr=spread)
                sizes.barh(place, (step.bytes_sent or 0) / 1e6, height, color=colour)
        labels = list(map(printable, names))
        times.set(yticks=range(len(names)), yticklabels=labels, ylim=(len(names) - 0.5, -0.5), xlabel="a step, ms")
        sizes.set(xlabel="sent by a rank in a step, MB")
        figure.legend(bars.values(), bars, loc="outside upper center", ncols=min(len(bars), 6), frameon=False)

    plot.write_figure(path, (8, 4), draw)
