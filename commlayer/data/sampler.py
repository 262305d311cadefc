"""A sampler for evaluation, where torch's DistributedSampler counts some samples twice."""

from __future__ import annotations

from collections.abc import Iterator, Sized

from torch.utils.data import Sampler

from commlayer.core.arguments import even_splits
from commlayer.core.communicator import Communicator
from commlayer.core.world import current


class EvalSampler(Sampler[int]):
    """Gives each sample to exactly one rank.

    A rank's samples are consecutive, so ``comm.all_gather(results, uneven=True)`` is in the dataset's order. Ranks may
    get different numbers of batches, or none: make no collective call for each batch.
    """

    def __init__(self, dataset: Sized, *, comm: Communicator | None = None) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(f"EvalSampler: a {type(dataset).__name__} has no length. Pass a map-style dataset.")
        comm = comm or current()
        self.dataset, self.rank, self.world_size = dataset, comm.rank, comm.world_size

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices())

    def __len__(self) -> int:
        return len(self._indices())

    def set_epoch(self, epoch: int) -> None:
        """Do nothing, for loops that call this on every sampler."""

    def _indices(self) -> range:
        counts = even_splits(len(self.dataset), self.world_size)
        return range(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))
