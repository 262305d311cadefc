"""Steps of a save or load that fail on all ranks or on none, so that no rank is left waiting or continues alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from commlayer.core.communicator import Communicator
from commlayer.errors import CheckpointError, first_line

T = TypeVar("T")


class Together(NamedTuple):
    comm: Communicator
    #: The name of the public function, for error messages.
    call: str

    def on_all(self, task: Callable[[], T]) -> list[T]:
        """Run ``task`` on every rank, and return all results. If it fails on any rank, raise on all."""
        result = cause = report = None
        try:
            result = task()
        except Exception as error:
            cause, report = error, str(error) if isinstance(error, CheckpointError) else f"{first_line(error)}."
        outcomes: list[Any] = self.comm.all_gather_object((report, result))
        for rank, (theirs, _) in enumerate(outcomes):
            if theirs is not None:
                raise CheckpointError(f"{self.call} failed on rank {rank}: {theirs}") from cause
        return [theirs for _, theirs in outcomes]

    def on_first(self, task: Callable[[], T]) -> T:
        """Run ``task`` on rank 0 only, and return its result or raise its error on all ranks."""
        outcomes: list[Any] = self.on_all(task if self.comm.rank == 0 else lambda: None)
        first: T = outcomes[0]
        return first
