"""Stores tensors as pieces of their bytes, each named by its checksum.

So equal data is stored once, any rank that has a piece can write it, and no step needs more memory than a piece.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from commlayer.checkpoint import manifest
from commlayer.errors import CheckpointError

_PIECE_BYTES = 2**22
#: The views that hold pieces' bytes, by the pieces' names.
Chunks = dict[str, Tensor]
#: Fills an array with the next bytes of a stored tensor.
Stream = Callable[[np.ndarray], None]


def chunks(t: Tensor) -> Iterator[Tensor]:
    """Yield views of at most a piece's size, which hold the elements in row-major order."""
    most = _PIECE_BYTES // t.itemsize
    if t.numel() <= most:
        if t.numel():
            yield t
    elif t.is_contiguous():
        yield from t.view(-1).split(most)
    elif rows := most // t[0].numel():
        yield from t.split(rows)
    else:
        for row in t:
            yield from chunks(row)


def bytes_of(chunk: Tensor) -> np.ndarray:
    """Return the chunk's own memory if it is contiguous on the CPU, and otherwise a copy."""
    plain = chunk.resolve_conj().resolve_neg().contiguous().cpu()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()


def checksum(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def write(path: Path, pieces: Chunks) -> str:
    """Write a safetensors file, sync it to the disk, and return its header's checksum."""
    entries, end = {}, 0
    for name, chunk in pieces.items():
        entries[name] = {"dtype": "U8", "shape": [chunk.nbytes], "data_offsets": [end, end := end + chunk.nbytes]}
    text = json.dumps(entries).encode()
    try:
        with path.open("xb", buffering=2**18) as file:
            file.write(header := len(text).to_bytes(8, "little") + text)
            started = 0
            for name, chunk in pieces.items():
                file.write((data := bytes_of(chunk)).data)
                if checksum(data) != name:
                    raise CheckpointError("A tensor has changed during the save. Stop the thread that writes to it.")
                if (written := file.tell()) - started >= _PIECE_BYTES:
                    # Linux starts to write those pages to the disk now, beside our work on the next ones.
                    with contextlib.suppress(OSError):
                        os.posix_fadvise(file.fileno(), started, written - started, os.POSIX_FADV_DONTNEED)
                    started = written
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        hint = "" if path.parent.is_dir() else " All ranks must pass the same folder, on a file system that they share."
        raise CheckpointError(f"{path} cannot be written ({error.strerror}).{hint}") from error
    return checksum(header)


def evict(paths: Iterable[Path]) -> None:
    """Free the page cache of files that a save will replace, so that it does not push out the training data's."""
    for path in paths:
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def index_of(folder: Path, files: Mapping[str, str]) -> dict[str, list[Any]]:
    """Read the files' headers, and return each piece's file, offset and size."""
    index = {}
    for name, expected in files.items():
        with manifest.reading(path := manifest.inside(folder, name)), path.open("rb") as file:
            size, header = os.fstat(file.fileno()).st_size, file.read(8)
            header += file.read(min(int.from_bytes(header, "little"), size, 100_000_000))  # That is safetensors' limit.
            if checksum(header) != expected:
                raise CheckpointError(
                    f"{path} is damaged, or is not the file that {manifest.NAME} was saved with. {manifest.CURE}"
                )
            stop = 0
            for piece, entry in json.loads(header[8:]).items():
                start, stop = entry["data_offsets"]
                index[piece] = [name, len(header) + start, stop - start]
            if size != len(header) + stop:
                raise ValueError(f"it has {size} bytes, not {len(header) + stop}")
    return index


class Files:
    """Reads pieces. A file stays open once a stream needs it, so a later save that removes it does no harm."""

    def __init__(self, folder: Path, saved: manifest.Saved, stack: contextlib.ExitStack) -> None:
        self.folder, self.saved, self.stack = folder, saved, stack
        self._open = functools.cache(self._descriptor)

    def verify(self, names: Iterable[str], rank: int, world_size: int) -> None:
        """Compare this rank's share of the pieces with their checksums."""
        scratch, ordered = np.empty(_PIECE_BYTES, np.uint8), sorted(set(names), key=self.saved.places.__getitem__)
        done, total = 0, sum(self.saved.places[name][2] for name in ordered)
        for name in ordered:
            file, _, size = self.saved.places[name]
            if done * world_size // total == rank:
                self.piece(name)[1](0, scratch[:size])
                if checksum(scratch[:size]) != name:
                    raise manifest.damaged(self.folder / file)
            done += size

    def piece(self, name: str) -> tuple[int, Callable[[int, np.ndarray], None]]:
        """Return a piece's size, and a function that fills an array from an offset in it."""
        file, start, size = self.saved.places[name]
        descriptor = self._open(file)

        def read(offset: int, out: np.ndarray) -> None:
            if os.preadv(descriptor, [out.data], start + offset) != len(out):
                raise manifest.damaged(self.folder / file)

        return size, read

    def stream(self, names: Iterable[str], offset: int = 0) -> Stream:
        pieces = collections.deque(map(self.piece, names))

        def fill(out: np.ndarray) -> None:
            nonlocal offset
            while len(out):
                while offset >= pieces[0][0]:
                    offset -= pieces.popleft()[0]
                size, read = pieces[0]
                read(offset, part := out[: size - offset])
                offset, out = offset + len(part), out[len(part) :]

        return fill

    def _descriptor(self, file: str) -> int:
        with manifest.reading(path := self.folder / file):
            return self.stack.enter_context(path.open("rb", buffering=0)).fileno()


def fill(target: Tensor, dtype: torch.dtype, streams: list[Stream]) -> None:
    """Overwrite ``target`` with the stored values, or with their mean over several streams."""
    for chunk in chunks(target):
        is_plain = chunk.is_cpu and chunk.is_contiguous() and not (chunk.is_conj() or chunk.is_neg())
        if is_plain and chunk.dtype is dtype and len(streams) == 1:
            streams[0](bytes_of(chunk))
            continue
        streams[0](bytes_of(values := torch.empty(chunk.shape, dtype=dtype, device="cpu")))
        if len(streams) > 1:
            total = values.to(torch.promote_types(dtype, torch.float64), copy=True)
            for stream in streams[1:]:
                stream(bytes_of(values))
                total += values
            values = total / len(streams)
        chunk.copy_(values)
