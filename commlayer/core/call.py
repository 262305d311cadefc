"""A checked call, ready to be run any number of times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from commlayer.backend import Pending
from commlayer.watch.flight_recorder import Entry, entry_for
from commlayer.watch.signatures import Signature
from commlayer.watch.stats import Totals


class Route(NamedTuple):
    """A way through the library. Its functions take a call's tensors, as ``(t)`` or ``(out, t)``."""

    #: Returns once the result is there.
    run: Callable[..., Any]
    #: Hands the whole call to the library, and returns at once. None where a thread has to carry it out.
    launch: Callable[..., Pending] | None = None


@dataclass(slots=True)
class Call:
    """All that follows from a collective's arguments and its tensors' dtype, shape, layout and device."""

    #: What the ranks must agree on.
    signature: Signature
    #: The size of the input.
    nbytes: int
    #: Takes the tensors of the first run. It comes that late because an adapter binds to the call that is under way.
    bind: Callable[..., Route]
    #: The shape to allocate if the caller passes no ``out``. None for a call that is in place, or that `has_result`.
    out_shape: tuple[int, ...] | None = None
    #: Whether `run` returns the result. Otherwise the result is ``out``, or ``t`` if there is none.
    has_result: bool = False
    entry: Entry = field(init=False)
    digest: int = field(init=False)

    # The executor fills in the rest.
    run: Callable[..., Any] | None = None
    #: The same call with `Route.launch` as its `run`.
    launching: Call | None = None
    totals: Totals = field(default_factory=Totals)
    out_nbytes: int = 0

    def __post_init__(self) -> None:
        self.entry = entry_for(self.signature)
        self.digest = int.from_bytes(self.entry, "little")
