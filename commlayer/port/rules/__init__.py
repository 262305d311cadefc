"""The rewrite rules. They may put a getter of the rank or device anywhere, since those work before ``init()`` too."""

from __future__ import annotations

from commlayer.port.edits import Edits
from commlayer.port.rules import devices, flags, gates, gpus, horovod, ranks, startup, unported, wrappers
from commlayer.port.rules.survey import Survey
from commlayer.port.source import Source

__all__ = ["Survey", "edits_for"]


def edits_for(survey: Survey) -> dict[Source, Edits]:
    """Run all rules, and return each file's edits. A rule sees what earlier rules have removed, in every file."""
    everything = list(survey.targets.values())
    ported = [target for target in everything if target.source in survey.ported]
    for rule in (horovod.port_set_up, startup.port, ranks.port, flags.port):
        for target in ported:
            rule(target)
    wrappers.port(ported, everything)
    for target in ported:
        devices.port(target)
    for target in everything:
        horovod.port_imports(target)
        horovod.report(target)
        unported.report(target)
        if target.source in survey.distributed:
            gpus.report(target)
    gates.report(survey)
    return {target.source: target.edits for target in everything}
