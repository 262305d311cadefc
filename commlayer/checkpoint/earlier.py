"""Reads the formats of earlier releases, by presenting each as a checkpoint of today's."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from commlayer import compat
from commlayer.checkpoint import manifest, pieces
from commlayer.checkpoint.manifest import Saved
from commlayer.errors import CheckpointError


class Tensors:
    """Finds tensors in memory-mapped files, and describes each as one piece."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.index: dict[str, list[Any]] = {}
        self.open = functools.cache(self._open)

    def get(self, file: str, *keys: Any) -> Any:
        content = self.open(file)
        with manifest.reading(self.folder / file), torch.device("cpu"):  # safetensors reads onto the default device.
            if file.endswith(".pt"):
                return functools.reduce(lambda inner, key: inner[key], keys, content)
            return content.get_tensor(*keys)

    def node(self, file: str, *keys: Any, **more: Any) -> Any:
        t, name = self.get(file, *keys), json.dumps([file, *keys])
        self.index[name] = [file, *keys]
        return {"tensor": {"dtype": str(t.dtype), "shape": list(t.shape), "pieces": [name], **more}}

    def rows(self, shards: list[list[Any]]) -> Any:
        """Describe a matrix from its shards, each given as its file and its keys there."""
        *starts, total = np.cumsum([0, *(len(self.get(*shard)) for shard in shards)]).tolist()
        return {"ranks": [self.node(*s, rows=[start, total, True]) for s, start in zip(shards, starts, strict=True)]}

    def _open(self, file: str) -> Any:
        from safetensors import safe_open  # Only the earlier formats need this package.

        with manifest.reading(path := manifest.inside(self.folder, file)):
            path.open("rb").close()  # safetensors reports every failure to open as a missing file.
            return compat.load_data(path) if file.endswith(".pt") else safe_open(path, "pt")


class Files(pieces.Files):
    def verify(self, names: Iterable[str], rank: int, world_size: int) -> None:
        for file, crc32 in list((self.saved.whole_files or {}).items())[rank::world_size]:
            with manifest.reading(path := self.folder / file), path.open("rb") as stream:
                value = 0
                while crc32 is not None and (block := stream.read(1 << 20)):
                    value = zlib.crc32(block, value)
                if crc32 not in (None, f"{value:08x}"):
                    raise manifest.damaged(path)

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors(self.folder)

    def piece(self, name: str) -> tuple[int, Callable[[int, np.ndarray], None]]:
        data = pieces.bytes_of(self._tensors.get(*self.saved.places[name]).detach())
        return len(data), lambda offset, out: np.copyto(out, data[offset : offset + len(out)])


def inspect(folder: Path, found: Mapping[str, Any]) -> Saved:
    return (_head if found["format"] == manifest.HEAD_FORMAT else _training)(Tensors(folder), found)


def _training(tensors: Tensors, found: Mapping[str, Any]) -> Saved:
    """Read training format 1, which has rank 0's values, and each rank's rows and random state."""

    def converted(node: Any, file: str) -> Any:
        if isinstance(node, list):
            return [converted(each, file) for each in node]
        match node:
            case {"tensor": [name]}:
                return tensors.node(file, name)
            case {"strided": [name, strides]}:
                return tensors.node(file, name, strides=strides)
            case {"numpy": [name, *rest]}:
                return {"numpy": [tensors.node(file, name), *rest]}
            case {"rows": [name, total, _]}:
                return {"ranks": [tensors.node(r["file"], name, rows=[r["rows"][name][0], total, True]) for r in ranks]}
            case dict():
                return {kind: converted(entry, file) for kind, entry in node.items()}
        return node

    common, ranks = found["common"], found["ranks"]
    sections = {
        kind: {key: converted(n, common["file"]) for key, n in found[kind].items()} for kind in ("objects", "values")
    }
    drawn = [converted(json.loads(tensors.open(each["file"]).metadata()["random"]), each["file"]) for each in ranks]
    sections |= {"algorithms": {}, "random": {"state": {"ranks": drawn}}}
    return Saved(len(ranks), sections, None, tensors.index, {each["file"]: each["crc32"] for each in (common, *ranks)})


def _head(tensors: Tensors, found: Mapping[str, Any]) -> Saved:
    """Read head formats 1 and 2, which have a file for each rank that has classes."""
    shards, optimizer, margin = found["shards"], found["optimizer"], found.get("margin") or {}
    for shard in shards:
        label = {"id": found["id"], "start": str(shard["start"]), "stop": str(shard["stop"])}
        if not label.items() <= (tensors.open(shard["file"]).metadata() or {}).items():
            raise CheckpointError(
                f"{tensors.folder / shard['file']} is not the shard with classes {shard['start']} to "
                f"{shard['stop'] - 1} that {manifest.NAME} was saved with. Copy a checkpoint's folder as a whole."
            )
    files, held = [shard["file"] for shard in shards], optimizer or {}
    state = {key: tensors.rows([[file, f"optimizer.{key}"] for file in files]) for key in held.get("rows", ())}
    for key, each in held.get("scalars", {}).items():
        state[key] = {"scalar": [each["value"], f"torch.{each['dtype']}"]} if each["dtype"] else each["value"]
    keys = tensors.open(margin["file"]).keys() if margin else ()
    entries = {"weight": tensors.rows([[file, "weight"] for file in files])}
    entries |= {f"margin.{key}": tensors.node(margin["file"], key) for key in keys}
    about = {"sub_centers": found.get("sub_centers", 1), "margin": margin.get("kind")}
    saved = head_alone(tensors, about | {"optimizer": optimizer and {"kind": optimizer["kind"]}}, entries, state)
    return saved._replace(whole_files={each["file"]: each.get("crc32") for each in filter(None, (*shards, margin))})


def head_alone(tensors: Tensors, about: dict[str, Any], entries: dict[str, Any], state: dict[str, Any]) -> Saved:
    """Describe what `PartialFC.save` would have written, from the nodes of the head's entries and optimizer state."""
    first = entries["weight"]["ranks"][0]["tensor"]
    about |= {"num_classes": first["rows"][1] // about["sub_centers"], "embedding_size": first["shape"][1]}
    entries = {"weight": entries["weight"], "class_range": {"own": None}} | entries
    objects = {"head": {"ordered": [[list(pair) for pair in entries.items()], None]}}
    if about["optimizer"]:
        objects["head's optimizer"] = {"dict": [[list(pair) for pair in state.items()], None]}
    return Saved(0, {"objects": objects, "values": {}, "algorithms": {}, "random": {}}, about, tensors.index, {})
