"""Diagnoses a stalled call from the ranks' states, and writes the error. Ranks are numbered as in the whole job."""

from __future__ import annotations

import enum
import itertools
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from commlayer import errors
from commlayer.errors import CommError, CommTimeoutError, MismatchError, PeerLostError
from commlayer.watch.flight_recorder import Snapshot
from commlayer.watch.signatures import SAME_CALLS, Signature, describe

_WHY_SILENT = "as when a process is stopped or a host is cut off"
_SEE_ITS_OUTPUT = "Look for its error in the job's output."
_CONSEQUENCE = f"Its result, and those after it, may be wrong. {SAME_CALLS} Set check = true to see the source lines."


class Absence(enum.Enum):
    """The reason why a rank did not send its state."""

    #: The connection was refused, so the process has ended.
    GONE = enum.auto()
    SILENT = enum.auto()


Answers = Mapping[int, Snapshot | Absence]


class Wait(NamedTuple):
    """A call that a rank is waiting in."""

    signature: Signature
    #: The call's number in the flight recorder, if it is a collective.
    number: int | None
    #: The ranks that the call waits for.
    peers: tuple[int, ...]
    #: Whether the call is a message on a GPU, whose peer may have done its part and closed long before it runs.
    may_trail: bool = False

    @property
    def call(self) -> str:
        return describe(self.signature)[:300]


class Diagnosis(NamedTuple):
    """Why a call cannot end. Peers read it without the secret, so it names the stacks to show and holds none."""

    #: The name of the error's class.
    kind: str
    cause: str
    #: The ranks whose stacks the report shows, in that order.
    suspects: Sequence[int]
    #: A unique name. A suspect sends the same stack to all ranks that ask under it, even if it has moved on since.
    name: str

    @classmethod
    def of(cls, error: CommError, suspects: Sequence[int] = ()) -> Diagnosis:
        return cls(type(error).__name__, str(error), suspects, uuid.uuid4().hex)

    def error(self, stacks: str) -> CommError:
        kind: type[CommError] = getattr(errors, self.kind)
        return kind(self.cause + stacks)


def named(ranks: Iterable[int], noun: str = "rank") -> str:
    """Write ``rank 2``, or ``ranks 0, 3-7``."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{noun}s {', '.join(parts)}" if len(ordered) > 1 else f"{noun} {', '.join(parts)}"


def states_among(answers: Answers) -> dict[int, Snapshot]:
    return {rank: answer for rank, answer in answers.items() if not isinstance(answer, Absence)}


def silent_ranks(answers: Answers) -> list[int]:
    return [rank for rank, answer in answers.items() if answer is Absence.SILENT]


def lost(wait: Wait, answers: Answers) -> Diagnosis | None:
    """Find a peer that will never arrive, or pass on what a peer has already diagnosed."""
    states = states_among(answers)
    for state in states.values():
        if state["diagnosis"] is not None:
            return Diagnosis(*state["diagnosis"])
    if gone := [rank for rank, answer in answers.items() if answer is Absence.GONE]:
        return Diagnosis.of(PeerLostError(f"{named(gone)} died. {_SEE_ITS_OUTPUT}"))
    # Ignore a rank that made this call and finished it before closing.
    ended = {
        rank: state
        for rank, state in states.items()
        if not (state["finished"] and (wait.may_trail or _arrived(wait, state)))
    }
    if failed := [rank for rank, state in ended.items() if state["failed"]]:
        return Diagnosis.of(PeerLostError(f"{named(failed)} gave up after an error. {_SEE_ITS_OUTPUT}"))
    closed = [rank for rank, state in ended.items() if state["closed"]]
    is_from_any_rank = wait.signature == ("recv",)
    if len(closed) >= (len(wait.peers) if is_from_any_rank else 1):
        return Diagnosis.of(PeerLostError(f"{named(closed)} closed without making this call. {SAME_CALLS}"))
    return None


def disconnected(wait: Wait, rank: int, mine: Snapshot, answers: Answers) -> Diagnosis | None:
    """Find out why a library has lost its connection. ``mine`` is the state of ``rank``, which asks."""
    if mismatch := difference({rank: mine, **states_among(answers)}):
        return Diagnosis.of(mismatch)
    if diagnosis := lost(wait, answers):
        return diagnosis
    silent = silent_ranks(answers)
    return Diagnosis.of(PeerLostError(f"{named(silent)} gave no answer, {_WHY_SILENT}.")) if silent else None


def deadlock(wait: Wait, rank: int, mine: Snapshot, answers: Answers) -> Diagnosis | None:
    """If every peer is waiting in some call, nobody is late, and calls that differ are a deadlock."""
    if any(isinstance(each, Absence) or not (each["waiting"] or _arrived(wait, each)) for each in answers.values()):
        return None
    states = {rank: mine, **states_among(answers)}
    if (mismatch := difference(states)) is None:
        return None
    lowest_in_each_call: dict[tuple[str, ...], int] = {}
    for each in sorted(states):
        lowest_in_each_call.setdefault(tuple(states[each]["waiting"]), each)
    return Diagnosis.of(mismatch, list(lowest_in_each_call.values()))


def late(wait: Wait, mine: Snapshot, answers: Answers, seconds: float) -> Diagnosis:
    behind = {rank: state for rank, state in states_among(answers).items() if not _arrived(wait, state)}
    missed: dict[str, list[int]] = {}
    for rank, state in behind.items():
        number = state["count"] + 1
        call = None if wait.number is None else _numbered(mine).get(number)
        where = "this call" if call is None else f"call #{number}, {call}"
        other = next(iter(state["waiting"]), state["elsewhere"])
        missed.setdefault(where if other is None else f"{where}, and waits in {other}", []).append(rank)
    causes = [f"{named(ranks)} never arrived at {where}" for where, ranks in missed.items()]
    if silent := silent_ranks(answers):
        causes.append(f"{named(silent)} never arrived or answered, {_WHY_SILENT}")
    causes = causes or ["every rank is in this call, so the network is down or too slow, or the backend hangs"]
    # Show the ranks that are not in any call first. A rank that waits in another call is held up by one of those.
    suspects = sorted(behind, key=lambda rank: (bool(behind[rank]["waiting"] or behind[rank]["elsewhere"]), rank))
    return _timeout(seconds, causes, suspects)


def late_in_torchs_group(count: int, answers: Answers, seconds: float) -> Diagnosis | None:
    """Find the ranks that have enqueued fewer than ``count`` collectives in torch's own NCCL group."""
    counts = {rank: state["torch_count"] for rank, state in states_among(answers).items()}
    behind = sorted(rank for rank, theirs in counts.items() if theirs is not None and theirs < count)
    causes = [f"{named(behind)} never arrived at it"] if behind else []
    if silent := silent_ranks(answers):
        causes.append(f"{named(silent)} gave no answer, {_WHY_SILENT}")
    return _timeout(seconds, causes, behind) if causes else None


def _timeout(seconds: float, causes: list[str], suspects: list[int]) -> Diagnosis:
    advice = "If a rank skips calls, check = true shows where. If it is only slow, raise the timeout setting."
    return Diagnosis.of(CommTimeoutError(f"after {seconds:g} s, {'; '.join(causes)}. {advice}"), suspects)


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
            return MismatchError(f"call #{number} differs between ranks:{lines}\n{_CONSEQUENCE}")
    digests: dict[int, dict[int, list[int]]] = {}
    for rank, state in states.items():
        digests.setdefault(0 if final else state["count"], {}).setdefault(state["digest"], []).append(rank)
    for groups in digests.values():
        if len(groups) > 1:
            sides = " and ".join(named(ranks) for ranks in groups.values())
            return MismatchError(f"a call before the last few differs between {sides}.\n{_CONSEQUENCE}")
    return None


def _arrived(wait: Wait, state: Snapshot) -> bool:
    return wait.call in state["waiting"] if wait.number is None else state["count"] >= wait.number


def _numbered(state: Snapshot) -> dict[int, str]:
    return dict(enumerate(state["calls"], state["count"] - len(state["calls"]) + 1))
