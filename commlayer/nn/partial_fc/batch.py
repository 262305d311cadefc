"""Joins the ranks' batches."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from commlayer.core import collectives, streams
from commlayer.core.communicator import Communicator
from commlayer.errors import MismatchError

_WORD_BYTES = 8
#: In the record of a graph's refused labels, this marks a sample that has had none.
_NO_LABEL = -(2**63)

#: Fills the header in a step whose ranks send no note.
_NO_NOTE = [0] * 9
Integers = NDArray[np.int64]


def require_alike(comm: Communicator, outline: str) -> None:
    """Compare the ranks' descriptions of the sizes and options that their heads must share."""
    for rank, theirs in enumerate(outlines := comm.all_gather_object(outline)):
        if theirs != outlines[0]:
            raise MismatchError(
                f"PartialFC differs between ranks: {outlines[0]} on rank 0, {theirs} on rank {rank}. "
                "Use the same arguments everywhere; num_classes counts all ranks' classes."
            )


class GlobalBatch(NamedTuple):
    """All ranks' samples, in rank order.

    Ignored samples are left out. In a CUDA graph, whose sizes are fixed, they stay, as zeros with the label -1.
    """

    embeddings: Tensor
    labels: Tensor
    #: Whether any rank's embeddings need a gradient.
    needs_grad: bool
    #: Each rank's number of samples, ignored ones included.
    sizes: list[int]
    comm: Communicator
    #: The labels again, except in a CUDA graph. Code that reads these does not wait for the GPU.
    host_labels: Integers | None = None
    #: The samples' indices among all ranks' samples, if any were left out.
    indices: Tensor | None = None
    #: In a CUDA graph, whether each sample counts.
    counts: Tensor | None = None
    #: Each rank's note, if they have sent one.
    notes: NDArray[np.float64] | None = None

    def own_share(self, gradient: Tensor) -> Tensor:
        """Sum the ranks' gradients of `embeddings`, and return this rank's rows, times the number of ranks."""
        everyone, ranks = self._with_ignored(gradient), self.comm.world_size
        return everyone if ranks == 1 else self.comm.reduce_scatter(everyone, splits=self.sizes).mul_(ranks)

    def own_entries(self, values: Tensor) -> Tensor:
        """Take this rank's entries from a tensor with one value for each global sample. Ignored samples get 0."""
        return torch.split(self._with_ignored(values), self.sizes)[self.comm.rank].clone()

    def joined(self, values: Tensor) -> Tensor:
        """Gather each rank's values for its own samples into one value for each global sample."""
        everyone = gathered(self.comm, values, self.sizes)
        return everyone if self.indices is None else everyone.index_select(0, self.indices)

    def _with_ignored(self, t: Tensor) -> Tensor:
        if self.indices is None:
            return t
        return t.new_zeros(sum(self.sizes), *t.shape[1:]).index_copy_(0, self.indices, t)


class _Agreement(NamedTuple):
    """What the ranks found in their last step outside a CUDA graph. A capture relies on it."""

    header: list[int]
    sizes: list[int]
    needs_grad: bool
    ignore_index: int
    #: For each global sample, the last label that a replay has refused.
    refused: Tensor


class Exchange:
    """Gathers the batch. Each rank sends one buffer of 64-bit words: a header, its labels, and its embeddings' bytes.

    The buffer has room for the largest batch so far. If a header shows a larger one, all ranks grow it and send again.
    The first buffer is only a header, so heads that differ are found before buffers of different sizes are exchanged.
    On NCCL, reading a buffer would wait for the GPU. So there it goes between the hosts, and the embeddings follow.
    """

    def __init__(self, comm: Communicator, num_classes: int) -> None:
        self._comm, self._num_classes = comm, num_classes
        self._capacity = 0
        self._agreement: _Agreement | None = None
        self._captured: list[_Agreement] = []

    @property
    def was_captured(self) -> bool:
        return bool(self._captured)

    def join(
        self,
        embeddings: Tensor,
        labels: Tensor,
        outline: str,
        ignore_index: int,
        *,
        can_mask: bool = True,
        note: list[float] | None = None,
    ) -> GlobalBatch:
        """Gather the global batch. ``can_mask`` says whether a CUDA graph may keep ignored samples in it, as zeros.

        ``note`` is `ShardCheck.note`'s, and travels in the header. All ranks pass one, or none does.
        """
        needs_grad = embeddings.requires_grad and torch.is_grad_enabled()
        header, embeddings = [len(embeddings), needs_grad, zlib.crc32(outline.encode())], embeddings.detach()
        if streams.is_capturing():
            return self._join_in_a_graph(header, embeddings, labels, ignore_index, can_mask)
        self.check_replays()
        own = labels.to("cpu", torch.int64).numpy()
        words = header + (_NO_NOTE if note is None else np.array(note).view(np.int64).tolist())
        while True:
            integers, floats = self._all_gather(words, own, embeddings)
            sizes, wishes, checksums = integers[:, : len(header)].T.tolist()
            if len(set(checksums)) > 1:
                require_alike(self._comm, outline)
            if max(sizes) <= self._capacity:
                break
            self._capacity = max(sizes)

        everyone = np.concatenate([row[len(words) :][:size] for row, size in zip(integers, sizes, strict=True)])
        is_ignored = everyone == ignore_index
        is_wrong = ~is_ignored & ((everyone < 0) | (everyone >= self._num_classes))
        _check_labels(everyone, is_wrong, sizes, self._num_classes, ignore_index)
        if floats is None:
            joined = gathered(self._comm, embeddings, sizes)
            if self._agreement is None or self._agreement[:3] != (header, sizes, any(wishes)):
                with torch.inference_mode(False):
                    refused = torch.full((len(joined),), _NO_LABEL, device=joined.device)
                self._agreement = _Agreement(header, sizes, any(wishes), ignore_index, refused)
        else:
            joined = torch.cat([floats[rank, :size] for rank, size in enumerate(sizes)])
        indices = None
        if is_ignored.any():
            everyone, indices = everyone[~is_ignored], _on(joined.device, np.flatnonzero(~is_ignored))
            joined = joined.index_select(0, indices)
        notes = None if note is None else integers[:, len(header) : len(words)].copy().view(np.float64)
        return GlobalBatch(
            joined, _on(joined.device, everyone), any(wishes), sizes, self._comm, everyone, indices, notes=notes
        )

    def check_replays(self) -> None:
        """Raise for a label that a replay of a CUDA graph has refused. All ranks' replays saw the same labels."""
        for _, sizes, _, ignore_index, refused in self._captured:
            labels = refused.cpu().numpy().copy()
            refused.fill_(_NO_LABEL)
            _check_labels(labels, labels != _NO_LABEL, sizes, self._num_classes, ignore_index, " to a CUDA graph")

    def _all_gather(self, header: list[int], labels: Integers, embeddings: Tensor) -> tuple[Integers, Tensor | None]:
        """Return a row for each rank with its header and labels, and the ranks' embeddings unless those must follow."""
        fits, context = len(labels) <= self._capacity, self._comm.context
        integers = np.zeros(len(header) + self._capacity, np.int64)
        integers[: len(header)] = header
        if fits:
            integers[len(header) :][: len(labels)] = labels
        if self._comm.world_size == 1:
            return integers[None], None
        if context.transport.enqueues:
            return context.on_host().call(collectives.all_gather, integers[None], None, None, False), None
        count, shape = len(integers), (self._capacity, embeddings.shape[1])
        words = count + -(-shape[0] * shape[1] * embeddings.element_size() // _WORD_BYTES)
        buffer = embeddings.new_zeros(words, dtype=torch.int64)
        buffer[:count] = torch.from_numpy(integers)
        if fits:
            buffer[count:].view(embeddings.dtype)[: embeddings.numel()] = embeddings.flatten()
        everyone = self._comm.all_gather(buffer).view(-1, words)
        floats = everyone[:, count:].view(embeddings.dtype)[:, : shape[0] * shape[1]].unflatten(1, shape)
        return everyone[:, :count].cpu().numpy(), floats

    def _join_in_a_graph(
        self, header: list[int], embeddings: Tensor, labels: Tensor, ignore_index: int, can_mask: bool
    ) -> GlobalBatch:
        comm, agreement = self._comm, self._agreement
        if comm.world_size > 1 and not comm.context.transport.enqueues:
            comm.context.executor.require_no_capture("PartialFC")
        if agreement is None or agreement.header != header:
            reason = "the ranks must first agree on its sizes and options, in a step like it just before the capture"
            raise streams.capture_refusal("PartialFC", comm.rank, reason)
        if labels.device != embeddings.device:
            raise streams.capture_refusal("PartialFC", comm.rank, "its labels are not on the head's GPU")
        if not any(agreement is each for each in self._captured):
            self._captured.append(agreement)
        joined, everyone = (gathered(comm, t, agreement.sizes) for t in (embeddings, labels.long()))
        is_ignored = everyone == ignore_index
        is_skipped = (everyone.clamp(0, self._num_classes - 1) != everyone) | is_ignored
        is_refused = is_skipped != is_ignored if can_mask else is_skipped
        torch.where(is_refused, everyone, agreement.refused, out=agreement.refused)
        joined, everyone = torch.where(is_skipped[:, None], 0, joined), torch.where(is_skipped, -1, everyone)
        return GlobalBatch(joined, everyone, agreement.needs_grad, agreement.sizes, comm, counts=~is_skipped)


def gathered(comm: Communicator, t: Tensor, splits: list[int] | None = None) -> Tensor:
    """Like ``all_gather``, but a lone rank gets ``t`` itself, which saves a small head a tenth of its time."""
    return t if comm.world_size == 1 else comm.all_gather(t, splits=splits)


def _on(device: torch.device, values: Integers) -> Tensor:
    """Return a tensor of the values. A copy from pinned memory does not wait for the GPU."""
    t = torch.from_numpy(values)
    return (t.pin_memory() if device.type == "cuda" else t).to(device, non_blocking=True)


def _check_labels(
    labels: Integers, is_wrong: NDArray[np.bool_], sizes: list[int], num_classes: int, ignore_index: int, to: str = ""
) -> None:
    if not is_wrong.any():
        return
    index = is_wrong.argmax()
    passed = f"PartialFC: rank {np.cumsum(sizes).searchsorted(index, 'right')} passed the label {labels[index]}{to}"
    if labels[index] == ignore_index:
        raise ValueError(
            f"{passed}, which cannot keep an ignored sample out of an adaptive margin's statistics. Run steps that "
            "have such samples outside the graph."
        )
    raise ValueError(
        f"{passed}, but classes run from 0 to {num_classes - 1}. Correct num_classes, or mark the sample with "
        f"{ignore_index}."
    )
