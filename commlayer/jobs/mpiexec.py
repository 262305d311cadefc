"""Finds mpiexec, and the settings that make it start ranks as torchrun would."""

from __future__ import annotations

import os
import shutil
import sysconfig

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
    """Return the environment for mpiexec: this process's, without the rank variables of an outer job."""
    outer_job = {"TORCHELASTIC_RUN_ID", *(name for names in LAUNCHERS.values() for name in names)}
    return DEFAULT_VARIABLES | {name: value for name, value in os.environ.items() if name not in outer_job}


def on_loopback() -> dict[str, str]:
    """Return the variables that keep the network layers of MPICH, Intel MPI and Open MPI off other interfaces."""
    names = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "OMPI_MCA_btl_tcp_if_include", "PRTE_MCA_if_include")
    return dict.fromkeys(names, loopback_interface())


def find_mpiexec() -> str:
    """Look in this Python's environment first, activated or not, as mpi4py does for its library."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    found = shutil.which("mpiexec", path=path) or shutil.which("mpirun", path=path)
    if found is None:
        raise LaunchError("This backend's ranks are started by mpiexec. Put yours on PATH, or run: pip install mpich")
    return found
