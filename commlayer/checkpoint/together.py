"""Steps of a save or load that fail on all ranks or on none, so that no rank is left waiting or continues alone."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from commlayer import host_memory
from commlayer.checkpoint import objects
from commlayer.checkpoint.pieces import Chunks, bytes_of
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.errors import CheckpointError, first_line

T = TypeVar("T")
Folder = str | os.PathLike[str]


class _Background:
    """What a communicator keeps from its first async save until it is closed."""

    def __init__(self, comm: Communicator) -> None:
        #: The saves' calls have an order of their own, and stay on the host.
        self.comm = Communicator.over(comm.context.on_host().duplicate("checkpoints"))
        self.work: Work[None] | None = None
        #: All saves copy into this memory, since getting new memory from the system takes longer than the copy.
        self.memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, chunks: Chunks) -> Chunks:
        sizes = [chunk.nbytes for chunk in chunks.values()]
        if len(self.memory) < sum(sizes):
            self.memory = host_memory.in_huge_pages(self.memory.new_empty(sum(sizes)))
        copies = dict(zip(chunks, self.memory[: sum(sizes)].split_with_sizes(sizes), strict=True))
        for name, chunk in chunks.items():
            copies[name].numpy()[:] = bytes_of(chunk)
        return copies

    def wait(self) -> None:
        """Wait for the last save. Raise its error unless the program has seen it."""
        if self.work is not None:
            was_seen = self.work.was_seen
            try:
                self.work.wait()
            except CheckpointError as error:
                if not was_seen:
                    raise CheckpointError(f"An async save has failed, and nothing waited for it. {error}") from error


_backgrounds: dict[Communicator, _Background] = {}


class Together(NamedTuple):
    comm: Communicator
    #: The name of the public function, for error messages.
    call: str

    def begin(self, folder: Folder, state: Mapping[str, Any]) -> Path:
        """Check the arguments, wait for a save in the background, and return the folder."""
        if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
            raise TypeError(
                f'{self.call}: state must be a dict with text as keys, such as {{"model": model, "step": 0}}.'
            )
        path = Path(folder).expanduser()

        def outline() -> tuple[list[str], list[str]]:
            if self.comm in _backgrounds:
                _backgrounds[self.comm].wait()
            return sorted(state), sorted(key for key, value in state.items() if objects.is_stateful(value))

        for rank, theirs in enumerate(everyone := self.on_all(outline)):
            for kind, first, other in zip(("keys", "objects"), everyone[0], theirs, strict=True):
                if first != other:
                    raise ValueError(
                        f"{self.call}: the state has the {kind} {first} on rank 0, but {other} on rank {rank}."
                    )
        return path

    def in_background(self, task: Callable[[Together, Chunks], None], chunks: Chunks) -> Work[None]:
        """Copy ``chunks`` now, and pass the copies to ``task`` on a thread."""
        if self.comm not in _backgrounds:
            _backgrounds[self.comm] = _Background(self.comm)
            self.comm.context.after_close.callback(_backgrounds.pop, self.comm)
        own = _backgrounds[self.comm]
        copies = self.on_each(lambda: own.copy(chunks))

        def run() -> None:
            task(Together(own.comm, self.call), copies)
            host_memory.discard(own.memory)

        own.work = own.comm.context.executor.submit(self.call, run, ())
        return own.work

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

    def on_each(self, task: Callable[[], T]) -> T:
        """Like `on_all`, but each rank keeps its result to itself."""
        results: list[T] = []
        self.on_all(lambda: results.append(task()))
        return results[0]

    def on_first(self, task: Callable[[], T]) -> T:
        """Run ``task`` on rank 0 only, and return its result or raise its error on all ranks."""
        outcomes: list[Any] = self.on_all(task if self.comm.rank == 0 else lambda: None)
        first: T = outcomes[0]
        return first
