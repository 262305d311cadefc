"""Two replacements for torch's DistributedSampler, which repeats some samples and cannot resume."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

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
    def steps(self) -> int:
        return self.yielded if self._loader is None else self._loader.batches

    @property
    def taken(self) -> int | None:
        """The samples that the program has got, or None if that cannot be told."""
        if self._batch_size is None:
            return self.count if isinstance(self._source, Sized) and self.steps >= len(self._source) else None
        taken = min(self.yielded, self.steps * self._batch_size)
        return (
            taken if self._loader is None or self._loader.is_in_order or taken >= self.count - self._dropped else None
        )

    @property
    def is_complete(self) -> bool:
        return self.yielded == self.count and (self.taken is None or self.taken >= self.count - self._dropped)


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
        #: Where a pass begins, counted in samples of all ranks, and the latest pass from there.
        self._start = 0
        self._pass: _Pass | None = None
        self._gets_epochs = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Setting the epoch of a state that was just loaded keeps its position."""
        self._gets_epochs = True
        self._start, self._pass, self.epoch = self._next_start() if epoch == self.epoch else 0, None, epoch

    def __len__(self) -> int:
        return self._count_from(0)

    def __iter__(self) -> Iterator[int]:
        self._start = self._next_start()
        length, count = len(self.dataset), self._count_from(self._start)
        generator = torch.Generator().manual_seed(self.seed + self.epoch)
        order = torch.randperm(length, generator=generator, device="cpu") if self.shuffle else None
        # Wrap around at the end, so that all ranks get the same number of samples.
        places = (self._start + self.rank + self.world_size * torch.arange(count, device="cpu")) % max(length, 1)
        self._pass = this = _Pass(self, count)
        for index in (places if order is None else order[places]).tolist():
            this.yielded += 1
            yield index

    def state_dict(self) -> dict[str, int]:
        """Return the seed, the epoch and the position within it."""
        if (taken := 0 if self._pass is None else self._pass.taken) is None:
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
        self._start, self._pass = state["position"], None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pass": None}

    def _count_from(self, start: int) -> int:
        left = len(self.dataset) - start
        return left // self.world_size if self.drop_last else -(-left // self.world_size)

    def _next_start(self) -> int:
        """Keep a loaded position until a pass has gone through the rest, since a program may look at one batch first.

        One batch may be all of the rest. It then counts as a look only if the program moves on by `set_epoch`.
        """
        if (last := self._pass) is None:
            return self._start
        if self._gets_epochs:
            return 0 if last.is_complete and last.steps > 1 else self._start
        # A loader with persistent workers has already reset its count of steps.
        return 0 if last.is_complete or (last.yielded == last.count and not last.steps) else self._start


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
