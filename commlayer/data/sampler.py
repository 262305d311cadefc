"""Two replacements for torch's DistributedSampler, which repeats some samples and cannot resume."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from commlayer import compat, patches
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
        patches.apply(patches.Trigger.SAMPLER)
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


class _Pass:
    """One iteration over a `TrainSampler`, which is to yield ``count`` indices."""

    def __init__(self, sampler: TrainSampler, count: int) -> None:
        self.count, self.yielded = count, 0
        self._loader = compat.LoaderProgress.of_caller()
        source: Any = sampler if self._loader is None else self._loader.index_sampler
        is_batched = type(source) is BatchSampler and source.sampler is sampler
        #: None behind a batch sampler that may hold indices back, or reorder them.
        self._batch_size: int | None = source.batch_size if is_batched else 1 if source is sampler else None
        self._source, self._dropped = source, count % source.batch_size if is_batched and source.drop_last else 0

    @property
    def is_alive(self) -> bool:
        return self._loader is None or self._loader.iterator() is not None

    @property
    def steps(self) -> int:
        return self.yielded if self._loader is None else self._loader.batches

    @property
    def taken(self) -> int | None:
        """The samples that the program has got, or None if that cannot be told."""
        if self._batch_size is None:
            return self.count if isinstance(self._source, Sized) and self.steps >= len(self._source) else None
        taken = min(self.yielded, self.steps * self._batch_size)
        is_in_order = self._loader is None or self._loader.is_in_order
        return taken if is_in_order or taken >= self.count - self._dropped else None

    @property
    def has_ended(self) -> bool:
        # A loader with persistent workers resets its count of steps before the next pass begins.
        is_delivered = self.taken is None or self.taken >= self.count - self._dropped
        return self.yielded == self.count and (is_delivered or not self.steps)


class TrainSampler(_Divided):
    """Shuffles and divides as ``DistributedSampler`` does, and resumes within an epoch on any number of ranks.

    Its state counts the samples that the loader has yielded to the program, not those that workers have read ahead.
    After `load_state_dict`, the next pass over that epoch yields the remaining samples. ``len`` counts a whole epoch.
    """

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
        self._gets_epochs = False
        self._start_at(0)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Setting the epoch of a state that was just loaded keeps its position."""
        self._gets_epochs = True
        if epoch == self.epoch:
            self._forget_passes()
        else:
            self._start_at(0)
        self.epoch = epoch

    def __len__(self) -> int:
        return self._count_from(0)

    def __iter__(self) -> Iterator[int]:
        self._forget_passes()
        length, count = len(self.dataset), self._count_from(self._start)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(length, generator=generator, device="cpu") if self.shuffle else None
        # Wrap around at the end, so that all ranks get the same number of samples.
        places = (self._start + self.rank + self.world_size * torch.arange(count, device="cpu")) % max(length, 1)
        self._passes.append(this := _Pass(self, count))
        for index in (places if order is None else order[places]).tolist():
            this.yielded += 1
            if this in self._passes and self._passes[-1] is not this:
                self._passes.reverse()
            yield index

    def state_dict(self) -> dict[str, int]:
        """Return the seed, the epoch and the position within it."""
        latest = self._latest()
        # torchdata's loader asks as it reads ahead, and keeps each answer with its batch.
        taken = 0 if latest is None else latest.yielded if compat.LoaderProgress.of_caller() else latest.taken
        if taken is None:
            raise UnsupportedError(
                "TrainSampler cannot tell its position behind a batch sampler of your own, or with in_order=False. "
                "Give the DataLoader sampler= and batch_size=, or save between epochs, after set_epoch(epoch + 1)."
            )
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
        return vars(self) | {"_passes": collections.deque(maxlen=2)}

    def _count_from(self, start: int) -> int:
        left = len(self.dataset) - start
        return left // self.world_size if self.drop_last else -(-left // self.world_size)

    def _start_at(self, position: int) -> None:
        #: Where a pass begins, counted in samples of all ranks, and the last passes from there that have advanced.
        self._start, self._passes = position, collections.deque[_Pass](maxlen=2)
        self._may_look = True

    def _latest(self) -> _Pass | None:
        """Return the pass that trains, and not one from which the program has taken one batch to look at it."""
        counting = [each for each in self._passes if each.is_alive or each.steps > 1] or self._passes
        return counting[-1] if counting else None

    def _forget_passes(self) -> None:
        """Keep a loaded position until a pass has gone through the rest, since a program may look at one batch first.

        If the rest is one batch, a look and a whole pass are alike. The first such pass is taken for a look if the
        program calls `set_epoch`, since the next epoch then clears the position anyway.
        """
        if (last := self._latest()) is None or not last.has_ended:
            self._passes = collections.deque((each for each in self._passes if each.is_alive), maxlen=2)
        else:
            is_a_look = last.steps <= 1 and self._gets_epochs and self._may_look
            self._start_at(self._start if is_a_look else 0)
            self._may_look = False
