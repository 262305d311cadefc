"""Finds mpiexec, and the settings that make it start ranks as torchrun would."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path

from commlayer.environment import loopback_interface
from commlayer.errors import LaunchError
from commlayer.launch.launchers import LAUNCHERS

#: Open MPI 4 and 5 otherwise refuse root and more ranks than cores, and pin each rank's threads to a single core.
#: Other libraries ignore these. The user's own values win.
DEFAULT_VARIABLES = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}


def environment() -> dict[str, str]:
    """Give mpiexec's: this process's, without the variables in which an outer job gave it a rank."""
    outer_job = {"TORCHELASTIC_RUN_ID", *(name for names in LAUNCHERS.values() for name in names)}
    return DEFAULT_VARIABLES | {name: value for name, value in os.environ.items() if name not in outer_job}


def on_loopback() -> dict[str, str]:
    """Give the variables that keep the network layers of MPICH, Intel MPI and Open MPI off other interfaces."""
    names = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "OMPI_MCA_btl_tcp_if_include", "PRTE_MCA_if_include")
    return dict.fromkeys(names, loopback_interface())


def across_hosts(hostfile: Path, nprocs: int, arguments: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Give the command that starts ``python *arguments`` on the hosts in an MPICH or Open MPI host file."""
    try:
        lines = hostfile.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"Cannot read the host file {hostfile}: {getattr(error, 'strerror', error)}.") from None
    hosts = [found[0] for line in lines if (found := re.findall(r"[^\s:]+", line.partition("#")[0]))]
    if not hosts:
        raise LaunchError(f"The host file {hostfile} names no host.")
    # Open MPI passes on no variables by itself. Rank 0 runs on the first host, and tells the others its port.
    passed = {"MASTER_ADDR": hosts[0].rpartition("@")[2], "PYTHONUNBUFFERED": "1"}
    passed |= {name: value for name, value in os.environ.items() if name.startswith("COMMLAYER_")} | dict(variables)
    settings = [f"{name}={value}" for name, value in passed.items()]
    # In one argument, since mpiexec would take a lone ":" for the start of another program.
    rank = shlex.join(["exec", "env", *settings, sys.executable, "-m", "mpi4py", *arguments])
    return [find_mpiexec(), "-machinefile", str(hostfile), "-n", str(nprocs), "sh", "-c", rank]


def find_mpiexec() -> str:
    """Look in this Python's environment first, activated or not, as mpi4py does for its library."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    found = shutil.which("mpiexec", path=path) or shutil.which("mpirun", path=path)
    if found is None:
        raise LaunchError("This backend's ranks are started by mpiexec. Put yours on PATH, or run: pip install mpich")
    return found
