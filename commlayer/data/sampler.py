"""Two replacements for torch's DistributedSampler, which repeats some samples and cannot resume."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sized

import torch
from torch.utils.data import Sampler

from commlayer import compat
from commlayer.core.arguments import even_splits
from commlayer.core.communicator import Communicator
from commlayer.core.world import current


class EvalSampler(Sampler[int]):
    """Assigns each sample to exactly one rank.

    A rank's samples are consecutive, so ``comm.all_gather(results, uneven=True)`` is in the dataset's order. Ranks may
    get different numbers of batches, or none, so do not make a collective call for each batch.
    """

    def __init__(self, dataset: Sized, *, comm: Communicator | None = None) -> None:
        _require_length(self, dataset)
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


class TrainSampler(Sampler[int]):
    """Shuffles and divides as ``DistributedSampler`` does, and resumes within an epoch on any number of ranks.

    Its state counts the samples that the loader has yielded to the program, not those that workers have read ahead.
    After `load_state_dict`, the next pass over that epoch yields the remaining samples, and ``len`` counts those.
    """

    #: Where the latest pass began and where the next one begins, counted in samples of all ranks.
    _start: int
    _next_start: int
    #: How many indices the latest pass has yielded, and a count of those whose samples the loader has delivered.
    _yielded: int
    _delivered: Callable[[], int] | None

    def __init__(
        self,
        dataset: Sized,
        seed: int = 0,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        comm: Communicator | None = None,
    ) -> None:
        _require_length(self, dataset)
        comm = comm or current()
        self.dataset, self.rank, self.world_size = dataset, comm.rank, comm.world_size
        self.seed, self.shuffle, self.drop_last, self.epoch = seed, shuffle, drop_last, 0
        self._start_at(0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Setting the epoch of a state that was just loaded keeps its position."""
        self._start_at(self._next_start if epoch == self.epoch else 0)
        self.epoch = epoch

    def __len__(self) -> int:
        left = len(self.dataset) - self._start
        return left // self.world_size if self.drop_last else -(-left // self.world_size)

    def __iter__(self) -> Iterator[int]:
        self._start_at(self._next_start)
        length, count = len(self.dataset), len(self)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(length, generator=generator, device="cpu") if self.shuffle else None
        # Wrap around at the end, so that all ranks get the same number of samples.
        places = (self._start + self.rank + self.world_size * torch.arange(count, device="cpu")) % max(length, 1)
        self._next_start, self._delivered = 0, compat.loader_progress()
        for index in (places if order is None else order[places]).tolist():
            self._yielded += 1
            yield index

    def state_dict(self) -> dict[str, int]:
        """Return the seed, the epoch and the position within it."""
        taken = self._yielded if self._delivered is None else min(self._yielded, self._delivered())
        position = min(self._start + taken * self.world_size, len(self.dataset))
        return {"seed": self.seed, "epoch": self.epoch, "position": position, "length": len(self.dataset)}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Resume from a saved position, which any number of ranks may have reached."""
        if state["length"] != len(self.dataset):
            raise ValueError(
                f"TrainSampler: the state is that of a dataset of {state['length']} samples, but this one has "
                f"{len(self.dataset)}. Leave the sampler out of the load, and call set_epoch()."
            )
        self.seed, self.epoch = state["seed"], state["epoch"]
        self._start_at(state["position"])

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_delivered": None}

    def _start_at(self, position: int) -> None:
        self._start = self._next_start = position
        self._yielded, self._delivered = 0, None


def _require_length(sampler: object, dataset: object) -> None:
    if not isinstance(dataset, Sized):
        raise TypeError(
            f"{type(sampler).__name__}: a {type(dataset).__name__} has no length. Pass a map-style dataset."
        )
