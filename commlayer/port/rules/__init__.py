"""The rewrites. They may put a getter of the rank or device anywhere, since those work before ``init()`` too."""

from __future__ import annotations

from commlayer.port.edits import Edits
from commlayer.port.rules import branches, devices, flags, horovod, ranks, startup, unported, wrappers
from commlayer.port.rules.survey import Survey, Target
from commlayer.port.source import Source

__all__ = ["Survey", "edits_for"]

# A rule sees what the earlier ones have removed, in every file.
_RULES = (
    horovod.drop_branches,
    startup.port,
    branches.merge,
    horovod.port_calls,
    ranks.port,
    flags.port,
    wrappers.port,
    devices.port,
)


def edits_for(survey: Survey) -> dict[Source, Edits]:
    targets: list[Target] = list(survey.targets.values())
    for rule in _RULES:
        for target in targets:
            if survey.is_portable(target):
                rule(target)
    for target in targets:
        unported.report(target)
    return {target.source: target.edits for target in targets}
