"""commlayer's own layout: a JSON manifest, and a safetensors file from each rank that has classes."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from commlayer.errors import CheckpointError
from commlayer.nn.partial_fc.checkpoint.contents import WEIGHT, Contents, MarginState, OptimizerState, Part, Scalar
from commlayer.storage import folder as storage

FORMAT = storage.Format("commlayer.PartialFC", 2, "a head's checkpoint", checked_from=2)


def inspect(folder: Path) -> Contents:
    with storage.manifest_in(folder, FORMAT) as manifest:
        optimizer, margin = manifest["optimizer"], manifest.get("margin") and MarginState(**manifest["margin"])
        if optimizer is not None:
            scalars = {key: Scalar(**scalar) for key, scalar in optimizer["scalars"].items()}
            optimizer = OptimizerState(optimizer["kind"], optimizer["rows"], scalars)
        parts = [Part(**part) for part in manifest["shards"]]
        edges = [0, *(edge for part in parts for edge in (part.start, part.stop)), manifest["num_classes"]]
        if edges[::2] != edges[1::2] or any(a > b for a, b in itertools.pairwise(edges)):
            raise ValueError("its shards do not hold each class once")
        for each in (*parts, *filter(None, [margin])):
            storage.inside(each.file)
        sizes = manifest["num_classes"], manifest["embedding_size"]
        return Contents(manifest["id"], *sizes, parts, optimizer, manifest.get("sub_centers", 1), margin)


def open_part(folder: Path, contents: Contents, part: Part, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Open a file's weight and optimizer rows lazily, so that only the slices in use are read."""
    file = storage.open_tensors(path := folder / part.file, stack)
    with storage.reading(path):
        if not _label(contents.id, part.start, part.stop).items() <= (file.metadata() or {}).items():
            raise CheckpointError(
                f"{path} is not the shard with classes {part.start} to {part.stop - 1} that {storage.MANIFEST} was "
                "saved with. Copy a checkpoint's folder as a whole."
            )
        keys = contents.optimizer.rows if contents.optimizer else []
        found = {key: file.get_slice(_stored(key)) for key in (WEIGHT, *keys)}
        for key, rows in found.items():
            if rows.get_shape() != [(part.stop - part.start) * contents.sub_centers, contents.embedding_size]:
                raise ValueError(f"{key} has shape {rows.get_shape()}")
        return found


def write_part(folder: Path, identity: str, rank: int, classes: range, tensors: Mapping[str, Tensor]) -> Part:
    file, label = storage.file_of(identity, f"{rank:05}"), _label(identity, classes.start, classes.stop)
    crc32 = storage.write_tensors(folder / file, {_stored(key): t for key, t in tensors.items()}, label)
    return Part(file, classes.start, classes.stop, crc32)


def _stored(key: str) -> str:
    return key if key == WEIGHT else f"optimizer.{key}"


def _label(identity: str, start: int, stop: int) -> dict[str, str]:
    return {"id": identity, "start": str(start), "stop": str(stop)}
