"""Latency and bandwidth against size, with matplotlib."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from commlayer.bench.comparison import Comparison, Topic
from commlayer.bench.results import Result, Run
from commlayer.errors import ConfigError
from commlayer.tables import size_text

_ACROSS, _MOST_TOPICS = 4, 40
_MARKERS = "osD^vP<X>"
#: Labels come from users' files, so a dollar sign must not start a formula.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlesize": 9,
}


def require_possible(path: Path, topics: int) -> None:
    if path.suffix.lower() not in (".png", ".svg"):
        raise ConfigError(f"--plot is {path}, but must end in .png or .svg.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib. Run: pip install matplotlib")
    if topics > _MOST_TOPICS:
        raise ConfigError(
            f"--plot draws at most {_MOST_TOPICS} combinations of collective, dtype, op and number of ranks, "
            f"but these are {topics}. Choose fewer, or leave it out."
        )


def write_figure(path: Path, inches: tuple[float, float], draw: Callable[[Any], None]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):
        draw(figure := Figure(inches, layout="constrained"))
        figure.savefig(path, dpi=110, format=path.suffix[1:].lower())


def write_plot(runs: Sequence[Run], path: Path) -> None:
    comparison = Comparison(runs)
    labels = list(dict.fromkeys(label for table in comparison.tables.values() for label in table))
    looks = {label: {"color": f"C{i}", "marker": _MARKERS[i % len(_MARKERS)]} for i, label in enumerate(labels)}
    across = min(len(comparison.tables), _ACROSS)
    down = 2 * math.ceil(len(comparison.tables) / across)

    def draw(figure: Any) -> None:
        lines = {}
        for number, (topic, table) in enumerate(comparison.tables.items()):
            place = number // across * 2 * across + number % across + 1
            latency, bandwidth = (figure.add_subplot(down, across, place + offset) for offset in (0, across))
            for label, series in table.items():
                lines[label] = _draw(latency, bandwidth, [series[size] for size in sorted(series)], looks[label])
            _label(latency, bandwidth, topic)
        figure.legend(
            lines.values(), lines, loc="outside upper center", ncols=min(len(lines), 2 * across + 1), frameon=False
        )

    write_figure(path, (max(3.3 * across, 6), 2.6 * down + 0.4), draw)


def _draw(latency: Any, bandwidth: Any, results: list[Result], look: dict[str, str]) -> Any:
    sizes = [result.size_bytes for result in results]
    (line,) = latency.plot(sizes, [result.time_us for result in results], markersize=4, **look)
    low, high = zip(*(result.spread for result in results), strict=True)
    latency.fill_between(sizes, low, high, color=look["color"], alpha=0.2, linewidth=0)
    rates = [result.busbw_gbps if result.world_size > 1 else result.algbw_gbps for result in results]
    bandwidth.plot(sizes, rates, markersize=4, **look)
    return line


def _label(latency: Any, bandwidth: Any, topic: Topic) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    latency.set(title=str(topic), yscale="log", ylabel="time, µs")
    low, high = latency.get_ylim()
    latency.set_ylim(10 ** math.floor(math.log10(low)), 10 ** math.ceil(math.log10(high)))
    latency.yaxis.set(major_formatter=FuncFormatter(lambda time, _: f"{time:,.10g}"), minor_formatter=NullFormatter())
    bandwidth.set(xlabel="size, bytes", ylabel=f"{'bus' if topic.world_size > 1 else 'alg'}bw, GB/s", ylim=(0, None))
    for axes in (latency, bandwidth):
        axes.set_xscale("log", base=2)
        axes.xaxis.set(major_locator=LogLocator(2, numticks=6), major_formatter=FuncFormatter(_short_size))
        axes.grid(alpha=0.3)


def _short_size(size: float, _position: object) -> str:
    return size_text(size).replace(" ", "").rstrip("iB")
