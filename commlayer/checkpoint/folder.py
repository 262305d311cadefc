"""Replaces a folder's checkpoint in one step, and keeps other jobs from destroying it.

A save writes its files into a subfolder of its own, and then moves its manifest from there into the folder. So the
folder always holds one complete save.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from commlayer.checkpoint import manifest
from commlayer.errors import CheckpointError

_SUBFOLDER = re.compile(r"shards-[0-9a-f]{16}")
#: The folders that this process is saving to. The system's lock does not keep out a process's own threads.
_locked: dict[Path, object] = {}
os.register_at_fork(after_in_child=_locked.clear)


@contextlib.contextmanager
def draft(folder: Path, *, of_a_head: bool) -> Iterator[str]:
    """Yield a new save's id. Afterwards, only the files of the folder's checkpoint are left, whichever that is."""
    folder.mkdir(parents=True, exist_ok=True)
    with _lock(folder):
        try:
            if (folder / manifest.NAME).exists() and manifest.is_of_a_head(manifest.read(folder)) != of_a_head:
                raise CheckpointError(f"{folder} holds {'a training' if of_a_head else 'a head alone'}.")
        except CheckpointError as error:
            raise CheckpointError(f"{error} It was not overwritten: remove it, or save to another folder.") from error
        _remove_others(folder)
        identity = secrets.token_hex(8)  # Do not use a generator that the user may have seeded.
        (folder / subfolder(identity)).mkdir()
        (folder / subfolder(identity) / manifest.NAME).touch()
        try:
            yield identity
        finally:
            with contextlib.suppress(OSError, CheckpointError):
                _remove_others(folder)


def subfolder(identity: str) -> str:
    return f"shards-{identity}"


def commit(folder: Path, identity: str, text: str) -> None:
    path = folder / subfolder(identity) / manifest.NAME
    try:
        with path.open("r+", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        _sync(path.parent)
        _sync(folder)
        path.replace(folder / manifest.NAME)
    except FileNotFoundError:
        raise _busy(folder) from None
    _sync(folder)


def _remove_others(folder: Path) -> None:
    """Remove the saves that the manifest does not name.

    Without locks, another job may be writing one. It can commit only with its draft manifest, so that goes first.
    """
    saves = [path for path in folder.iterdir() if _SUBFOLDER.fullmatch(path.name) and path.is_dir()]
    drafts = [path for path in saves if _has_started(path)]
    for path in drafts:
        (path / manifest.NAME).unlink(missing_ok=True)
    current = subfolder(manifest.read(folder)["id"]) if (folder / manifest.NAME).exists() else None
    for path in drafts:
        if path.name != current:
            shutil.rmtree(path, ignore_errors=True)


def _has_started(save: Path) -> bool:
    """Remove an empty subfolder at once, so that its job cannot create its draft manifest after we have looked."""
    with contextlib.suppress(OSError):
        save.rmdir()
    return save.exists()


@contextlib.contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Hold a lock that ends with the process, and that a forked child does not inherit."""
    path = folder.resolve() / ".lock"
    if _locked.setdefault(path, mine := object()) is not mine:
        raise _busy(folder)
    try:
        with path.open("ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    raise FileNotFoundError(errno.ENOENT, "The last holder has removed the file.")
            except OSError as error:  # Any other error means that the file system has no locks.
                if error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT):
                    raise _busy(folder) from None
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
    finally:
        _locked.pop(path, None)


def _busy(folder: Path) -> CheckpointError:
    return CheckpointError(f"Another job is saving to {folder}, so this save is refused. Give each job its own folder.")


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some network file systems cannot sync a folder.
        os.fsync(descriptor)
    os.close(descriptor)
