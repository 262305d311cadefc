"""torch's handle for a call over the bridge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent import futures
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import compat
from commlayer.errors import CommTimeoutError


class BridgeWork(dist.Work):
    """torch can make a handle from a future too, but that one's ``wait`` swallows errors."""

    def __init__(
        self, call: futures.Future[Any], results: list[Tensor], wait: Callable[[], None] | None = None
    ) -> None:
        super().__init__()
        self._call = call
        self._results = results
        self._wait = wait
        compat.keep_alive(self)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        if timeout > timedelta(0) and not futures.wait([self._call], timeout.total_seconds()).done:
            raise CommTimeoutError(f"A torch.distributed call did not end within {timeout}: a rank has yet to join it.")
        if self._wait is not None:
            self._wait()
        self._call.result()
        compat.let_go(self)
        return True

    def is_completed(self) -> bool:
        return self._call.done()

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        """Give the sender's rank, for a receive."""
        return int(self._call.result())

    _source_rank = source_rank

    def get_future(self) -> Any:
        results = self._results
        outcome: Any = torch.futures.Future(devices=list({t.device for t in results if t.is_cuda}))
        # set_exception only stores the error as a value. Raised again in a callback, it reaches torch's C++ too.
        checked = outcome.then(lambda future: future.wait())
        self._call.add_done_callback(
            lambda call: outcome.set_exception(call.exception()) if call.exception() else outcome.set_result(results)
        )
        return checked


def all_of(calls: Sequence[futures.Future[Any]]) -> futures.Future[None]:
    """Give a future that ends once all of these have, or with the first error in their order."""
    together: futures.Future[None] = futures.Future()
    remaining = iter(calls)

    def follow(ended: futures.Future[Any] | None = None) -> None:
        if ended is not None and ended.exception() is not None:
            together.set_exception(ended.exception())
        elif (call := next((call for call in remaining if not call.done() or call.exception()), None)) is None:
            together.set_result(None)
        else:
            call.add_done_callback(follow)

    follow()
    return together
