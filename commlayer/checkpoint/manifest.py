"""What a training checkpoint's manifest holds."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from commlayer.core import pickles
from commlayer.core.communicator import Communicator
from commlayer.storage import folder as storage

FORMAT = storage.Format("commlayer.checkpoint", 1, "a training's checkpoint")


@pickles.plain
class File(NamedTuple):
    file: str
    crc32: str
    #: For each sharded tensor, the start and stop of this file's rows.
    rows: dict[str, list[int]]


@pickles.plain
class Manifest(NamedTuple):
    id: str
    #: The encoded state dict of each object, and each plain value.
    objects: dict[str, Any]
    values: dict[str, Any]
    common: File
    ranks: list[File]

    def contents(self) -> dict[str, Any]:
        return self._asdict() | {"common": self.common._asdict(), "ranks": [each._asdict() for each in self.ranks]}


def read(folder: Path) -> Manifest:
    storage.require_folder(folder)
    with storage.manifest_in(folder, FORMAT) as found:
        common, *ranks = (File(**each) for each in (found["common"], *found["ranks"]))
        for each in (common, *ranks):
            storage.inside(each.file)
        return Manifest(found["id"], found["objects"], found["values"], common, ranks)


def begin(call: str, folder: str | os.PathLike[str], state: Mapping[str, Any], comm: Communicator) -> Path:
    """Check the arguments, compare them with the other ranks', and return the folder."""
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(f'{call}: state must be a dict with text as keys, such as {{"model": model, "step": 0}}.')
    path, everyone = Path(folder).expanduser(), comm.all_gather_object(sorted(state))
    for rank, keys in enumerate(everyone):
        if keys != everyone[0]:
            raise ValueError(f"{call}: the state has the keys {everyone[0]} on rank 0, but {keys} on rank {rank}.")
    return path
