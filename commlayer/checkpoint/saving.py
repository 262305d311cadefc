"""Saves a training's checkpoint from all ranks."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from commlayer.checkpoint import manifest, objects
from commlayer.checkpoint.manifest import File, Manifest
from commlayer.checkpoint.tree import Encoder
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import CheckpointError
from commlayer.storage import folder as storage
from commlayer.storage.together import Together


def save(folder: str | os.PathLike[str], state: Mapping[str, Any], *, comm: Communicator | None = None) -> None:
    """Write ``state`` to a folder that all ranks share. An earlier checkpoint stays until this one is complete.

    This is collective. A value has ``state_dict()`` and ``load_state_dict()``, or is plain data. Every rank saves its
    rows of a head and of its optimizer's state, and its random state. Everything else is saved from rank 0.
    """
    together = Together(comm := comm or current(), "checkpoint.save")
    path, encoder = manifest.begin(together.call, folder, state, comm), Encoder()
    trees: dict[str, Any] = {}
    values: dict[str, Any] = {}

    def encode() -> list[str]:
        for key, value in sorted(state.items()):
            if objects.is_stateful(value):
                trees[key] = encoder.encode(objects.state_dict_of(value, key), (key,))
            else:
                before, values[key] = len(encoder.shards), encoder.encode(value, (key,))
                if len(encoder.shards) > before:
                    raise CheckpointError(f"state[{key!r}] has a head's state dict. Put the head itself in the state.")
        return sorted(encoder.shards)

    def write_common() -> File:
        file = storage.file_of(identity, "common")
        return File(file, storage.write_tensors(path / file, encoder.common), {})

    def write_own() -> File:
        own, file = Encoder(), storage.file_of(identity, f"{comm.rank:05}")
        metadata = {"random": json.dumps(own.encode(objects.random_state(comm.device), ("random",)))}
        tensors = own.common | {name: t.as_subclass(Tensor) for name, t in encoder.shards.items()}
        rows = {name: [t.place[0], t.place[0] + len(t)] for name, t in encoder.shards.items() if t.place}
        return File(file, storage.write_tensors(path / file, tensors, metadata), rows)

    for rank, names in enumerate(everyone := together.on_all(encode)):
        if odd := set(names).symmetric_difference(everyone[0]):
            raise CheckpointError(
                f"{together.call}: only one of ranks 0 and {rank} has {min(odd)}. Use the same head and optimizer, and "
                "take the same steps, on every rank."
            )
    identity = together.on_first(lambda: storage.prepare(path, lambda: manifest.read(path).id))
    with storage.abandoned_on_failure(path, identity):
        ranks = together.on_all(write_own)
        together.on_first(lambda: _require_all_rows(encoder, ranks))
        written = Manifest(identity, trees, values, together.on_first(write_common), ranks)
    together.on_first(lambda: storage.commit(path, manifest.FORMAT, written.contents()))


def _require_all_rows(encoder: Encoder, ranks: list[File]) -> None:
    for name, t in encoder.shards.items():
        if t.place and sum(stop - start for start, stop in {tuple(each.rows[name]) for each in ranks}) != t.place[1]:
            raise CheckpointError(f"the ranks that save do not hold each row of {name}. Pass the head's comm=.")
