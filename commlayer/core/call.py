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
    """The library calls that carry out one `Call`. Both functions take its tensors, as ``(t)`` or ``(out, t)``."""

    #: Runs the call, and returns once the result is ready.
    run: Callable[..., Any]
    #: Starts the call in the library and returns at once. None if an async call needs the communicator's thread.
    launch: Callable[..., Pending] | None = None


@dataclass(slots=True)
class Call:
    """A prepared collective: all that its arguments and its tensors' dtype, shape, layout and device decide.

    A `Call` holds no tensor, so the call cache reuses it for every later call of the same kind.
    """

    #: What all ranks must agree on: the collective's name, dtype, shape, op and root.
    signature: Signature
    #: The size of the input in bytes, for ``comm.stats()``.
    nbytes: int
    #: Chooses the route. The executor calls this at the first run, with that run's tensors. It cannot happen earlier,
    #: because `Backend.bind` reads the signature of the call that is running.
    bind: Callable[..., Route]
    #: The shape to allocate if the caller passes no ``out``. None if the call is in place, or if it `has_result`.
    out_shape: tuple[int, ...] | None = None
    #: Whether `run` returns the result. Otherwise the result is ``out``, or ``t`` if there is none.
    has_result: bool = False
    entry: Entry = field(init=False)
    digest: int = field(init=False)

    # `run` and `launching` are set at the first run. The context sets `totals` and `out_nbytes`.
    run: Callable[..., Any] | None = None
    #: A copy of this call whose `run` is `Route.launch`, for async calls that the library runs by itself.
    launching: Call | None = None
    totals: Totals = field(default_factory=Totals)
    out_nbytes: int = 0

    def __post_init__(self) -> None:
        self.entry = entry_for(self.signature)
        self.digest = int.from_bytes(self.entry, "little")
