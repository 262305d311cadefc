"""commlayer's own layout: a JSON manifest, and a safetensors file from each rank that has classes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from commlayer.errors import CheckpointError
from commlayer.nn.partial_fc.checkpoint.contents import WEIGHT, Contents, OptimizerState, Part, Scalar, reading

MANIFEST = "manifest.json"
_FORMAT, _VERSION = "commlayer.PartialFC", 1
#: Each save has a folder of its own, named by its id, which also takes any temporary files.
_SHARDS_FOLDER = re.compile(r"shards-[0-9a-f]{16}")


def part_of(identity: str, rank: int, classes: range) -> Part:
    return Part(f"{_shards_of(identity)}/{rank:05}.safetensors", classes.start, classes.stop)


def survey(folder: Path) -> Contents:
    path = folder / MANIFEST
    with reading(path):
        manifest = _manifest(path)
        optimizer = manifest["optimizer"]
        if optimizer is not None:
            scalars = {key: Scalar(**scalar) for key, scalar in optimizer["scalars"].items()}
            optimizer = OptimizerState(optimizer["kind"], optimizer["rows"], scalars)
        parts = [Part(**part) for part in manifest["shards"]]
        edges = [0, *(edge for part in parts for edge in (part.start, part.stop)), manifest["num_classes"]]
        if edges[::2] != edges[1::2] or any(a > b for a, b in itertools.pairwise(edges)):
            raise ValueError("its shards do not hold each class once")
        if any(Path(part.file).is_absolute() or ".." in Path(part.file).parts for part in parts):
            raise ValueError("it names a file outside its folder")
        return Contents(manifest["id"], manifest["num_classes"], manifest["embedding_size"], parts, optimizer)


def open_part(folder: Path, contents: Contents, part: Part, stack: contextlib.ExitStack) -> dict[str, Any]:
    """Give the weight and the optimizer's rows, of which only the slices that are taken get read."""
    path = folder / part.file
    with reading(path):
        path.open("rb").close()  # safetensors reports every failure to open as a missing file.
        file = stack.enter_context(safe_open(path, "pt"))
        if not _label(contents.id, part).items() <= (file.metadata() or {}).items():
            raise CheckpointError(
                f"{path} is not the shard with classes {part.start} to {part.stop - 1} that {MANIFEST} was saved with. "
                "Copy a checkpoint's folder as a whole."
            )
        keys = contents.optimizer.rows if contents.optimizer else []
        found = {key: file.get_slice(_stored(key)) for key in (WEIGHT, *keys)}
        for key, rows in found.items():
            if rows.get_shape() != [part.stop - part.start, contents.embedding_size]:
                raise ValueError(f"{key} has shape {rows.get_shape()}")
        return found


def prepare(folder: Path, identity: str) -> None:
    """Make room for a save. This also frees the space of saves that never ended."""
    if (folder / MANIFEST).exists():
        try:
            current = survey(folder).id
        except CheckpointError as error:
            raise CheckpointError(f"{error} It was not overwritten: remove it, or save to another folder.") from error
        _remove_shards(folder, but=current)
    (folder / _shards_of(identity)).mkdir(parents=True)


def write_part(folder: Path, identity: str, part: Part, tensors: Mapping[str, Tensor]) -> None:
    path = folder / part.file
    try:
        path.touch()
        mode = path.stat().st_mode
        save_file({_stored(key): t.detach().contiguous() for key, t in tensors.items()}, path, _label(identity, part))
        path.chmod(mode)  # safetensors makes its files private, whatever the umask.
        _sync(path)
    except Exception as error:
        hint = "" if path.parent.is_dir() else " All ranks must pass the same folder, on a file system that they share."
        raise CheckpointError(f"{path} cannot be written ({error}).{hint}") from error


def commit(folder: Path, contents: Contents) -> None:
    """Replace the manifest in one step, once all that it names is on the disk. Only then drop the earlier shards."""
    draft = folder / _shards_of(contents.id) / MANIFEST
    manifest = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(contents)}
    draft.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    for path in (draft, draft.parent, folder):
        _sync(path)
    draft.replace(folder / MANIFEST)
    _sync(folder)
    _remove_shards(folder, but=contents.id)


def abandon(folder: Path, identity: str) -> None:
    shutil.rmtree(folder / _shards_of(identity), ignore_errors=True)


def _manifest(path: Path) -> dict[str, Any]:
    manifest = json.loads(path.read_bytes())
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a head's checkpoint.")
    if manifest["version"] != _VERSION:
        raise CheckpointError(
            f"{path} has format version {manifest['version']}, but this commlayer reads {_VERSION}. Upgrade commlayer."
        )
    return manifest


def _shards_of(identity: str) -> str:
    return f"shards-{identity}"


def _stored(key: str) -> str:
    return key if key == WEIGHT else f"optimizer.{key}"


def _label(identity: str, part: Part) -> dict[str, str]:
    return {"id": identity, "start": str(part.start), "stop": str(part.stop)}


def _remove_shards(folder: Path, *, but: str) -> None:
    for path in folder.iterdir():
        if _SHARDS_FOLDER.fullmatch(path.name) and path.name != _shards_of(but):
            shutil.rmtree(path, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
