"""Saves a state. What the ranks share is stored once, and what differs is stored for each."""

from __future__ import annotations

import collections
import contextlib
import heapq
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, overload

from commlayer.checkpoint import folder as folders
from commlayer.checkpoint import manifest, objects, pieces
from commlayer.checkpoint.encoding import Encoder, differences, slots_of
from commlayer.checkpoint.pieces import Chunks
from commlayer.checkpoint.together import Folder, Together
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work
from commlayer.core.world import current
from commlayer.errors import CheckpointError

#: Only this many ranks write what all have, since a load keeps those files open.
_MOST_WRITERS = 64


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

    def finish(together: Together, chunks: Chunks) -> None:
        _require_all_rows(together, rows)
        merged = _merged(together.comm, json.loads(first), sections)
        _store(together, folder, {"world_size": together.comm.world_size, "head": head, "sections": merged}, chunks)

    if async_op:
        return together.in_background(finish, mine)
    finish(together, mine)
    return None


def _store(together: Together, folder: Path, contents: dict[str, Any], mine: Chunks) -> None:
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
        if not all(name in rows for rows in everyone):
            raise CheckpointError(
                f"{together.call}: only some ranks have {name}. Use the same head and optimizer, and take the same "
                "steps, on every rank."
            )
        held = {rows[name] for rows in everyone}
        if {sum(stop - start for start, stop, _ in held)} != {total for _, _, total in held}:
            raise CheckpointError(f"{together.call}: the ranks do not hold each row of {name}. Pass the head's comm=.")


def _share(comm: Communicator, own: Chunks, first: dict[str, int]) -> Chunks:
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
