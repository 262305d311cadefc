"""torch's handle for a call over the bridge."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import dynamo
from commlayer.core.work import Work
from commlayer.errors import CommError, CommTimeoutError


@dynamo.untraced_methods
class BridgeWork(dist.Work):
    """The handle of one or more calls. torch could make one from a future, but that kind swallows errors."""

    def __init__(self, works: Sequence[Work[Any]], results: Sequence[Tensor], wake: Callable[[], None]) -> None:
        dist.Work.__init__(self)
        self._works, self._results, self._wake = works, results, wake

    def wait(self, timeout: timedelta | None = None) -> bool:
        for work in self._works:
            if timeout and not work.join(timeout.total_seconds()):
                raise CommTimeoutError(
                    f"A torch.distributed call did not end within {timeout}: a rank has yet to join it."
                )
            work.wait()
        return True

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._results)

    def source_rank(self) -> int:
        """Return the sender's rank, for a receive."""
        return int(self._works[0].wait())

    _source_rank = source_rank

    def get_future(self) -> Any:
        gpus = list({t.device for t in self._results if t.is_cuda})
        return future_of(self._works, list(self._results), gpus, self._wake)


def future_of(works: Sequence[Work[Any]], value: Any, gpus: list[torch.device], wake: Callable[[], None]) -> Any:
    """Return a torch future that yields ``value`` once all ``works`` have ended."""
    ended = itertools.count(1)
    outcome: Any = torch.futures.Future(devices=list(gpus))
    # set_exception only stores the error as a value. Raising it again in a callback makes torch's C++ see it too.
    checked = outcome.then(lambda future: future.wait())

    def note_one() -> None:
        if next(ended) >= len(works):
            error = next((work.error for work in works if work.error is not None), None)
            if error is None:
                outcome.set_result(value)
            else:  # A future refuses KeyboardInterrupt and SystemExit.
                outcome.set_exception(error if isinstance(error, Exception) else CommError(repr(error)))

    for work in works:
        work.then(note_one)
    if works:
        wake()  # Waiting for a future does not run the call, so the queue's thread must.
    else:
        note_one()
    return checked
