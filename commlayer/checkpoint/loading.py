"""Loads a training's checkpoint on all ranks. Nothing is overwritten until every file and object has been checked."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from commlayer.checkpoint import manifest, objects
from commlayer.checkpoint.manifest import Manifest
from commlayer.checkpoint.objects import Target
from commlayer.checkpoint.tree import Place, decode, shown
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import CheckpointError, first_line
from commlayer.nn.shard_tensor import ShardTensor
from commlayer.storage import folder as storage
from commlayer.storage import rows
from commlayer.storage.together import Together


def exists(folder: str | os.PathLike[str], *, comm: Communicator | None = None) -> bool:
    """Return whether the folder holds a complete checkpoint. This is collective, so all ranks get rank 0's answer."""
    path = Path(folder).expanduser() / storage.MANIFEST
    return Together(comm or current(), "checkpoint.exists").on_first(path.exists)


def load(
    folder: str | os.PathLike[str], state: Mapping[str, Any], *, comm: Communicator | None = None
) -> dict[str, Any]:
    """Restore the objects in ``state`` in place, and return a copy of ``state`` with the saved plain values.

    This is collective. The checkpoint may have more keys, and any number of ranks may have saved it. If that number is
    the same as now, each rank also gets its random state back.
    """
    together = Together(comm := comm or current(), "checkpoint.load")
    path = manifest.begin(together.call, folder, state, comm)
    saved, loaded = together.on_first(lambda: manifest.read(path)), dict(state)
    targets: dict[str, Target] = {}

    def verify() -> None:
        for each in [saved.common, *saved.ranks][comm.rank :: comm.world_size]:
            storage.verify(path / each.file, each.crc32)

    def check() -> None:
        for key, value in sorted(state.items()):
            if key not in (saved.objects if objects.is_stateful(value) else saved.values):
                raise CheckpointError(_not_saved(path, key, saved))
            if objects.is_stateful(value):
                target = targets[key] = Target(value, key)
                target.check(decode(saved.objects[key], (key,), functools.partial(files.outline, target)))
            else:
                loaded[key] = decode(saved.values[key], (key,), functools.partial(files.read, None))

    def restore() -> None:
        for key in sorted(targets, key=lambda key: _load_order(targets[key].value)):
            try:
                target = targets[key]
                target.value.load_state_dict(decode(saved.objects[key], (key,), functools.partial(files.read, target)))
            except Exception as error:
                problem = f"{shown((key,))} did not take its state ({first_line(error)})"
                raise CheckpointError(f"{problem}, so the others are partly restored.") from error
        if len(saved.ranks) == comm.world_size:
            objects.set_random_state(files.random_state(comm.rank), comm.device)

    with contextlib.ExitStack() as stack:
        files = _Files(path, saved, stack)
        for step in (verify, check, restore):
            together.on_all(step)
    return loaded


def _load_order(value: object) -> int:
    """Load modules, then optimizers, which follow their parameters' device and dtype, then schedulers and the rest."""
    return 0 if isinstance(value, torch.nn.Module) else 1 if isinstance(value, torch.optim.Optimizer) else 2


def _not_saved(path: Path, key: str, saved: Manifest) -> str:
    if key in saved.objects or key in saved.values:
        then, now = ("an object", "plain data") if key in saved.objects else ("plain data", "an object")
        return f"{path} holds {key!r} as {then}, but the state has {now} there."
    return f"{path} has no {key!r}. Its keys are {', '.join(sorted({*saved.objects, *saved.values}))}."


class _Files:
    """Reads the tensors of a checkpoint, and opens each file when it is first needed."""

    def __init__(self, folder: Path, saved: Manifest, stack: contextlib.ExitStack) -> None:
        self._saved = saved
        self._open = functools.cache(lambda file: storage.open_tensors(folder / file, stack))

    def outline(self, target: Target, kind: str, entry: Any, place: Place) -> Any:
        """Like `read`, but return a meta tensor in place of a head's rows."""
        if kind == "rows":
            return torch.empty(len(target.rows(place, *entry[1:])), entry[2], device="meta")
        return self.read(target, kind, entry, place)

    def read(self, target: Target | None, kind: str, entry: Any, place: Place) -> Any:
        if kind == "tensor":
            return self._tensor(self._saved.common.file, entry[0])
        assert target is not None
        if kind == "own":
            return target.present(place)
        t = self._rows(entry[0], wanted := target.rows(place, *entry[1:]))
        # Keep the mark for an optimizer nested in another object, which needs it to save before its next step.
        return t if isinstance(target.value, torch.optim.Optimizer) else ShardTensor.at(t, (wanted.start, entry[1]))

    def random_state(self, rank: int) -> Any:
        file = self._saved.ranks[rank].file
        tree = json.loads(self._open(file).metadata()["random"])
        return decode(tree, (), lambda _kind, entry, _place: self._tensor(file, entry[0]))

    def _tensor(self, file: str, name: str) -> Tensor:
        """Return a copy, since the file is memory-mapped and the next save removes it."""
        with torch.device("cpu"):  # safetensors reads onto the default device.
            t: Tensor = self._open(file).get_tensor(name).clone()
        return t

    def _rows(self, name: str, wanted: range) -> Tensor:
        files = {range(*each.rows[name]): each.file for each in self._saved.ranks}
        with torch.device("cpu"):
            needed = {held: file for held, file in files.items() if rows.overlap(wanted, held)}
            sources = {held: self._open(file).get_slice(name) for held, file in needed.items()}
            like: Tensor = self._open(next(iter(needed.values()), self._saved.ranks[0].file)).get_slice(name)[:1]
            result = like.new_empty(len(wanted), like.shape[1])
            for held, source in sources.items():
                rows.copy(result, wanted, source, held)
        return result
