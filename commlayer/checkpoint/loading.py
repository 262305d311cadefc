"""Loads a checkpoint. Nothing is overwritten until every rank has checked and opened all that it needs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from commlayer.checkpoint import earlier, insightface, manifest, objects, pieces
from commlayer.checkpoint.decoding import Decoder
from commlayer.checkpoint.encoding import pieces_in
from commlayer.checkpoint.manifest import Saved
from commlayer.checkpoint.together import Folder, Together
from commlayer.core.communicator import Communicator
from commlayer.core.world import current
from commlayer.errors import CheckpointError, first_line

T = TypeVar("T")
#: The state with its loaded plain values, and the steps that overwrite its objects, each with the text of its failure.
_Plan = tuple[dict[str, Any], list[tuple[str, Callable[[], object]]]]
#: How often a load starts again because a save has replaced the checkpoint under it.
_ATTEMPTS = 4


def exists(folder: Folder, *, comm: Communicator | None = None) -> bool:
    """Return whether the folder holds a complete checkpoint. This is collective, so all ranks get rank 0's answer."""
    together = Together(comm or current(), "checkpoint.exists")
    return together.on_first((together.begin(folder, {}) / manifest.NAME).exists)


def load(
    folder: Folder,
    state: Mapping[str, Any],
    *,
    comm: Communicator | None = None,
    random_state: bool | None = None,
    extend: bool = False,
) -> dict[str, Any]:
    """Restore the objects, parameters and generators in ``state`` in place, and return it with the saved plain values.

    This is collective. The checkpoint may have more keys, and any number of ranks may have saved it.

    Args:
        folder: A folder that all ranks share.
        state: What to restore, by key. A plain value is only a placeholder.
        comm: The communicator. The default is `commlayer.current`.
        random_state: Whether to restore each rank's random state. None does so if as many ranks saved the checkpoint,
            and ``state`` has all of its keys.
        extend: Whether a head may have more classes than were saved. The new ones keep their centres.
    """
    together = Together(comm or current(), "checkpoint.load")
    path = together.begin(folder, state)
    return restore(together, path, lambda: inspect(path), lambda _: state, random_state=random_state, extend=extend)


def read(folder: Folder, key: str) -> Any:
    """Return one entry, in a process with no communicator. An object comes as its state dict, and a head whole.

    A value that differs between the ranks comes as it does in a load on another number of them.
    """
    path = Path(folder).expanduser()

    def attempt() -> Any:
        saved = inspect(path)
        is_plain = key in saved.sections["values"]
        node = _node(path, saved, "values" if is_plain else "objects", key)
        with contextlib.ExitStack() as stack, manifest.reading(path / manifest.NAME), torch.device("cpu"):
            (files := _files(path, saved, stack)).verify(pieces_in(node), 0, 1)
            value = (decoder := Decoder(files, None, None)).root(node, key, None, None, is_plain=is_plain)
            for write in decoder.writes:
                write()
            return value

    return _while_replaced(attempt, lambda: _stamp(path))


def inspect(folder: Path) -> Saved:
    if not folder.is_dir():
        raise CheckpointError(f"{folder} is a file. Pass its folder." if folder.exists() else f"{folder} is missing.")
    if insightface.layout_in(folder):
        raise CheckpointError(
            f"{folder} holds insightface's checkpoint. Load its centres with head.load(folder, optimizer), and the "
            "rest with torch.load."
        )
    found = manifest.read(folder)
    with manifest.reading(folder / manifest.NAME):
        if (found["format"], found["version"]) != (manifest.FORMAT, manifest.VERSION):
            return earlier.inspect(folder, found)
        return Saved(found["world_size"], found["sections"], found["head"], pieces.index_of(folder, found["files"]))


def restore(
    together: Together,
    folder: Path,
    find: Callable[[], Saved],
    state_for: Callable[[Saved], Mapping[str, Any]],
    *,
    random_state: bool | None = None,
    extend: bool = False,
) -> dict[str, Any]:
    """Load the checkpoint that ``find`` returns on rank 0 into the state that ``state_for`` chooses."""

    def prepare() -> _Plan:
        files = _files(folder, saved := together.on_first(find), stack)
        return together.on_each(lambda: _plan(together.comm, files, state_for(saved), random_state, extend))

    def apply() -> None:
        for what, step in steps:
            try:
                step()
            except Exception as error:
                raise CheckpointError(f"{what} ({first_line(error)}), so the state is partly restored.") from error

    # Inference mode would spoil new optimizer state.
    with contextlib.ExitStack() as stack, torch.inference_mode(False), torch.no_grad():
        loaded, steps = _while_replaced(prepare, lambda: together.on_first(lambda: _stamp(folder)))
        together.on_all(apply)
    return loaded


def _plan(
    comm: Communicator, files: pieces.Files, state: Mapping[str, Any], random_state: bool | None, extend: bool
) -> _Plan:
    """Check all that can be checked, and change nothing."""
    saved, sections = files.saved, files.saved.sections
    rank = comm.rank if saved.world_size == comm.world_size else None
    if random_state and (rank is None or not sections["random"]):
        raise CheckpointError(
            f"{files.folder} has no random state for {comm.world_size} ranks. Leave out random_state."
        )
    if random_state is None:
        random_state = rank is not None and state.keys() >= {*sections["objects"], *sections["values"]}
    kinds = {key: "objects" if objects.is_stateful(value) else "values" for key, value in state.items()}
    nodes = {key: _node(files.folder, saved, kinds[key], key) for key in sorted(state)}
    own = {key: sections["algorithms"][key] for key in nodes if key in sections["algorithms"]}
    files.verify(pieces_in([[*nodes.values()], [*own.values()], sections["random"]]), comm.rank, comm.world_size)

    decoder, loaded, later = Decoder(files, rank, objects.heads_in(state), extend=extend), dict(state), []
    kept_equal = objects.wrapped_parameters(averaged=False)
    for key in sorted(nodes, key=lambda key: _load_order(state[key])):
        if kinds[key] == "values":
            loaded[key] = decoder.root(nodes[key], key, None, state[key], is_plain=True)
            continue
        value, present = state[key], objects.state_dict_of(state[key], key)
        averages = not kept_equal.isdisjoint(objects.held_parameters(value))
        decoded = decoder.root(nodes[key], key, value, present, is_plain=False, averages=averages)
        objects.require_fit(value, key, present, decoded)
        problem = f"{objects.shown((key,))} did not take its state"
        later.append((problem, functools.partial(objects.load_state_dict, value, decoded)))
        if algorithms := objects.algorithms_of(value):
            now, first = {name: each.state_dict() for name, each in algorithms.items()}, next(iter(algorithms.values()))
            held = {} if rank is None or key not in own else decoder.root(own[key], key, first, now, is_plain=False)
            for name, algorithm in algorithms.items():
                later.append((problem, functools.partial(algorithm.load_state_dict, held.get(name, {}))))
    if random_state and sections["random"]:
        drawn = decoder.root(sections["random"]["state"], "random state", None, None, is_plain=True)
        later.append(("The random state was refused", functools.partial(objects.set_random_state, drawn, comm.device)))
    return loaded, [(f"Reading from {files.folder} broke off", write) for write in decoder.writes] + later


def _files(folder: Path, saved: Saved, stack: contextlib.ExitStack) -> pieces.Files:
    return (pieces.Files if saved.whole_files is None else earlier.Files)(folder, saved, stack)


def _node(folder: Path, saved: Saved, kind: str, key: str) -> Any:
    if key in saved.sections[kind]:
        return saved.sections[kind][key]
    if key in (keys := sorted({*saved.sections["objects"], *saved.sections["values"]})):
        then, now = ("an object", "plain data") if kind == "values" else ("plain data", "an object")
        raise CheckpointError(f"{folder} holds {key!r} as {then}, but the state has {now} there.")
    raise CheckpointError(f"{folder} has no {key!r}. Its keys are {', '.join(keys)}.")


def _load_order(value: object) -> int:
    """Load modules, then optimizers, which follow their parameters' device and dtype, then schedulers and the rest."""
    return 0 if isinstance(value, torch.nn.Module) else 1 if isinstance(value, torch.optim.Optimizer) else 2


def _while_replaced(attempt: Callable[[], T], stamp: Callable[[], object]) -> T:
    """Try again after an error if a save has replaced the manifest meanwhile, and so has removed the earlier files."""
    for _ in range(_ATTEMPTS - 1):
        before = stamp()
        try:
            return attempt()
        except CheckpointError:
            if stamp() == before:
                raise
    return attempt()


def _stamp(folder: Path) -> object:
    with contextlib.suppress(OSError):
        return (status := (folder / manifest.NAME).stat()).st_ino, status.st_mtime_ns
    return None
