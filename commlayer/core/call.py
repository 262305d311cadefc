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
    """The way through the library for one `Call`: a `routes.Step`, with any staging that the call's tensors need.

    Both functions take the call's tensors, as ``(t)`` or ``(out, t)``.
    """

    #: Runs the call, and returns once the result is ready, or on NCCL once the call is enqueued.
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
    #: The executor calls this at the first run, with that run's tensors. It cannot happen earlier, because an adapter
    #: that `compares_calls` builds the running call's digest into the function that it returns from `Backend.bind`.
    choose_route: Callable[..., Route]
    #: The shape to allocate if the caller passes no ``out``. None if the call is in place, or if it `returns_value`.
    out_shape: tuple[int, ...] | None = None
    #: Whether `run` returns the result. Otherwise the result is ``out``, or ``t`` if there is none.
    returns_value: bool = False
    #: The signature's hash, as bytes for the flight recorder and as an integer for `Backend.signature`.
    entry: Entry = field(init=False)
    digest: int = field(init=False)

    # `run` and `async_variant` are set at the first run. The context sets `totals` and `out_nbytes`.
    run: Callable[..., Any] | None = None
    #: A copy of this call whose `run` is `Route.launch`, for async calls that the library runs by itself.
    async_variant: Call | None = None
    totals: Totals = field(default_factory=Totals)
    out_nbytes: int = 0
    #: Whether its sizes are known, and its tensors are torch's and on the rank's GPU. The context sets this too.
    is_capturable: bool = False

    def __post_init__(self) -> None:
        self.entry = entry_for(self.signature)
        self.digest = int.from_bytes(self.entry, "little")
