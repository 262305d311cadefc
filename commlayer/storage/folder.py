"""A checkpoint's folder: ``manifest.json``, and the safetensors files that it names with their checksums.

A save writes its files under a new id, and then replaces the manifest. So the folder always holds one complete save.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from commlayer.errors import CheckpointError, first_line

MANIFEST = "manifest.json"
#: Each save has a folder of its own, named by its id, which also takes any temporary files.
_SHARDS_FOLDER = re.compile(r"shards-[0-9a-f]{16}")
_CURE = "Restore it, or load an earlier checkpoint."


class Format(NamedTuple):
    name: str
    version: int
    #: What errors call a checkpoint of this format.
    noun: str
    #: The first version whose manifest has a checksum.
    checked_from: int = 1


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever error its parser raises."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. {_CURE}") from None
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(f"{path} is truncated, damaged or not part of a checkpoint ({cause}). {_CURE}") from error


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Pass its folder." if folder.exists() else f"{folder} is missing.")


@contextlib.contextmanager
def manifest_in(folder: Path, kind: Format) -> Iterator[dict[str, Any]]:
    """Yield the manifest. Its checksum is compared after the block, whose own checks give more specific errors."""
    with reading(path := folder / MANIFEST):
        manifest = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or manifest.get("format") != kind.name:
            raise CheckpointError(f"{path} is not the manifest of {kind.noun}.")
        if manifest["version"] not in range(1, kind.version + 1):
            raise CheckpointError(
                f"{path} has format version {manifest['version']}, but this commlayer reads up to {kind.version}. "
                "Upgrade commlayer."
            )
        yield manifest
        is_checked = manifest["version"] >= kind.checked_from or "crc32" in manifest
        if is_checked and manifest["crc32"] != _checksum_of(manifest):
            raise ValueError("it does not match its checksum")


def inside(file: str) -> str:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise ValueError("it names a file outside its folder")
    return file


def open_tensors(path: Path, stack: contextlib.ExitStack) -> Any:
    """Open a safetensors file lazily, so that only the slices in use are read."""
    with reading(path):
        path.open("rb").close()  # safetensors reports every failure to open as a missing file.
        return stack.enter_context(safe_open(path, "pt"))


def verify(path: Path, crc32: str) -> None:
    with reading(path):
        if _checksum(path) != crc32:
            raise CheckpointError(f"{path} is damaged: it does not match its checksum in {MANIFEST}. {_CURE}")


def prepare(folder: Path, current_id: Callable[[], str]) -> str:
    """Create the folder for a new save, and return its id. This also removes the files of unfinished saves."""
    try:
        current = current_id() if (folder / MANIFEST).exists() else None
    except CheckpointError as error:
        raise CheckpointError(f"{error} It was not overwritten: remove it, or save to another folder.") from error
    if current is not None:
        _remove_shards(folder, but=current)
    identity = secrets.token_hex(8)  # Do not use a generator that the user may have seeded.
    (folder / _shards_of(identity)).mkdir(parents=True)
    return identity


def file_of(identity: str, name: str) -> str:
    return f"{_shards_of(identity)}/{name}.safetensors"


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> str:
    """Write a file, sync it to the disk, and return its checksum."""
    try:
        path.touch()
        mode = path.stat().st_mode
        save_file({key: t.detach().contiguous() for key, t in tensors.items()}, path, metadata)
        path.chmod(mode)  # safetensors makes its files private, whatever the umask.
        _sync(path)
        return _checksum(path)
    except Exception as error:
        hint = "" if path.parent.is_dir() else " All ranks must pass the same folder, on a file system that they share."
        raise CheckpointError(f"{path} cannot be written ({error}).{hint}") from error


def commit(folder: Path, kind: Format, contents: Mapping[str, Any]) -> None:
    """Sync the files, and replace the manifest atomically. Only then remove the earlier save's files."""
    draft = folder / _shards_of(contents["id"]) / MANIFEST
    manifest = {"format": kind.name, "version": kind.version, **contents}
    draft.write_text(json.dumps(manifest | {"crc32": _checksum_of(manifest)}, indent=2) + "\n", encoding="utf-8")
    for path in (draft, draft.parent, folder):
        _sync(path)
    draft.replace(folder / MANIFEST)
    _sync(folder)
    _remove_shards(folder, but=contents["id"])


@contextlib.contextmanager
def abandoned_on_failure(folder: Path, identity: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        shutil.rmtree(folder / _shards_of(identity), ignore_errors=True)
        raise


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def _checksum_of(manifest: Mapping[str, Any]) -> str:
    """Return the checksum of the manifest's values, so that an editor's line ends and indents do not matter."""
    text = json.dumps({key: value for key, value in manifest.items() if key != "crc32"}, sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}"


def _shards_of(identity: str) -> str:
    return f"shards-{identity}"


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
