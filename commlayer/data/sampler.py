"""Two replacements for torch's DistributedSampler, which repeats some samples and cannot resume."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from commlayer import compat, imports
from commlayer.core.arguments import even_splits
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import UnsupportedError


class _Divided(DistributedSampler[int]):
    """Frameworks divide any sampler among the ranks unless it is a DistributedSampler, whose attributes they read."""

    dataset: Any

    def __init__(self, dataset: Any, comm: Communicator | None, *, shuffle: bool, seed: int, drop_last: bool) -> None:
        if not isinstance(dataset, Sized):
            raise TypeError(
                f"{type(self).__name__}: a {type(dataset).__name__} has no length. Pass a map-style dataset."
            )
        _guard_accelerate()
        comm = comm or current()
        super().__init__(dataset, comm.world_size, comm.rank, shuffle, seed, drop_last)  # type: ignore[arg-type]
        self.world_size = comm.world_size


class EvalSampler(_Divided):
    """Assigns each sample to exactly one rank.

    A rank's samples are consecutive, so ``comm.all_gather(results, uneven=True)`` is in the dataset's order. Ranks may
    get different numbers of batches, or none, so do not make a collective call for each batch.
    """

    def __init__(self, dataset: Sized, *, comm: Communicator | None = None) -> None:
        super().__init__(dataset, comm, shuffle=False, seed=0, drop_last=False)
        self.num_samples, self.total_size = len(self), len(dataset)

    def __iter__(self) -> Iterator[int]:
        return iter(self._indices())

    def __len__(self) -> int:
        return len(self._indices())

    def set_epoch(self, epoch: int) -> None:
        """Do nothing, for loops that call this on every sampler."""

    def _indices(self) -> range:
        counts = even_splits(len(self.dataset), self.world_size)
        return range(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))


class TrainSampler(_Divided):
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
        super().__init__(dataset, comm, shuffle=shuffle, seed=seed, drop_last=drop_last)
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


@functools.cache
def _guard_accelerate() -> None:
    """accelerate divides a loader's batches among the ranks whatever its sampler is."""

    def patch(module: Any) -> None:
        original = module.BatchSamplerShard.__init__

        @functools.wraps(original)
        def init(self: Any, batch_sampler: Any, *args: Any, **kwargs: Any) -> None:
            original(self, batch_sampler, *args, **kwargs)
            sampler = getattr(batch_sampler, "sampler", batch_sampler)
            if isinstance(sampler, _Divided) and min(sampler.world_size, self.num_processes) > 1:
                raise UnsupportedError(
                    f"accelerate would divide {type(sampler).__name__}'s share again, and skip samples. "
                    "Leave this loader out of prepare(), or give it a plain sampler."
                )

        module.BatchSamplerShard.__init__ = init

    imports.when_imported("accelerate.data_loader", patch)
