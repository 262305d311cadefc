"""Gathers the ranks' batches in one collective."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from commlayer.core.communicator import Communicator
from commlayer.errors import MismatchError

_WORD_BYTES = 8


class Outline(NamedTuple):
    """The properties that all ranks' heads must share."""

    num_classes: int
    embedding_size: int
    dtype: torch.dtype
    #: The other options that the call depends on, as text.
    options: str

    def __str__(self) -> str:
        return f"{self.num_classes} classes of {self.embedding_size} x {self.dtype} ({self.options})"

    @staticmethod
    def require_alike(outlines: list[Outline]) -> None:
        for rank, theirs in enumerate(outlines):
            if theirs != outlines[0]:
                raise MismatchError(
                    f"PartialFC differs between ranks: {outlines[0]} on rank 0, {theirs} on rank {rank}. "
                    "Use the same arguments everywhere; num_classes counts all ranks' classes."
                )


@dataclass(frozen=True)
class GlobalBatch:
    """All ranks' samples that are not ignored, in rank order."""

    embeddings: Tensor
    #: The labels are on the CPU, so that code which depends on them does not synchronise with the device.
    labels: Tensor
    #: Whether any rank's embeddings need a gradient.
    needs_grad: bool
    #: Each rank's number of samples, ignored ones included.
    sizes: list[int]
    comm: Communicator
    _capacity: int
    _slots: Tensor

    def own_share(self, gradient: Tensor) -> Tensor:
        """Sum the ranks' gradients of `embeddings`, and return the rows of this rank's samples."""
        padded = gradient.new_zeros(self.comm.world_size * self._capacity, gradient.shape[1])
        return self.comm.reduce_scatter(padded.index_copy_(0, self._slots, gradient))[: self.sizes[self.comm.rank]]

    def own_entries(self, values: Tensor) -> Tensor:
        """Take this rank's entries from a tensor with one value for each global sample. Ignored samples get 0."""
        padded = values.new_zeros(self.comm.world_size * self._capacity).index_copy_(0, self._slots, values)
        return padded[self.comm.rank * self._capacity :][: self.sizes[self.comm.rank]].clone()

    def joined(self, values: Tensor) -> Tensor:
        """Gather each rank's values for its own samples into one value for each global sample."""
        padded = torch.nn.functional.pad(values, (0, self._capacity - len(values)))
        return self.comm.all_gather(padded).index_select(0, self._slots)


class Exchange:
    """Gathers the batch. Each rank sends one buffer of 64-bit words: a header, its labels, and its embeddings' bytes.

    The buffer has room for the largest batch so far. If a header shows a larger one, all ranks grow it and send again.
    The first buffer is only a header, so heads that differ are found before buffers of different sizes are exchanged.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self._capacity = 0

    def join(self, embeddings: Tensor, labels: Tensor, outline: Outline, ignore_index: int) -> GlobalBatch:
        """Gather the global batch. This synchronises with the device once, and once more if the buffer has to grow."""
        header = [
            len(embeddings),
            embeddings.requires_grad and torch.is_grad_enabled(),
            zlib.crc32(str(outline).encode()),
        ]
        integers, floats = self._all_gather(header, labels, embeddings.detach(), ignore_index)
        headers = integers[:, : len(header)].tolist()
        if len({theirs[2] for theirs in headers}) > 1:
            Outline.require_alike(self._comm.all_gather_object(outline))
        sizes = [theirs[0] for theirs in headers]
        if max(sizes) > self._capacity:
            self._capacity = max(sizes)
            return self.join(embeddings, labels, outline, ignore_index)

        labels = integers[:, len(header) :]
        counted = labels != ignore_index
        _check_range(labels, counted, outline.num_classes, ignore_index)
        slots = counted.flatten().nonzero()[:, 0].to(embeddings.device, non_blocking=True)
        joined = floats.reshape(-1, outline.embedding_size).index_select(0, slots)
        needs_grad = any(theirs[1] for theirs in headers)
        return GlobalBatch(joined, labels[counted], needs_grad, sizes, self._comm, self._capacity, slots)

    def _all_gather(self, header: list[int], labels: Tensor, embeddings: Tensor, padding: int) -> tuple[Tensor, Tensor]:
        """Return two tensors with a row for each rank: the headers and labels, on the CPU, and the embeddings."""
        integers, floats = len(header) + self._capacity, self._capacity * embeddings.shape[1]
        words = integers + -(-floats * embeddings.element_size() // _WORD_BYTES)
        buffer = embeddings.new_zeros(words, dtype=torch.int64)
        buffer[:integers].copy_(torch.tensor(header + [padding] * self._capacity, device="cpu"), non_blocking=True)
        if 0 < len(labels) <= self._capacity:
            buffer[len(header) :][: len(labels)].copy_(labels, non_blocking=buffer.is_cuda)
            buffer[integers:].view(embeddings.dtype)[: embeddings.numel()].copy_(embeddings.flatten())
        everyone = self._comm.all_gather(buffer[None])
        return everyone[:, :integers].cpu(), everyone[:, integers:].view(embeddings.dtype)[:, :floats]


def _check_range(labels: Tensor, counted: Tensor, num_classes: int, ignore_index: int) -> None:
    wrong = counted & ((labels < 0) | (labels >= num_classes))
    if wrong.any():
        rank, position = wrong.nonzero()[0].tolist()
        raise ValueError(
            f"PartialFC: rank {rank} passed the label {int(labels[rank, position])}, but classes run from 0 to "
            f"{num_classes - 1}. Correct num_classes, or mark the sample with {ignore_index}."
        )
