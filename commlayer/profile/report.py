"""The table and the verdict that a profile ends with."""

from __future__ import annotations

from collections.abc import Iterator

from commlayer.profile.results import Calls, Profile
from commlayer.tables import aligned, counted, size_text
from commlayer.watch.reports import named

_MOST_ROWS = 20


def text(profile: Profile) -> str:
    ranks = counted(profile.world_size, "rank")
    heading = f"Profile of {profile.seconds:,.1f} s on {profile.backend}, {ranks} on {profile.device}"
    if not profile.calls:
        return f"{heading}: no call was made."
    rows = [["call", "count", "mean size", "bytes", "transfer, s", "waiting, s"]]
    for calls in profile.calls[:_MOST_ROWS]:
        rows.append([label(calls, profile.world_size), *_totals([calls], size_text(calls.bytes / calls.count))])
    if rest := profile.calls[_MOST_ROWS:]:
        rows.append([f"{len(rest)} other kinds", *_totals(rest)])
    rows.append(["all", *_totals(profile.calls)])
    return "\n".join([heading, "", *aligned(rows, left=1), "", *_verdict(profile)])


def label(calls: Calls, world_size: int) -> str:
    details = [calls.dtype, calls.op]
    if calls.uneven:
        details.append("uneven")
    if calls.ranks != world_size and calls.name != "send":
        details.append(counted(calls.ranks, "rank"))
    return f"{calls.name}({', '.join(filter(None, details))})"


def _totals(kinds: list[Calls], mean_size: str = "") -> list[str]:
    count, nbytes, transfer, wait = (
        sum(getattr(each, name) for each in kinds) for name in ("count", "bytes", "transfer_seconds", "wait_seconds")
    )
    return [f"{count:,}", mean_size, size_text(nbytes), f"{transfer:.3f}", f"{wait:.3f}"]


def _verdict(profile: Profile) -> Iterator[str]:
    def share(seconds: float) -> str:
        return f"{min(seconds / profile.seconds, 1):.0%}"

    transfer = sum(each.transfer_seconds * each.ranks for each in profile.calls) / profile.world_size
    yield f"A rank spent {share(transfer)} of the run in transfer, some of which may overlap its computation."
    waits = [wait for rank, wait in enumerate(profile.wait_seconds) if rank not in profile.stragglers]
    waited, place = share(sum(waits) / len(waits)), f", most at {profile.line}" if profile.line else ""
    if profile.world_size == 1:
        return
    if not profile.stragglers:
        yield f"No rank is late more than the others. A rank waited {waited} of the run, on average."
    elif len(profile.stragglers) == 1:
        yield f"{named(profile.stragglers)} is the straggler: the others waited {waited} of the run for it{place}"
    else:
        yield f"{named(profile.stragglers)} are stragglers: the others waited {waited} of the run for them{place}"
