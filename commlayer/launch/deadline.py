"""The deadline of start-up, and the notices that say what start-up is still waiting for."""

from __future__ import annotations

import time
from collections.abc import Callable

from commlayer.watch import exits

#: A notice comes after this long, and again each time that the wait has doubled.
NOTICE_SECONDS = 30.0


class Deadline:
    def __init__(self, who: str, seconds: float) -> None:
        #: Who is waiting, such as ``init on rank 0 of 4``.
        self.who, self.seconds = who, seconds
        #: The address of the rendezvous, once it is known.
        self.address = "torch.distributed's store"
        self._start, self._notice_at = time.monotonic(), NOTICE_SECONDS

    def left(self) -> float:
        return self._start + self.seconds - time.monotonic()

    def wait_until(
        self, done: Callable[[], object], missing: Callable[[], str], is_first: Callable[[str], bool] | None = None
    ) -> bool:
        """Poll ``done``, and return whether it became true in time. The other arguments are those of `notify`."""
        start = time.monotonic()
        while not done():
            if self.left() < 0:
                return False
            self.notify(missing, is_first)
            time.sleep(min((time.monotonic() - start) / 10 + 0.001, 0.2))
        return True

    def notify(
        self, missing: Callable[[], str], is_first: Callable[[str], bool] | None = None, overdue: float = 0.0
    ) -> None:
        """Print a notice of what is ``missing``, if one has been due for ``overdue`` seconds.

        ``is_first`` takes the notice's name. Processes that share an output use it to print each notice only once.
        """
        waited = self._notice_at
        if time.monotonic() - self._start >= waited + overdue and waited < self.seconds:
            if is_first is None or is_first(f"notice-at-{waited:g}"):
                exits.print_report(self.notice(waited, missing()))
            self._notice_at = 2 * waited

    def notice(self, waited: float, missing: str) -> str:
        return (
            f"commlayer: {self.who} has waited {waited:g} s at {self.address} for {missing}. "
            f"It gives up after {self.seconds:g} s."
        )
