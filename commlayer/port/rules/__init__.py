"""The rewrite rules. They may put a getter of the rank or device anywhere, since those work before ``init()`` too.

A rule makes an edit only if that keeps the meaning. It says nothing to the user: `reports` finds what it has left.
"""

from __future__ import annotations

from commlayer.port.rules import devices, flags, horovod, ranks, startup, wrappers
from commlayer.port.survey import Survey


def apply(survey: Survey) -> None:
    """Record each file's edits in its target. The order matters, since the first edit of a node wins."""
    for source, target in survey.targets.items():
        if source in survey.ported:
            for rule in (startup.port, wrappers.port, devices.port, ranks.port, flags.port):
                rule(target)
        horovod.port(target)
