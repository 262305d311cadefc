"""The module: its arguments, its shard and its state dict."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
from torch import Tensor

from commlayer.backend import DTYPES
from commlayer.core.arguments import Arguments, even_splits
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.nn.margins import ArcFace, Margin
from commlayer.nn.partial_fc import centres, checkpoint
from commlayer.nn.partial_fc.batch import Exchange, Outline
from commlayer.nn.partial_fc.loss import Step, margin_softmax

_SHARD_MARK = "_commlayer_shard"


def sharing_ranks(parameter: Tensor) -> frozenset[int] | None:
    """For the weight of a `PartialFC` that has run, give the ranks in the whole job that hold its shards."""
    ranks = getattr(parameter, _SHARD_MARK, None)
    return None if ranks is None else frozenset(ranks)


class PartialFC(torch.nn.Module):
    """Holds this rank's share of the class centres, and gives the loss of the global batch.

    The loss is the mean over all ranks' labels that are not ``ignore_index``, and is equal on every rank. The gradient
    of `weight` is exact. The embeddings' is ``world_size`` times exact, which data parallelism's average undoes.

    In training, a ``sample_rate`` below 1 keeps the batch's classes and fills up to that share of the shard at random.
    With ``sparse`` the gradient holds only those rows, for `commlayer.optim`. Logits beyond ``max_logits_bytes`` are
    not kept for the backward pass but computed again; None keeps all.

    All methods but `load_full_weight` are collective.
    """

    def __init__(
        self,
        embedding_size: int,
        num_classes: int,
        margin: Margin | None = None,
        sample_rate: float = 1.0,
        sparse: bool = False,
        *,
        ignore_index: int = -100,
        max_logits_bytes: int | None = 2**30,
        comm: Communicator | None = None,
    ) -> None:
        super().__init__()
        self.comm = comm or current()
        self._check = Arguments("PartialFC", self.comm.rank, self.comm.world_size)
        embedding_size = self._check.integer(embedding_size, "embedding_size")
        num_classes = self._check.integer(num_classes, "num_classes")
        if embedding_size < 1 or num_classes < 1:
            raise ValueError(
                f"PartialFC: embedding_size {embedding_size} and num_classes {num_classes} must be above 0."
            )
        if not 0 < sample_rate <= 1:
            raise ValueError(f"PartialFC: sample_rate is {sample_rate}, but is a share above 0 and at most 1.")
        if not isinstance(margin, Margin | None):
            raise TypeError(f"PartialFC: margin is {margin!r}. Pass ArcFace(), CosFace() or another nn.Margin.")
        if max_logits_bytes is not None and not (isinstance(max_logits_bytes, int | float) and max_logits_bytes >= 0):
            raise ValueError(f"PartialFC: max_logits_bytes is {max_logits_bytes!r}. Pass a number from 0 up, or None.")
        self.embedding_size = embedding_size
        self.num_classes = num_classes
        self.margin = margin or ArcFace()
        self.sample_rate = sample_rate
        self.sparse = sparse
        self.ignore_index = self._check.integer(ignore_index, "ignore_index")
        self.max_logits_bytes = max_logits_bytes
        self._exchange = Exchange(self.comm)
        self._shard_sizes = even_splits(num_classes, self.comm.world_size)
        start = sum(self._shard_sizes[: self.comm.rank])
        #: The classes whose centres are this rank's `weight`.
        self.class_range = range(start, start + self._shard_sizes[self.comm.rank])
        self.weight = torch.nn.Parameter(torch.empty(len(self.class_range), embedding_size, device=self.comm.device))
        with torch.no_grad():
            self.weight.normal_(std=0.01, generator=self._generator())

    def extra_repr(self) -> str:
        options = f"sample_rate={self.sample_rate}, sparse={self.sparse}, class_range={self.class_range}"
        return f"{self.embedding_size}, {self.num_classes}, {self.margin}, {options}"

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        embeddings = self._checked_embeddings(embeddings)
        batch = self._exchange.join(embeddings, self._checked_labels(labels, len(embeddings)), self._outline())
        if batch.needs_grad and not embeddings.requires_grad:  # Such as torch.empty(0, d): it must join the backward.
            embeddings = embeddings.detach().requires_grad_()
        sampling = (self.sample_rate, self._generator()) if self.training and self.sample_rate < 1 else (1.0, None)
        selection = centres.select(batch.labels, self.class_range, self.weight.device, *sampling)
        # Marked here, since copying or loading a head can replace the parameter.
        setattr(self.weight, _SHARD_MARK, self.comm._adapter.group.ranks)
        budget = math.inf if self.max_logits_bytes is None else self.max_logits_bytes
        return margin_softmax(embeddings, self.weight, Step(batch, selection, self.margin, self.sparse, budget))

    @torch.no_grad()
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """Give, for this rank's embeddings, the ``k`` highest cosines over all classes, and those classes."""
        if not 1 <= (k := self._check.integer(k, "k")) <= self.num_classes:
            raise ValueError(f"{self._where}: k is {k}, but must lie between 1 and num_classes, {self.num_classes}.")
        embeddings = self._checked_embeddings(embeddings)
        # An exchange of its own, so that one large query does not pad all later training steps.
        labels = torch.full((len(embeddings),), 0, device="cpu")
        batch = Exchange(self.comm).join(embeddings, labels, self._outline()._replace(ignore_index=-1, k=k))
        with torch.autocast(self.weight.device.type, enabled=False):
            best, rows = centres.nearest(batch.embeddings, self.weight, k)

        def from_all_shards(candidates: Tensor) -> Tensor:
            arrived = self.comm.all_to_all(candidates, batch.sizes, recv_splits=[len(embeddings)] * len(batch.sizes))
            return arrived.view(len(batch.sizes), len(embeddings), k).transpose(0, 1).flatten(1)

        best, order = from_all_shards(best).topk(k)
        return best, from_all_shards(rows + self.class_range.start).gather(1, order)

    def save(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Write the centres, and ``optimizer``'s state for them, to a folder that all ranks share.

        A checkpoint that is there already stays loadable until the new one is whole.
        """
        checkpoint.save(self._shard(), folder, optimizer)

    def load(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Read this rank's centres, and ``optimizer``'s state for them, as saved by any number of ranks.

        It reads insightface's checkpoints too. A missing or bad file leaves the head and ``optimizer`` unchanged.
        """
        checkpoint.load(self._shard(), folder, optimizer)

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

    def _outline(self) -> Outline:
        dtype_index, scale = DTYPES.index(self.weight.dtype), round(self.margin.scale * 1000)
        return Outline(self.num_classes, self.embedding_size, dtype_index, self.ignore_index, scale)

    def _shard(self) -> checkpoint.Shard:
        return checkpoint.Shard(self.weight, self.class_range, self._outline(), self.comm)

    def _checked_embeddings(self, embeddings: Tensor) -> Tensor:
        """Give them beside the weight, in float32 at least."""
        if not isinstance(embeddings, Tensor) or not embeddings.is_floating_point():
            raise TypeError(f"{self._where}: embeddings must be a floating-point tensor, not {_kind(embeddings)}.")
        if embeddings.dim() != 2 or embeddings.shape[1] != self.embedding_size:
            raise ValueError(
                f"{self._where}: embeddings has shape {list(embeddings.shape)}, not [batch, {self.embedding_size}]."
            )
        return embeddings.to(self.weight.device, torch.promote_types(self.weight.dtype, torch.float32))

    def _checked_labels(self, labels: Tensor, count: int) -> Tensor:
        if not isinstance(labels, Tensor) or (labels.numel() and not _holds_integers(labels)):
            raise TypeError(f"{self._where}: labels must be a tensor of integers, not {_kind(labels)}.")
        if labels.shape not in ((count,), (count, 1)):
            raise ValueError(f"{self._where}: labels has shape {list(labels.shape)}, but needs [{count}].")
        return labels.flatten()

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


def _holds_integers(t: Tensor) -> bool:
    return not (t.is_floating_point() or t.is_complex() or t.dtype is torch.bool)


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
