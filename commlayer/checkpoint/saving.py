"""Saves a state. What the ranks share is stored once, and what differs is stored for each."""

from __future__ import annotations

import collections
import contextlib
import heapq
import json
import mmap
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import Tensor

from commlayer.checkpoint import folder as folders
from commlayer.checkpoint import manifest, objects, pieces
from commlayer.checkpoint.encoding import Encoder, differences, slots_of
from commlayer.checkpoint.together import Together
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.core.world import current
from commlayer.errors import CheckpointError

Folder = str | os.PathLike[str]
#: Only this many ranks write what all have, since a load keeps those files open.
_MOST_WRITERS = 64
_MADV_FREE, _MADV_HUGEPAGE = 8, 14  # A Python that was built against old headers lacks Linux's names for them.
#: Each communicator's memory for async saves. Getting new memory from the system takes longer than the copy.
_staging: weakref.WeakKeyDictionary[Communicator, mmap.mmap] = weakref.WeakKeyDictionary()


@overload
def save(
    folder: Folder, state: Mapping[str, Any], *, comm: Communicator | None = None, async_op: Literal[False] = False
) -> None: ...
@overload
def save(
    folder: Folder, state: Mapping[str, Any], *, comm: Communicator | None = None, async_op: Literal[True]
) -> Work[None]: ...
def save(
    folder: Folder, state: Mapping[str, Any], *, comm: Communicator | None = None, async_op: bool = False
) -> Work[None] | None:
    """Write ``state`` and each rank's random state to a folder that all ranks share.

    This is collective. A checkpoint that is already there stays loadable until the new one is complete.

    Args:
        folder: The folder, which is made if need be.
        state: By key, objects with ``state_dict`` and ``load_state_dict``, parameters, generators or plain data.
        comm: The communicator. The default is `commlayer.current`.
        async_op: Return a handle once the state is copied. The next save or load, and ``close``, wait for it.
    """
    together = Together(comm or current(), "checkpoint.save")
    return write(together, together.begin(folder, state), state, async_op=async_op)


def write(
    together: Together, folder: Path, state: Mapping[str, Any], head: Any = None, *, async_op: bool = False
) -> Work[None] | None:
    """``head`` is the record of a head that is saved alone, without the random state."""
    comm, encoder = together.comm, Encoder(state)
    sections: dict[str, dict[str, Any]] = {"objects": {}, "values": {}, "algorithms": {}, "random": {}}

    def encode() -> Any:
        for key, value in sorted(state.items()):
            if objects.is_stateful(value):
                sections["objects"][key] = encoder.encode(objects.state_dict_of(value, key), (key,))
                states = {name: each.state_dict() for name, each in objects.algorithms_of(value).items()}
                sections["algorithms"][key] = encoder.encode(states, (key, "algorithm"))
            else:
                sections["values"][key] = encoder.encode(value, (key,))
        if head is None:
            sections["random"]["state"] = encoder.encode(objects.random_state(comm.device), ("random state",))
        text = json.dumps(sections)
        return (text, {name: chunk.nbytes for name, chunk in encoder.pieces.items()}) if comm.rank == 0 else None

    first, sizes = together.on_all(encode)[0]
    mine, rows = _share(comm, encoder.pieces, sizes), encoder.rows

    def finish(together: Together) -> None:
        _require_all_rows(together, rows)
        merged = _merged(together.comm, json.loads(first), sections)
        _store(together, folder, {"world_size": comm.world_size, "head": head, "sections": merged}, mine)
        if async_op:  # The system may take the copy's memory back if it runs short.
            _advise(_staging[comm], _MADV_FREE)

    if not async_op:
        finish(together)
        return None
    together.on_all(lambda: mine.update(_copied(comm, mine)))
    return together.in_background(finish)


def _store(together: Together, folder: Path, contents: dict[str, Any], mine: dict[str, Tensor]) -> None:
    def commit() -> None:
        with stack:  # Release the lock before any rank returns, and so can start another save.
            folders.commit(folder, identity, manifest.text_of({"id": identity, "files": files, **contents}))

    with contextlib.ExitStack() as stack:
        draft = folders.draft(folder, of_a_head=contents["head"] is not None)
        identity, rank = together.on_first(lambda: stack.enter_context(draft)), together.comm.rank
        names = [f"{folders.subfolder(identity)}/{each:05}.safetensors" for each in range(together.comm.world_size)]
        pieces.evict(folder.glob(f"*/{rank:05}.safetensors"))
        files = dict(zip(names, together.on_all(lambda: pieces.write(folder / names[rank], mine)), strict=True))
        together.on_first(commit)


def _require_all_rows(together: Together, own: dict[str, tuple[int, int, int]]) -> None:
    everyone = together.comm.all_gather_object(own)
    for name in sorted(set().union(*everyone)):
        held = {rows.get(name) for rows in everyone}
        if None in held:
            raise CheckpointError(
                f"{together.call}: only some ranks have {name}. Use the same head and optimizer, and take the same "
                "steps, on every rank."
            )
        if {sum(stop - start for start, stop, _ in filter(None, held))} != {each[2] for each in filter(None, held)}:
            raise CheckpointError(f"{together.call}: the ranks do not hold each row of {name}. Pass the head's comm=.")


def _share(comm: Communicator, own: dict[str, Tensor], first: dict[str, int]) -> dict[str, Tensor]:
    """Return the pieces that this rank writes. Each goes to the rank with the least to write, of those that have it."""
    extra = {name: chunk.nbytes for name, chunk in own.items() if name not in first}
    everyone = comm.all_gather_object((extra, [name for name in first if name not in own]))
    holders, sizes = collections.defaultdict[str, list[int]](list), dict(first)
    for rank, (added, lacking) in enumerate(everyone):
        sizes |= added
        for name in added:
            holders[name].append(rank)
        holders.update({name: [0] for name in lacking})
    loads, writers = [0] * comm.world_size, {}
    for name, ranks in holders.items():
        writers[name] = min(ranks, key=loads.__getitem__)
        loads[writers[name]] += sizes[name]
    heap = sorted((load, rank) for rank, load in enumerate(loads))[:_MOST_WRITERS]
    for name in first:
        if name not in writers:
            load, writers[name] = heap[0]
            heapq.heapreplace(heap, (load + sizes[name], writers[name]))
    return {name: chunk for name, chunk in own.items() if writers[name] == comm.rank}


def _merged(comm: Communicator, first: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return rank 0's sections, with a list of all ranks' nodes wherever they differ."""
    keys = [(section, key) for section, trees in own.items() for key in trees]
    found = [(*key, *path) for key in keys for path in differences(first[key[0]][key[1]], own[key[0]][key[1]])]
    every = set().union(*comm.all_gather_object(found))
    paths = sorted(path for path in every if not any(path[:length] in every for length in range(2, len(path))))
    slots: dict[int, list[tuple[Any, Any]]] = {}

    def slot(sections: dict[str, Any], path: tuple[Any, ...]) -> tuple[Any, Any]:
        container, index = sections[path[0]], path[1]
        for step in path[2:]:
            if id(node := container[index]) not in slots:
                slots[id(node)] = slots_of(node)[1]
            container, index = slots[id(node)][step]
        return container, index

    everyone = comm.all_gather_object(json.dumps([container[i] for container, i in (slot(own, p) for p in paths)]))
    for path, *nodes in zip(paths, *map(json.loads, everyone), strict=True) if comm.rank == 0 else ():
        container, index = slot(first, path)
        container[index] = {"ranks": nodes}
    return first


def _copied(comm: Communicator, mine: dict[str, Tensor]) -> dict[str, Tensor]:
    sizes = [chunk.nbytes for chunk in mine.values()]
    if len(_staging.get(comm, b"")) <= sum(sizes):
        _staging[comm] = mmap.mmap(-1, sum(sizes) + 1, mmap.MAP_PRIVATE)
    _advise(memory := _staging[comm], _MADV_HUGEPAGE)
    *copies, _ = torch.frombuffer(memory, dtype=torch.uint8).split([*sizes, len(memory) - sum(sizes)])
    for copy, chunk in zip(copies, mine.values(), strict=True):
        copy.numpy()[:] = pieces.bytes_of(chunk)
    return dict(zip(mine, copies, strict=True))


def _advise(memory: mmap.mmap, advice: int) -> None:
    with contextlib.suppress(OSError):  # A kernel that refuses only costs speed or memory.
        memory.madvise(advice)
