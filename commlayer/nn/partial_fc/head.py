"""The PartialFC module: its arguments, its shard of the centres and its state dict."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from commlayer import compat, dynamo, patches
from commlayer.checkpoint import head as checkpoint
from commlayer.core import streams
from commlayer.core.arguments import ArgumentChecker, even_splits
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.nn import torch_hooks
from commlayer.nn.margins import AdaptiveMargin, ArcFace, Margin, described
from commlayer.nn.partial_fc import centres
from commlayer.nn.partial_fc.batch import Exchange, GlobalBatch, require_alike
from commlayer.nn.partial_fc.distinct import ShardCheck
from commlayer.nn.partial_fc.loss import Step, margin_softmax
from commlayer.shard_tensor import ShardTensor
from commlayer.shards import Sharded


class PartialFC(Sharded):
    """A margin-softmax head that holds this rank's share of the class centres, and computes the global batch's loss.

    The loss is the mean over all ranks' samples, and is equal on every rank. The gradient of `weight` is exact. The
    embeddings' gradient is ``world_size`` times the exact one, which data parallelism's average undoes. All methods but
    `load_full_weight` are collective.

    Args:
        embedding_size: The width of an embedding.
        num_classes: The number of classes on all ranks together.
        margin: The margin. The default is `ArcFace`.
        sample_rate: In training, the share of each shard that takes part. The batch's own classes always do, and the
            rest are drawn at random.
        sparse: Whether the gradient holds only the sampled rows, for the optimizers in `commlayer.optim`.
        ignore_index: The label of samples that do not count.
        max_logits_bytes: Logits beyond this size are recomputed in the backward pass. None keeps all of them.
        comm: The communicator. The default is `commlayer.current`.
        compute_dtype: The dtype of the matrix products' inputs. The default is float32, under autocast too.
        sub_centers: The number of centres for each class. A class's cosine is the largest of theirs.
        label_smoothing: As in ``cross_entropy``, over the classes that take part in the step.
        interclass_threshold: Other classes' cosines above this value count as 0.
        dtype: The centres' dtype. bfloat16 halves their memory, and `commlayer.optim` then rounds stochastically.
    """

    def __init__(
        self,
        embedding_size: int,
        num_classes: int,
        margin: Margin | AdaptiveMargin | None = None,
        sample_rate: float = 1.0,
        sparse: bool = False,
        *,
        ignore_index: int = -100,
        max_logits_bytes: int | None = 2**30,
        comm: Communicator | None = None,
        compute_dtype: torch.dtype | None = None,
        sub_centers: int = 1,
        label_smoothing: float = 0.0,
        interclass_threshold: float | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        patches.apply(patches.Trigger.HEAD)
        self.comm = comm or current()
        self._check = ArgumentChecker("PartialFC", self.comm.rank, self.comm.world_size)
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
        if compute_dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
            raise ValueError(f"PartialFC: compute_dtype is {compute_dtype!r}. Pass torch.bfloat16, float16 or float32.")
        if dtype not in (None, torch.float32, torch.bfloat16, torch.float64):
            raise ValueError(
                f"PartialFC: dtype is {dtype!r}. The centres are torch.float32, bfloat16 or float64. For float16 "
                "products, pass compute_dtype."
            )
        if (sub_centers := self._check.integer(sub_centers, "sub_centers")) < 1:
            raise ValueError(f"PartialFC: sub_centers is {sub_centers}, but a class needs at least 1 centre.")
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"PartialFC: label_smoothing is {label_smoothing}, but is a share from 0 to 1.")
        if interclass_threshold is not None and not 0 < interclass_threshold <= 1:
            raise ValueError(
                f"PartialFC: interclass_threshold is {interclass_threshold}, but is a cosine above 0 and at most 1. "
                "None turns it off."
            )
        self.compute_dtype, self.sub_centers = compute_dtype, sub_centers
        self.label_smoothing, self.interclass_threshold = label_smoothing, interclass_threshold
        #: The last step's top-1 accuracy over the global batch, before the margin, among the classes that took part.
        self.accuracy = torch.full((), torch.nan, device=self.comm.device)
        self.embedding_size = embedding_size
        self.num_classes = num_classes
        self.margin = margin.to(self.comm.device) if isinstance(margin, AdaptiveMargin) else margin or ArcFace()
        self.sample_rate = sample_rate
        self.sparse = sparse
        self.ignore_index = self._check.integer(ignore_index, "ignore_index")
        self.max_logits_bytes = max_logits_bytes
        self._exchange, self._shard_check = Exchange(self.comm, num_classes), ShardCheck()
        self._shard_sizes = even_splits(num_classes, self.comm.world_size)
        start = sum(self._shard_sizes[: self.comm.rank])
        #: The classes whose centres are this rank's `weight`.
        self.class_range = range(start, start + self._shard_sizes[self.comm.rank])
        rows = len(self.class_range) * sub_centers
        self.weight = torch.nn.Parameter(torch.empty(rows, embedding_size, dtype=dtype, device=self.comm.device))
        with torch.no_grad():
            self.weight.normal_(std=0.01, generator=self._generator())

    def __setattr__(self, name: str, value: Any) -> None:
        if compat.is_instance(value, "torch.distributed.tensor", "DTensor") and self.comm.world_size > 1:
            raise torch_hooks.fsdp_refusal("ignored_params={head.weight} to fully_shard")
        # Describe the margin now, before it can store anything that depends on this rank's samples.
        if name == "margin":
            self._margin_text = described(value)
            self._modules.pop(name, None)  # torch would refuse to replace a submodule with a plain object.
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        names = ("sample_rate", "sparse", "class_range", "compute_dtype", "sub_centers", "label_smoothing")
        options = [f"{name}={getattr(self, name)}" for name in (*names, "interclass_threshold")]
        # torch already prints a submodule.
        margin = [] if isinstance(self.margin, AdaptiveMargin) else [str(self.margin)]
        return ", ".join([str(self.embedding_size), str(self.num_classes), *margin, *options])

    @dynamo.untraced
    def forward(self, embeddings: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
        """Return the loss of the global batch.

        With ``reduction="none"``, return the losses of this rank's samples. Ranks may weight theirs differently.
        """
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'{self._where}: reduction is {reduction!r}. Pass "mean", "sum" or "none".')
        embeddings = self._checked_embeddings(embeddings)
        rate = float(self.sample_rate if self.training else 1)
        threshold = None if self.interclass_threshold is None else float(self.interclass_threshold)
        options = self.compute_dtype, float(self.label_smoothing), threshold, reduction
        adapts = isinstance(self.margin, AdaptiveMargin) and self.margin.training
        mode = " in eval()" if isinstance(self.margin, AdaptiveMargin) and not adapts else ""
        outline = self._outline(
            f"margin = {self._margin_text}{mode}, sample rate in this step = {rate}, sparse = {bool(self.sparse)}, "
            f"ignore_index = {self.ignore_index}, compute_dtype = {options[0]}, label_smoothing = {options[1]}, "
            f"interclass_threshold = {threshold}, reduction = {reduction}"
        )
        labels = self._checked_labels(labels, len(embeddings))
        note = self._shard_check.note(self)
        batch = self._exchange.join(embeddings, labels, outline, self.ignore_index, can_mask=not adapts, note=note)
        if batch.notes is not None:
            self._shard_check.compare(self, batch.notes)
        # A placeholder such as torch.empty(0, d) must join the backward collective too.
        if batch.needs_grad and not embeddings.requires_grad:
            embeddings = embeddings.detach().requires_grad_()
        selection = self._selection(batch, rate)
        budget = math.inf if self.max_logits_bytes is None else self.max_logits_bytes
        step = Step(batch, selection, self.margin, self.sparse, budget, *options)
        loss, accuracy = margin_softmax(embeddings, self.weight, step)
        self._shard_check.end_call(self, batch.host_labels, None if reduction == "none" else loss)
        if self._exchange.was_captured:  # Replays write to this tensor, so it must stay.
            with torch.inference_mode():
                self.accuracy.copy_(accuracy)
        else:
            self.accuracy = accuracy
        return loss

    @torch.no_grad()
    @dynamo.untraced
    def predict(self, embeddings: Tensor, k: int = 1) -> tuple[Tensor, Tensor]:
        """Return the ``k`` highest cosines over all classes, and those classes, for this rank's embeddings."""
        if not 1 <= (k := self._check.integer(k, "k")) <= self.num_classes:
            raise ValueError(f"{self._where}: k is {k}, but must lie between 1 and num_classes, {self.num_classes}.")
        embeddings = self._checked_embeddings(embeddings)
        self._exchange.check_replays()
        # Use a new Exchange, so that one large query does not grow the buffer of all later training steps.
        labels = torch.full((len(embeddings),), 0, device="cpu")
        batch = Exchange(self.comm, self.num_classes).join(embeddings, labels, self._outline(f"k = {k}"), -1)
        with torch.autocast(self.weight.device.type, enabled=False):
            best, rows = centres.nearest(batch.embeddings, self.weight, k, self.sub_centers)

        def from_all_shards(candidates: Tensor) -> Tensor:
            arrived = self.comm.all_to_all(candidates, batch.sizes, recv_splits=[len(embeddings)] * len(batch.sizes))
            return arrived.view(len(batch.sizes), len(embeddings), k).transpose(0, 1).flatten(1)

        best, order = from_all_shards(best).topk(k)
        return best, from_all_shards(rows + self.class_range.start).gather(1, order)

    def save(self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None) -> None:
        """Write the centres, the margin's state and ``optimizer``'s state for the centres to a shared folder.

        A checkpoint that is already there stays loadable until the new one is complete.
        """
        self._require_alike()
        checkpoint.save(self, folder, optimizer)

    def load(
        self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None = None, extend: bool = False
    ) -> None:
        """Read this rank's centres, and ``optimizer``'s state for them, as saved by any number of ranks.

        This reads insightface's checkpoints too. A missing or bad file leaves the head and ``optimizer`` unchanged.
        With ``extend``, the checkpoint may have fewer classes. The others keep their centres, with zero optimizer
        state.
        """
        self._require_alike()
        checkpoint.load(self, folder, optimizer, extend=extend)

    def full_weight(self) -> Tensor:
        """Return a copy of all classes' centres, on every rank."""
        return self.comm.all_gather(self.weight.detach(), splits=[n * self.sub_centers for n in self._shard_sizes])

    @torch.no_grad()
    def load_full_weight(self, weight: Tensor) -> None:
        """Copy this rank's rows from a matrix of all classes' centres."""
        expected = [self.num_classes * self.sub_centers, self.embedding_size]
        if list(weight.shape) != expected:
            raise ValueError(f"{self._where}: the full weight has shape {list(weight.shape)}, but needs {expected}.")
        rows = weight[self.class_range.start * self.sub_centers : self.class_range.stop * self.sub_centers]
        self.weight.copy_(torch.as_tensor(rows, dtype=self.weight.dtype, device=self.weight.device))
        self._shard_check.start_from(self)

    @property
    def _where(self) -> str:
        return f"PartialFC on rank {self.comm.rank}"

    def _generator(self) -> torch.Generator:
        """Return a generator that follows torch's seed but differs by rank. torch's advances alike on all ranks."""
        seed = int(torch.randint(2**62, (), device="cpu"))
        return torch.Generator(self.weight.device).manual_seed(seed + self.comm.rank)

    def _selection(self, batch: GlobalBatch, rate: float) -> centres.Selection:
        classes, device, samples = self.class_range, self.weight.device, len(batch.labels)
        count = int(rate * len(classes))
        if batch.host_labels is None:
            smallest, largest = self._shard_sizes[-1], self._shard_sizes[0]
            if rate < 1 and int(rate * smallest) < samples:
                reason = (
                    f"a rank samples only {int(rate * smallest)} classes, and the labels of a global batch of "
                    f"{samples} may need more. A higher sample_rate avoids that"
                )
                raise streams.capture_refusal("PartialFC", self.comm.rank, reason)
            # A replay advances only the GPU's default generator, which may be seeded alike on all ranks. So they all
            # draw equally many numbers, and each starts at another offset in them.
            first, size, generator = self.comm.rank, largest + self.comm.world_size, None
        else:
            if count < samples:
                labels = batch.host_labels
                count = max(count, len(np.unique(labels[(labels >= classes.start) & (labels < classes.stop)])))
            first, size, generator = 0, len(classes) + 1, self._generator() if rate < 1 else None

        def draw() -> Tensor:
            return torch.rand(size, dtype=torch.float32, device=device, generator=generator)[first:][: len(classes) + 1]

        return centres.select(batch.labels, classes, self.sub_centers, count, draw)

    def _outline(self, options: str) -> str:
        """Describe what all ranks' heads must share in a call that has these further options."""
        sizes = f"{self.num_classes} classes of {self.embedding_size} x {self.weight.dtype}"
        return f"{sizes} (sub_centers = {self.sub_centers}, {options})"

    def _require_alike(self) -> None:
        self._exchange.check_replays()
        require_alike(self.comm, self._outline("in a checkpoint"))

    def _checked_embeddings(self, embeddings: Tensor) -> Tensor:
        """Check the embeddings, and return them on the weight's device, in float32 or wider."""
        if not isinstance(embeddings, Tensor) or not embeddings.is_floating_point():
            raise TypeError(f"{self._where}: embeddings must be a floating-point tensor, not {_kind(embeddings)}.")
        if embeddings.dim() != 2 or embeddings.shape[1] != self.embedding_size:
            raise ValueError(
                f"{self._where}: embeddings has shape {list(embeddings.shape)}, not [batch, {self.embedding_size}]."
            )
        return embeddings.to(self.weight.device, torch.promote_types(self.weight.dtype, torch.float32)).contiguous()

    def _checked_labels(self, labels: Tensor, count: int) -> Tensor:
        if not isinstance(labels, Tensor) or (labels.numel() and not _holds_integers(labels)):
            raise TypeError(f"{self._where}: labels must be a tensor of integers, not {_kind(labels)}.")
        if labels.shape not in ((count,), (count, 1)):
            raise ValueError(f"{self._where}: labels has shape {list(labels.shape)}, but needs [{count}].")
        return labels.flatten()

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """List ``class_range`` too, for ``set_state_dict``. It is not a real buffer, since DDP would broadcast that."""
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse:
            yield f"{prefix}.class_range".lstrip("."), self._shard_record()

    def _shard_record(self) -> Tensor:
        return torch.tensor([self.class_range.start, self.class_range.stop, self.num_classes], device="cpu")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._exchange.check_replays()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if f"{prefix}weight" in destination:  # A parametrization moves the weight to another key.
            destination[f"{prefix}weight"] = ShardTensor.mark(destination[f"{prefix}weight"], self)
        destination[f"{prefix}class_range"] = ShardTensor.at(self._shard_record(), None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Refuse another rank's shard before anything is overwritten. torch would not, since the shape usually fits."""
        record = state_dict.pop(f"{prefix}class_range", None)  # torch passes a copy of the dict, so popping is safe.
        start, stop, total = [0, self.num_classes, self.num_classes] if record is None else record.tolist()
        if f"{prefix}weight" in state_dict and [start, stop, total] != self._shard_record().tolist():
            held = "does not record its classes" if record is None else f"has classes {start} to {stop - 1} of {total}"
            raise ValueError(
                f"{self._where} holds classes {self.class_range.start} to {self.class_range.stop - 1} of "
                f"{self.num_classes}, but the state dict {held}. Load each rank's own, or use load_full_weight()."
            )
        # Unwrap it, or assign=True would make a ShardTensor the parameter.
        if isinstance(weight := state_dict.get(f"{prefix}weight"), ShardTensor):
            state_dict[f"{prefix}weight"] = weight.as_subclass(Tensor)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._shard_check.start_from(self)


def _holds_integers(t: Tensor) -> bool:
    return not (t.is_floating_point() or t.is_complex() or t.dtype is torch.bool)


def _kind(value: object) -> object:
    return value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
