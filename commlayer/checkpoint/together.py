"""Steps of a save or load that fail on all ranks or on none, so that no rank is left waiting or continues alone."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from commlayer.checkpoint import objects
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.errors import CheckpointError, first_line

T = TypeVar("T")

#: For each communicator that has saved in the background: the one that those saves use, and the last one's handle.
_background: weakref.WeakKeyDictionary[Communicator, tuple[Communicator, Work[None]]] = weakref.WeakKeyDictionary()


class Together(NamedTuple):
    comm: Communicator
    #: The name of the public function, for error messages.
    call: str

    def begin(self, folder: str | os.PathLike[str], state: Mapping[str, Any]) -> Path:
        """Check the arguments, wait for a save in the background, and return the folder."""
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise TypeError(
                f'{self.call}: state must be a dict with text as keys, such as {{"model": model, "step": 0}}.'
            )
        path = Path(folder).expanduser()

        def outline() -> tuple[list[str], list[str]]:
            if self.comm in _background:
                was_seen = (work := _background[self.comm][1]).was_seen
                try:
                    work.wait()
                except CheckpointError as error:
                    if not was_seen:
                        raise CheckpointError(
                            f"An async save has failed, and nothing waited for it. {error}"
                        ) from error
            return sorted(state), sorted(key for key, value in state.items() if objects.is_stateful(value))

        for rank, theirs in enumerate(everyone := self.on_all(outline)):
            for kind, first, other in zip(("keys", "objects"), everyone[0], theirs, strict=True):
                if first != other:
                    raise ValueError(
                        f"{self.call}: the state has the {kind} {first} on rank 0, but {other} on rank {rank}."
                    )
        return path

    def in_background(self, task: Callable[[Together], None]) -> Work[None]:
        """Run ``task`` on a thread, with calls that have an order of their own and stay on the host."""
        if self.comm in _background:
            own = _background[self.comm][0]
        else:
            own = Communicator.over(self.comm.context.on_host().duplicate("checkpoints"))
        work = own.context.executor.submit(self.call, task, (Together(own, self.call),))
        _background[self.comm] = own, work
        return work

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
