"""Reports a hang in torch's own NCCL group, whose calls do not pass through commlayer.

torch counts the collectives that a rank has enqueued there. If this rank's count has stood for the whole timeout, and
a peer's is lower, that peer is late. torch's watchdog then ends the process, but names no rank.
"""

from __future__ import annotations

from commlayer.watch import exits, reports, stacks
from commlayer.watch.monitor import Monitor
from commlayer.watch.peers import Peers
from commlayer.watch.reports import Absence

_STACKS_ASKED = 16


async def report_late_ranks(peers: Peers, monitor: Monitor, count: int) -> None:
    answers = await peers.ask(monitor.peers, monitor.group.name)
    # Ask a silent rank again, since one that is merely busy may hold the GIL for a while.
    answers |= await peers.ask([rank for rank, each in answers.items() if each is Absence.SILENT], monitor.group.name)
    counts = {rank: each["torch_count"] for rank, each in answers.items() if not isinstance(each, Absence)}
    late = sorted(rank for rank, theirs in counts.items() if theirs is not None and theirs < count)
    causes = [f"{reports.named(late)} never arrived at it"] if late else []
    if silent := reports.silent(answers):
        causes.append(str(silent).rstrip("."))
    if causes and monitor.torch_count() == count:
        cause = (
            f"after {monitor.group.timeout.total_seconds():g} s, {'; '.join(causes)}. If a rank skips calls, check = "
            f"true shows where. If it is only slow, raise the timeout setting."
        )
        call = f"call #{count} of torch's process group"
        shown = stacks.show(await peers.stacks(late[:_STACKS_ASKED]))
        exits.print_report(f"commlayer.CommTimeoutError: {monitor.report(call, cause)}{shown}")
