"""Diagnoses a stalled call from the ranks' states, and writes the error. Ranks are numbered as in the whole job."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from commlayer import errors
from commlayer.errors import CommError, CommTimeoutError, MismatchError, PeerLostError
from commlayer.watch.flight_recorder import Snapshot
from commlayer.watch.signatures import SAME_CALLS

_WHY_SILENT = "as when a process is stopped or a host is cut off"
_SEE_ITS_OUTPUT = "Look for its error in the job's output."


class Absence(enum.Enum):
    """The reason why a rank did not send its state."""

    #: The connection was refused, so the process has ended.
    GONE = enum.auto()
    SILENT = enum.auto()


Answers = Mapping[int, Snapshot | Absence]


class Wait(NamedTuple):
    """A call that a rank is waiting in."""

    call: str
    #: The call's number in the flight recorder, if it is a collective.
    number: int | None
    #: The ranks that the call waits for.
    peers: tuple[int, ...]
    #: Whether any one of those ranks is enough, as in a receive from any rank.
    any_of: bool = False
    #: Whether the call is a message on a GPU, whose peer may have done its part and closed long before it runs.
    may_trail: bool = False


def named(ranks: Iterable[int], noun: str = "rank") -> str:
    """Write ``rank 2``, or ``ranks 0, 3-7``."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{noun}s {', '.join(parts)}" if len(ordered) > 1 else f"{noun} {', '.join(parts)}"


def lost(wait: Wait, answers: Answers) -> CommError | None:
    """Return the error for a peer that will never arrive, or an error that a peer has already diagnosed."""
    states = {rank: answer for rank, answer in answers.items() if not isinstance(answer, Absence)}
    for state in states.values():
        if state["diagnosis"] is not None:
            kind, cause = state["diagnosis"]
            error: CommError = getattr(errors, kind)(cause)
            return error
    if gone := [rank for rank, answer in answers.items() if answer is Absence.GONE]:
        return PeerLostError(f"{named(gone)} died. {_SEE_ITS_OUTPUT}")
    # Ignore a rank that made this call and finished it before closing.
    ended = {
        rank: state
        for rank, state in states.items()
        if not (state["finished"] and (wait.may_trail or _arrived(wait, state)))
    }
    if failed := [rank for rank, state in ended.items() if state["failed"]]:
        return PeerLostError(f"{named(failed)} gave up after an error. {_SEE_ITS_OUTPUT}")
    closed = [rank for rank, state in ended.items() if state["closed"]]
    if len(closed) >= (len(wait.peers) if wait.any_of else 1):
        return PeerLostError(f"{named(closed)} closed without making this call. {SAME_CALLS}")
    return None


def silent(answers: Answers) -> CommError | None:
    """Return the error for peers that do not answer, after a library has lost its connection."""
    ranks = [rank for rank, answer in answers.items() if answer is Absence.SILENT]
    return PeerLostError(f"{named(ranks)} gave no answer, {_WHY_SILENT}.") if ranks else None


def all_are_in_a_call(wait: Wait, answers: Answers) -> bool:
    """Return whether every peer is waiting in some call. Then nobody is late, and calls that differ are a deadlock."""
    return all(not isinstance(each, Absence) and (each["waiting"] or _arrived(wait, each)) for each in answers.values())


def late_ranks(wait: Wait, answers: Answers) -> dict[int, Snapshot]:
    """Return the ranks that answer, but have not reached the call."""
    return {rank: each for rank, each in answers.items() if not isinstance(each, Absence) and not _arrived(wait, each)}


def late(wait: Wait, mine: Snapshot, answers: Answers, seconds: float) -> CommTimeoutError:
    missed: dict[str, list[int]] = {}
    for rank, answer in late_ranks(wait, answers).items():
        number = answer["count"] + 1
        call = None if wait.number is None else _numbered(mine).get(number)
        where = "this call" if call is None else f"call #{number}, {call}"
        other = next(iter(answer["waiting"]), answer["elsewhere"])
        missed.setdefault(where if other is None else f"{where}, and waits in {other}", []).append(rank)
    causes = [f"{named(ranks)} never arrived at {where}" for where, ranks in missed.items()]
    if unheard := [rank for rank, answer in answers.items() if answer is Absence.SILENT]:
        causes.append(f"{named(unheard)} never arrived or answered, {_WHY_SILENT}")
    cause = "; ".join(causes) or "every rank is in this call, so the network is down or too slow, or the backend hangs"
    return CommTimeoutError(
        f"after {seconds:g} s, {cause}. If a rank skips calls, check = true shows where. If it is only slow, raise "
        "the timeout setting."
    )


def difference(states: Mapping[int, Snapshot], *, final: bool = False) -> MismatchError | None:
    """Return an error that shows the first call on which ranks differ.

    With ``final``, the ranks have made all their calls, so a missing call is a difference too.
    """
    logs = {rank: _numbered(state) for rank, state in sorted(states.items())}
    for number in sorted({number for log in logs.values() for number in log}):
        calls = {rank: log[number] for rank, log in logs.items() if number in log}
        if final:
            calls |= {rank: "no such call" for rank, state in states.items() if state["count"] < number}
        if len(set(calls.values())) > 1:
            ranks_by_call: dict[str, list[int]] = {}
            for rank, call in sorted(calls.items()):
                ranks_by_call.setdefault(call, []).append(rank)
            lines = "".join(f"\n  {named(ranks)}: {call}" for call, ranks in ranks_by_call.items())
            return MismatchError(f"call #{number} differs between ranks:{lines}\n{_consequence()}")
    digests: dict[int, dict[int, list[int]]] = {}
    for rank, state in states.items():
        digests.setdefault(0 if final else state["count"], {}).setdefault(state["digest"], []).append(rank)
    for groups in digests.values():
        if len(groups) > 1:
            sides = " and ".join(named(ranks) for ranks in groups.values())
            return MismatchError(f"a call before the last few differs between {sides}.\n{_consequence()}")
    return None


def _consequence() -> str:
    return f"Its result, and those after it, may be wrong. {SAME_CALLS} Set check = true to see the source lines."


def _arrived(wait: Wait, state: Snapshot) -> bool:
    return wait.call in state["waiting"] if wait.number is None else state["count"] >= wait.number


def _numbered(state: Snapshot) -> dict[int, str]:
    return dict(enumerate(state["calls"], state["count"] - len(state["calls"]) + 1))
