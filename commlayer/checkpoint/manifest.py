"""``manifest.json``, which says what a checkpoint holds. docs/checkpoints.md has the format."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from commlayer.core import pickles
from commlayer.errors import CheckpointError, first_line

NAME = "manifest.json"
FORMAT, HEAD_FORMAT, VERSION = "commlayer.checkpoint", "commlayer.PartialFC", 2
CURE = "Restore it, or load an earlier checkpoint."


@pickles.plain
class Saved(NamedTuple):
    """A checkpoint of any format, as rank 0 finds it."""

    world_size: int
    #: The encoded state by key: of ``objects``, plain ``values``, their ``algorithms``, and the ``random`` generators.
    sections: dict[str, dict[str, Any]]
    #: What `PartialFC.save` records of its head, or None for a training.
    head: dict[str, Any] | None
    #: Where each piece lies: a file with an offset and a size. In earlier formats, a file with the keys of a tensor.
    places: dict[str, list[Any]]
    #: Only in earlier formats: each file's CRC-32, if it has one.
    whole_files: dict[str, str | None] | None = None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file in whatever error its parser raises."""
    try:
        yield
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. {CURE}") from None
    except Exception as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise CheckpointError(f"{path} is truncated, damaged or not part of a checkpoint ({cause}). {CURE}") from error


def damaged(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: it does not match its checksum. {CURE}")


def read(folder: Path) -> dict[str, Any]:
    with reading(path := folder / NAME):
        found = json.loads(path.read_bytes())
        if not isinstance(found, dict) or found.get("format") not in (FORMAT, HEAD_FORMAT):
            raise CheckpointError(f"{path} is not the manifest of a checkpoint.")
        if found["version"] not in range(1, VERSION + 1):
            raise CheckpointError(
                f"{path} has format version {found['version']}, but this commlayer reads up to {VERSION}. "
                "Upgrade commlayer."
            )
        is_checked = (found["format"], found["version"]) != (HEAD_FORMAT, 1) or "crc32" in found
        if is_checked and found["crc32"] != _checksum_of(found):
            raise ValueError("it does not match its checksum")
        return found


def text_of(contents: Mapping[str, Any]) -> str:
    manifest = {"format": FORMAT, "version": VERSION, **contents}
    return json.dumps(manifest | {"crc32": _checksum_of(manifest)}) + "\n"


def is_of_a_head(found: Mapping[str, Any]) -> bool:
    return found["format"] == HEAD_FORMAT or found.get("head") is not None


def inside(folder: Path, file: str) -> Path:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise CheckpointError(f"{folder / NAME} names a file outside its folder.")
    return folder / file


def _checksum_of(manifest: Mapping[str, Any]) -> str:
    """Return the checksum of the manifest's values, so that an editor's line ends and indents do not matter."""
    text = json.dumps({key: value for key, value in manifest.items() if key != "crc32"}, sort_keys=True)
    return f"{zlib.crc32(text.encode()):08x}"
