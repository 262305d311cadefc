"""The mistakes that ``commlayer port --check`` finds. A check reports nothing where it is unsure."""

from __future__ import annotations

from collections.abc import Iterator

from commlayer.port.checks import bagua, buffers, ranks
from commlayer.port.checks.reach import Reach
from commlayer.port.finding import Finding
from commlayer.port.script import Script
from commlayer.port.values import Values


def findings(values: Values) -> Iterator[Finding]:
    scripts = [Script(source, values) for source in values.project.sources]
    for check in (ranks.check, buffers.check, bagua.check):
        yield from check(scripts)
    yield from Reach(scripts).check()
