"""A margin-softmax head whose classes are divided among the ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from commlayer.backend import DTYPES
from commlayer.core.arguments import even_splits
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import MismatchError
from commlayer.nn import functional
from commlayer.nn.margins import ArcFace, Margin
from commlayer.nn.sharded_softmax import sharded_cross_entropy


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: Tensor, factor: int) -> Tensor:
        ctx.factor = factor
        return t.view_as(t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None


class PartialFC(torch.nn.Module):
    """Holds this rank's share of the class centres, and gives the loss of the global batch.

    The loss is the mean over all ranks' labels that are not ``ignore_index``, and is equal on every rank. The gradient
    of `weight` is exact. The embeddings' is ``world_size`` times exact, which data parallelism's average undoes.

    In training, a ``sample_rate`` below 1 keeps the batch's classes and fills up to that share of the shard at random.
    All methods but `load_full_weight` are collective.
    """

    def __init__(
        self,
        embedding_size: int,
        num_classes: int,
        margin: Margin | None = None,
        sample_rate: float = 1.0,
        *,
        ignore_index: int = -100,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__()
        if embedding_size < 1 or num_classes < 1:
            raise ValueError(
                f"PartialFC: embedding_size {embedding_size} and num_classes {num_classes} must be above 0."
            )
        if not 0 < sample_rate <= 1:
            raise ValueError(f"PartialFC: sample_rate is {sample_rate}, but is a share above 0 and at most 1.")
        if not isinstance(margin, Margin | None):
            raise TypeError(f"PartialFC: margin is {margin!r}. Pass ArcFace(), CosFace() or another nn.Margin.")
        self.comm = comm or current()
        self.embedding_size = embedding_size
        self.num_classes = num_classes
        self.margin = margin or ArcFace()
        self.sample_rate = sample_rate
        self.ignore_index = ignore_index
        self._shard_sizes = even_splits(num_classes, self.comm.world_size)
        start = sum(self._shard_sizes[: self.comm.rank])
        #: The classes whose centres are this rank's `weight`.
        self.class_range = range(start, start + self._shard_sizes[self.comm.rank])
        self.weight = torch.nn.Parameter(torch.empty(len(self.class_range), embedding_size, device=self.comm.device))
        with torch.no_grad():
            self.weight.normal_(std=0.01, generator=self._generator())

    def extra_repr(self) -> str:
        return f"{self.embedding_size}, {self.num_classes}, {self.margin}, {self.sample_rate}, {self.class_range}"

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.is_complex():
            raise TypeError(
                f"{self._where}: labels must be a tensor of integers, not {getattr(labels, 'dtype', labels)}."
            )
        if labels.shape != embeddings.shape[:1]:
            raise ValueError(f"{self._where}: labels has shape {list(labels.shape)}, but needs [{len(embeddings)}].")
        splits, needs_grad = self._batch_sizes(embeddings)
        if needs_grad and not embeddings.requires_grad:  # Such as torch.empty(0, d): its rank must join the backward.
            embeddings = embeddings.detach().requires_grad_()
        labels = self.comm.all_gather(labels.to(self.weight.device, torch.int64), splits=splits)
        counted = labels != self.ignore_index
        self._check_range(labels, counted, splits)
        rows = (counted & (labels >= self.class_range.start) & (labels < self.class_range.stop)).nonzero()[:, 0]
        centres, columns = self._sample(labels[rows] - self.class_range.start)
        scaled = _ScaledGradient.apply(embeddings, self.comm.world_size)  # type: ignore[no-untyped-call]
        with torch.autocast(self.weight.device.type, enabled=False):
            cosines = self._cosines(scaled, centres, splits)
            cosines[rows, columns] = self.margin(cosines[rows, columns])
            return sharded_cross_entropy(cosines.mul_(self.margin.scale), rows, columns, counted, self.comm)

    @torch.no_grad()
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """Give, for this rank's embeddings, the ``k`` highest cosines over all classes, and those classes."""
        if not 1 <= k <= self.num_classes:
            raise ValueError(f"{self._where}: k is {k}, but must lie between 1 and num_classes, {self.num_classes}.")
        splits, _ = self._batch_sizes(embeddings)
        with torch.autocast(self.weight.device.type, enabled=False):
            cosines = self._cosines(embeddings, self.weight, splits)
        if cosines.shape[1] < k:
            cosines = torch.nn.functional.pad(cosines, (0, k - cosines.shape[1]), value=-torch.inf)
        best, classes = cosines.topk(k)

        def from_all_shards(candidates: Tensor) -> Tensor:
            arrived = self.comm.all_to_all(candidates, splits, recv_splits=[len(embeddings)] * len(splits))
            return arrived.view(len(splits), len(embeddings), k).transpose(0, 1).flatten(1)

        best, order = from_all_shards(best).topk(k)
        return best, from_all_shards(classes + self.class_range.start).gather(1, order)

    def full_weight(self) -> Tensor:
        """Give a copy of all classes' centres, on every rank."""
        return self.comm.all_gather(self.weight.detach(), splits=self._shard_sizes)

    @torch.no_grad()
    def load_full_weight(self, weight: Tensor) -> None:
        """Take this rank's rows from all classes' centres."""
        expected = [self.num_classes, self.embedding_size]
        if list(weight.shape) != expected:
            raise ValueError(f"{self._where}: the full weight has shape {list(weight.shape)}, but needs {expected}.")
        self.weight.copy_(torch.as_tensor(weight[self.class_range.start : self.class_range.stop]))

    @property
    def _where(self) -> str:
        return f"PartialFC on rank {self.comm.rank}"

    def _generator(self) -> torch.Generator:
        """Follow torch's seed, and advance it equally on all ranks, yet draw other numbers on each."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        return torch.Generator(self.weight.device).manual_seed(seed + self.comm.rank)

    def _batch_sizes(self, embeddings: Tensor) -> tuple[list[int], bool]:
        """Give each rank's number of embeddings, and whether any needs a gradient. Check that the heads match."""
        if not embeddings.is_floating_point():
            raise TypeError(f"{self._where}: embeddings has dtype {embeddings.dtype}, not a floating-point one.")
        if embeddings.dim() != 2 or embeddings.shape[1] != self.embedding_size:
            raise ValueError(
                f"{self._where}: embeddings has shape {list(embeddings.shape)}, not [batch, {self.embedding_size}]."
            )
        head = [self.num_classes, self.embedding_size, DTYPES.index(self.weight.dtype)]
        mine = [len(embeddings), embeddings.requires_grad, *head]
        everyone = self.comm.all_gather(torch.tensor([mine], device="cpu")).tolist()
        for rank, theirs in enumerate(everyone):
            if theirs[2:] != everyone[0][2:]:
                first, other = (f"{n} classes of {d} x {DTYPES[t]}" for *_, n, d, t in (everyone[0], theirs))
                raise MismatchError(
                    f"PartialFC differs between ranks: {first} on rank 0, {other} on rank {rank}. "
                    "Build it with the same arguments everywhere; num_classes counts all ranks' classes."
                )
        return [theirs[0] for theirs in everyone], any(theirs[1] for theirs in everyone)

    def _check_range(self, labels: Tensor, counted: Tensor, splits: list[int]) -> None:
        wrong = counted & ((labels < 0) | (labels >= self.num_classes))
        if wrong.any():
            rank = next(rank for rank, part in enumerate(wrong.split(splits)) if part.any())
            raise ValueError(
                f"PartialFC: rank {rank} passed the label {int(labels[wrong][0])}, but classes run from 0 to "
                f"{self.num_classes - 1}. Correct num_classes, or mark the sample with {self.ignore_index}."
            )

    def _sample(self, positives: Tensor) -> tuple[Tensor, Tensor]:
        """Give the centres for this step, and where the rows ``positives`` of `weight` are among them."""
        if not self.training or self.sample_rate == 1:
            return self.weight, positives
        priority = torch.rand(len(self.weight), device=self.weight.device, generator=self._generator())
        priority[positives] = 2
        count = max(int(self.sample_rate * len(self.weight)), len(positives.unique()))
        chosen = priority.topk(count, sorted=False).indices.sort().values
        return self.weight[chosen], torch.searchsorted(chosen, positives)

    def _cosines(self, embeddings: Tensor, centres: Tensor, splits: list[int]) -> Tensor:
        """Give the cosines between the global batch and ``centres``, in float32 at least."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        batch = functional.all_gather(normalize(embeddings.to(dtype)), splits=splits, comm=self.comm)
        return batch @ normalize(centres.to(dtype)).T

    def _shard_record(self) -> list[int]:
        return [self.class_range.start, self.class_range.stop, self.num_classes]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}class_range"] = torch.tensor(self._shard_record(), device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Refuse another rank's shard before anything is overwritten: it usually has just the right shape."""
        record = state_dict.pop(f"{prefix}class_range", None)  # torch passes its own copy of the dict.
        start, stop, total = [0, self.num_classes, self.num_classes] if record is None else record.tolist()
        if f"{prefix}weight" in state_dict and [start, stop, total] != self._shard_record():
            held = "does not record its classes" if record is None else f"has classes {start} to {stop - 1} of {total}"
            raise ValueError(
                f"{self._where} holds classes {self.class_range.start} to {self.class_range.stop - 1} of "
                f"{self.num_classes}, but the state dict {held}. Load each rank's own, or use load_full_weight()."
            )
        super()._load_from_state_dict(state_dict, prefix, *arguments)
