"""Sets the results of one or more runs side by side."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from commlayer.bench.results import Result, Run, Step
from commlayer.tables import counted, printable

#: A run's rounds vary less than separate runs do, so a difference below this factor always counts as noise.
LEAST_DIFFERENCE = 1.1


class Topic(NamedTuple):
    """The subject of one table, or of one pair of plots."""

    collective: str
    dtype: str
    op: str
    world_size: int

    def __str__(self) -> str:
        op = "" if self.op == "none" else f", {self.op}"
        return printable(f"{self.collective}, {self.dtype}{op}, {counted(self.world_size, 'rank')}")


class Comparison:
    """The results of some runs, as series. A series is a backend, labelled with its device or file where needed."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs = runs
        rows = [(run, result) for run in runs for result in run.results]
        devices_differ = len({result.device for _, result in rows}) > 1
        repeated = {case[0] for case, times in Counter(_case(result) for _, result in rows).items() if times > 1}
        #: The results by topic, series and size.
        self.tables: dict[Topic, dict[str, dict[int, Result]]] = defaultdict(lambda: defaultdict(dict))
        examples, unfit = {}, set()
        for run, result in rows:
            label = result.backend + (f" on {result.device}" if devices_differ else "")
            label = printable(label + (f" ({run.name})" if result.backend in repeated else ""))
            self.tables[topic_of(result)][label][result.size_bytes] = result
            examples[label] = result
            if result.wrong or result.backend in run.failures:
                unfit.add(label)
        #: A result of each series that can win. One that failed or had a wrong element cannot.
        self.candidates = {label: result for label, result in examples.items() if label not in unfit}

    def changes(self) -> Iterator[tuple[Run, Result, Run, Result]]:
        """Yield each result that repeats a case of an earlier run, together with that case's first result."""
        first: dict[object, tuple[Run, Result]] = {}
        for run in self.runs:
            for result in run.results:
                earlier = first.setdefault(_case(result), (run, result))
                if earlier[0] is not run:
                    yield *earlier, run, result

    def mean_times(self) -> dict[str, float]:
        """Return each candidate's geometric mean time, over the cases on two or more ranks that all of them have."""
        series: dict[str, dict[object, float]] = defaultdict(dict)
        for topic, table in self.tables.items():
            for label, results in table.items():
                if topic.world_size > 1 and label in self.candidates:
                    series[label] |= {(topic, size): result.time_us for size, result in results.items()}
        common = set.intersection(*map(set, series.values())) if series else set()
        if not common:
            return {}
        return {label: statistics.geometric_mean(own[case] for case in common) for label, own in series.items()}


def differ(one: Result | Step, other: Result | Step) -> bool:
    """Whether two times differ beyond the noise: the interquartile ranges of their rounds do not overlap."""
    faster, slower = sorted((one, other), key=lambda result: result.time)
    return faster.spread[1] < slower.spread[0] and slower.time >= LEAST_DIFFERENCE * faster.time


def topic_of(result: Result) -> Topic:
    return Topic(result.collective, result.dtype, result.op, result.world_size)


def _case(result: Result) -> tuple[str, str, Topic, int]:
    return result.backend, result.device, topic_of(result), result.size_bytes
