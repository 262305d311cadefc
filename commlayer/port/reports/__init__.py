"""Finds what is left for the user to do.

The reports read the ported code and know nothing of the edits, so a second run reports the same lines as the first.
"""

from __future__ import annotations

from collections.abc import Iterator

from commlayer.port.finding import Finding, found
from commlayer.port.reports import gates, gpus, horovod, libraries, startup, wrappers
from commlayer.port.survey import Survey


def findings(survey: Survey) -> Iterator[Finding]:
    for target in survey.targets.values():
        for report in (startup.report, libraries.report, horovod.report, wrappers.report, gpus.report):
            yield from found(survey.project, "", report(target))
    yield from found(survey.project, "", gates.report(survey))
