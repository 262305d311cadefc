"""The guard, a process between the launcher and one rank: ``python -m commlayer.jobs.guard FOLDER``.

It does what launchers do not: mpiexec reports neither which rank failed first nor its status, and no launcher ends a
rank's child processes, or cleans up after being killed itself.

The guard leads the rank's process group, and writes ``<rank>.pid`` and ``<rank>.status`` into the job's folder. It
kills the group when the rank ends, or when the launcher's lock on the file ``lock`` is released.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO, NoReturn

from commlayer.launch.launchers import LAUNCHERS, SIZE_AT_LAUNCH, detect

#: Schedulers send these signals to warn of preemption. They are forwarded to the ranks, and do not end the job.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
#: The signals that the job passes on to its ranks.
FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, *WARNINGS)


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def _write(path: Path, value: int) -> None:
    with contextlib.suppress(FileNotFoundError):  # The job is over, and has removed its folder.
        scratch = path.with_suffix(".tmp")
        scratch.write_text(str(value))
        scratch.rename(path)


def _job_is_over(lock_file: IO[bytes]) -> bool:
    try:
        fcntl.lockf(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _exit_and_kill_group(status: int) -> NoReturn:
    """Exit with the rank's status, for mpiexec to see. A forked child then kills the process group."""
    gone, alive = os.pipe()
    if os.fork() == 0:
        os.close(alive)
        os.read(gone, 1)
        os.killpg(0, signal.SIGKILL)
    os._exit(status)


def main(folder: Path) -> NoReturn:
    if os.getpgrp() != os.getpid():
        os.setsid()
    for signum in FORWARDED:
        signal.signal(signum, lambda *_: None)  # Use a no-op handler, because the rank would inherit SIG_IGN.
    os.environ.pop(SIZE_AT_LAUNCH, None)  # Drop a value inherited from an outer job.
    launch = detect()
    # Scripts read torchrun's variables, whichever launcher the backend needs.
    place = (launch.rank, launch.world_size, launch.local_rank, launch.local_world_size)
    env = os.environ | dict(zip(LAUNCHERS["torchrun"], map(str, place), strict=True))
    env[SIZE_AT_LAUNCH] = str(launch.world_size)
    try:
        lock_file = (folder / "lock").open("rb")
        command = json.loads((folder / "command").read_text())
    except FileNotFoundError:
        sys.exit(1)
    rank = subprocess.Popen(command, env=env, close_fds=False)  # MPI reaches mpiexec through an inherited descriptor.
    _write(folder / f"{launch.rank}.pid", rank.pid)
    while rank.returncode is None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            rank.wait(0.25)
        if _job_is_over(lock_file):
            shutil.rmtree(folder, ignore_errors=True)  # Clean up here, in case the launcher was killed.
            os.killpg(0, signal.SIGKILL)
    _write(folder / f"{launch.rank}.status", rank.returncode)
    _exit_and_kill_group(shell_status(rank.returncode))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
