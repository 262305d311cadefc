"""The shared-memory file of a group.

The file is in /dev/shm, but has no name there. Rank 0 creates it, and the other ranks open it through rank 0's entry in
/proc, which only the same user may do. So it vanishes with its last process, however that process ends.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from commlayer.backend import Group, LaunchError

FOLDER = "/dev/shm"

_SLOT_BYTES, _RING_BYTES = 128 << 10, 128 << 10
_MOST_BYTES = 8 << 20


class Layout(NamedTuple):
    slot_bytes: int
    ring_bytes: int


#: Returns the file's size for a number of ranks and a layout.
Measure = Callable[[int, int, int], int]


@contextlib.contextmanager
def shared_file(group: Group, measure: Measure) -> Iterator[tuple[int, Layout]]:
    """Yield a descriptor of the file, and its layout. Every member calls this, and if one fails, all raise."""
    with contextlib.ExitStack() as stack:
        problem = ""
        if group.rank == 0:
            try:
                fd, layout = _create(group.world_size, measure, stack)
                group.store.set("shm/file", json.dumps([f"/proc/{os.getpid()}/fd/{fd}", _identity(fd), layout]))
            except LaunchError as error:
                problem = str(error)
                group.store.set("shm/file", "null")
        elif (offer := json.loads(group.store.get("shm/file"))) is not None:
            try:
                fd, layout = _open(Path(offer[0]), offer[1], stack), Layout(*offer[2])
            except OSError as error:
                problem = (
                    f"rank {group.ranks[group.rank]} cannot open rank {group.ranks[0]}'s shared memory ({error}). "
                    "Start all ranks as one user and in one container, or use gloo."
                )
        if problem := _first_problem(group, problem):
            raise LaunchError(f"Backend 'shm' cannot start: {problem}")
        yield fd, layout


def choose_layout(world_size: int, free_bytes: int, measure: Measure) -> Layout:
    """Shrink the slots and the rings until they fit. There is one ring for each ordered pair of ranks."""
    slot, ring = _SLOT_BYTES, _RING_BYTES
    # Leave room: a job may have a group for each pair of ranks, and its data loaders use /dev/shm too.
    room = min(_MOST_BYTES, free_bytes * min(world_size, 64) // 256)
    while measure(world_size, slot, ring) > room:
        slot_may_shrink = slot // 2 >= max(4096, 64 * world_size)
        if ring > 128 and (ring * (world_size - 1) > slot or not slot_may_shrink):
            ring //= 2
        elif slot_may_shrink:
            slot //= 2
        else:
            break
    return Layout(slot, ring)


def _create(world_size: int, measure: Measure, stack: contextlib.ExitStack) -> tuple[int, Layout]:
    try:
        fd = stack.enter_context(tempfile.TemporaryFile(dir=FOLDER, prefix="commlayer-")).fileno()  # noqa: SIM115
        free = shutil.disk_usage(FOLDER).free
    except OSError as error:
        raise LaunchError(
            f"no file can be made in {FOLDER} ({error.strerror}). Mount it writable, or use gloo."
        ) from None
    layout = choose_layout(world_size, free, measure)
    nbytes = measure(world_size, *layout)
    try:
        os.posix_fallocate(fd, 0, nbytes)  # Allocate now, since a page that is missing later would cause a bus error.
    except OSError as error:
        raise LaunchError(
            f"{world_size} ranks need {-(-nbytes // 1024)} KiB in {FOLDER}, which has {free // 1024} KiB free "
            f"({error.strerror}). Remove files from it, enlarge it (docker run --shm-size=1g), or use gloo."
        ) from None
    return fd, layout


def _open(path: Path, identity: list[int], stack: contextlib.ExitStack) -> int:
    """Open rank 0's file, and check its identity: in another container the same pid is some other process."""
    if _identity(path) != identity:
        raise OSError(f"{path} is another file here")
    return stack.enter_context(path.open("r+b", buffering=0)).fileno()


def _identity(file: int | Path) -> list[int]:
    status = os.stat(file)  # noqa: PTH116
    return [status.st_dev, status.st_ino]


def _first_problem(group: Group, problem: str) -> str:
    """Return the first problem of any rank. This also keeps rank 0's file open until all ranks have opened it."""
    group.store.append("shm/problems", f"{problem}\n" if problem else "")  # type: ignore[attr-defined]
    if group.store.add("shm/answers", 1) == group.world_size:
        group.store.set("shm/verdict", group.store.get("shm/problems").decode().partition("\n")[0])
    return group.store.get("shm/verdict").decode()
