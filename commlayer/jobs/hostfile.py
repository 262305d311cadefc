"""``commlayer run --hostfile``: a job whose one local process is the mpiexec that starts the ranks on all hosts."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from commlayer.core.settings import Settings
from commlayer.errors import LaunchError
from commlayer.jobs import guard, mpiexec
from commlayer.jobs.job import Condition, Failure, Job, never
from commlayer.launch.launchers import LAUNCHERS, SIZE_AT_LAUNCH

#: After a rank has failed, mpiexec gets this long to end the job. It would wait for ever for a host that is cut off.
_CLEAN_UP_SECONDS = 5.0
_SECRET, _FORWARDED = "COMMLAYER_SECRET", "OMPI_MCA_mca_base_env_list"

# The shell script around each rank. It keeps a marker file in the job's folder until the rank succeeds, so the launcher
# can see a local rank fail. The trap lets the shell survive the signals that mpiexec forwards.
_RANK = """\
trap : {signals}
mark={folder}/$$@$(uname -n); true 2>/dev/null >"$mark"
{command} || exit
rm -f "$mark"
"""


class HostfileJob(Job):
    def __init__(self, nprocs: int, settings: Settings, hostfile: Path) -> None:
        self._hostfile, self._first_host = hostfile, _first_host(hostfile)
        super().__init__(nprocs, settings)

    def start(self, arguments: Sequence[str], variables: Mapping[str, str] | None = None) -> None:
        # Pass the variables on the command line, since Open MPI forwards none. Rank 0 runs on the first host.
        passed = {"MASTER_ADDR": self._first_host, "PYTHONUNBUFFERED": "1"}
        passed |= {name: value for name, value in os.environ.items() if name.startswith("COMMLAYER_")}
        passed[SIZE_AT_LAUNCH], env = str(self.nprocs), mpiexec.environment()
        # Every user can read a command line. MPICH forwards the secret by itself, and Open MPI does by its name.
        if passed.pop(_SECRET, None) is not None:
            env[_FORWARDED] = ";".join(filter(None, [env.get(_FORWARDED), _SECRET]))
        settings = [f"{name}={value}" for name, value in (passed | dict(variables or {})).items()]
        # Pass the command as one argument, since mpiexec would read a lone ":" as the start of another program.
        rank = _RANK.format(
            signals=" ".join(signum.name.removeprefix("SIG") for signum in guard.FORWARDED),
            folder=shlex.quote(str(self.folder)),
            command=shlex.join(["env", *settings, sys.executable, "-m", "mpi4py", *arguments]),
        )
        # The guard treats mpiexec as rank 0 of 1. The real ranks must not inherit those variables.
        place = dict(zip(LAUNCHERS["torchrun"], "0101", strict=True)) | {"TORCHELASTIC_RUN_ID": "commlayer"}
        unset = [word for name in (*place, SIZE_AT_LAUNCH) for word in ("-u", name)]
        launcher = [mpiexec.find_mpiexec(), "-machinefile", str(self._hostfile), "-n", str(self.nprocs)]
        guarded = self._guarded(["env", *unset, *launcher, "sh", "-c", rank])
        self._processes = [subprocess.Popen(guarded, env=env | place, start_new_session=True)]

    def remark(self) -> None:
        """Say nothing, since other hosts' ranks leave no marks here."""

    def wait(self, interrupted: Condition = never, failed_elsewhere: Condition = never) -> Failure | None:
        self._wait_until(lambda: interrupted() or self._a_local_rank_has_failed())
        self._wait_until(interrupted, _CLEAN_UP_SECONDS)
        if not self.running():
            return Failure(None, status) if (status := self._processes[0].returncode) else None
        if interrupted():
            return None
        # Kill mpiexec and its ssh processes.
        for process in psutil.Process(self._processes[0].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return Failure(None, 1)

    def _a_local_rank_has_failed(self) -> bool:
        marks = self.folder.glob(f"*@{socket.gethostname()}")
        return any(_has_ended(int(mark.name.partition("@")[0])) and mark.exists() for mark in marks)


def _has_ended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _first_host(hostfile: Path) -> str:
    """Return the first host in an MPICH or Open MPI host file."""
    try:
        lines = hostfile.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"Cannot read the host file {hostfile}: {getattr(error, 'strerror', error)}.") from None
    hosts: list[str] = [found[0] for line in lines if (found := re.findall(r"[^\s:]+", line.partition("#")[0]))]
    if not hosts:
        raise LaunchError(f"The host file {hostfile} names no host.")
    return hosts[0].rpartition("@")[2]
