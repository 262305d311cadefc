"""Reads a process's place in the job from the variables that its launcher set."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from commlayer.errors import LaunchError


@dataclass(frozen=True)
class Launch:
    """A process's place in its job. A value that the launcher does not provide is None."""

    #: One of none, torchrun (anything that sets RANK and WORLD_SIZE), horovod, openmpi, mvapich, mpich, slurm and pmi
    #: (an MPI launcher that gives the rank alone).
    launcher: str = "none"
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = 0
    local_world_size: int | None = 1
    master_addr: str | None = None
    master_port: int | None = None


class Variables(NamedTuple):
    """The names under which a launcher passes each value."""

    rank: str
    world_size: str
    local_rank: str
    local_world_size: str


#: In the order in which they are tried. Slurm comes last, since the others may run inside one of its tasks.
LAUNCHERS = {
    "torchrun": Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "horovod": Variables("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"),
    "openmpi": Variables(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    "mvapich": Variables(*(f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    "mpich": Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
}
#: Variables of launchers that set the rank but not the number of ranks: PMIx, Cray's PALS, and Hydra's -pmi-port.
RANK_ALONE = ("PMIX_RANK", "PALS_RANKID", "PMI_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK")

#: The WORLD_SIZE that `commlayer run` set. A script that sets another has started ranks of its own.
SIZE_AT_LAUNCH = "COMMLAYER_LAUNCHERS_SIZE"

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps from here.


def detect(env: Mapping[str, str] | None = None) -> Launch:
    """Return the place in the job that ``env`` describes. With no launcher the world has one rank."""
    env = {name: value.strip() for name, value in (os.environ if env is None else env).items() if value.strip()}
    # The script has set its own WORLD_SIZE, so the launcher's local rank and size may be stale.
    if env.get(SIZE_AT_LAUNCH, env.get("WORLD_SIZE")) != env.get("WORLD_SIZE"):
        env = {name: value for name, value in env.items() if name not in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")}
    launch = _from_launcher(env) or _from_slurm(env) or _from_rank_alone(env) or Launch()
    if launch.launcher == "torchrun":
        _refuse_if_inherited(launch, env)
    port = _number(env, "MASTER_PORT")
    if port is not None and not 0 < port < 65536:
        raise LaunchError(f"MASTER_PORT is {port}, but a port lies between 1 and 65535.")
    return replace(
        launch, master_addr=env.get("MASTER_ADDR", launch.master_addr), master_port=port or launch.master_port
    )


def _number(env: Mapping[str, str], name: str) -> int | None:
    if name not in env:
        return None
    if not env[name].isdecimal():
        raise LaunchError(f"{name} is {env[name]!r}, not a whole number from 0. Correct it, or unset it.")
    return int(env[name])


def _checked(launch: Launch, names: Variables) -> Launch:
    for rank, size in (("rank", "world_size"), ("local_rank", "local_world_size"), ("local_rank", "world_size")):
        value, limit = getattr(launch, rank), getattr(launch, size)
        if value is not None and limit is not None and value >= limit:
            raise LaunchError(
                f"{getattr(names, rank)} is {value}, but must be below {getattr(names, size)}, which is {limit}. "
                "Ranks count from 0 and are not GPU indices: choose GPUs with the devices setting."
            )
    return launch


def _from_launcher(env: Mapping[str, str]) -> Launch | None:
    for launcher, names in LAUNCHERS.items():
        if names.rank not in env or names.world_size not in env:
            continue
        if launcher == "mpich" and names.local_rank not in env and "SLURM_STEP_ID" in env:
            continue  # srun --mpi=pmi2 sets the same two variables.
        rank, world_size, local_rank, local_world_size = (_number(env, name) for name in names)
        assert rank is not None
        assert world_size is not None
        if world_size == 1:
            local_rank, local_world_size = local_rank or 0, 1
        return _checked(Launch(launcher, rank, world_size, local_rank, local_world_size), names)
    return None


def _refuse_if_inherited(launch: Launch, env: Mapping[str, str]) -> None:
    """Raise if RANK and WORLD_SIZE seem to come from a container, inside which a launcher started more ranks."""
    if "TORCHELASTIC_RUN_ID" in env or "TORCHELASTIC_RESTART_COUNT" in env:
        return  # torchrun or commlayer run has set them for this very process.
    sizes = [names.world_size for names in LAUNCHERS.values() if names.rank in env] + ["SLURM_STEP_NUM_TASKS"]
    larger = [name for name in sizes if (_number(env, name) or 0) > launch.world_size]
    larger += [name for name in RANK_ALONE if (_number(env, name) or 0) >= launch.world_size]
    if larger and not (larger[0].startswith("SLURM") and _is_interactive(env)):
        raise LaunchError(
            f"WORLD_SIZE is {launch.world_size}, but the launcher started more ranks: {larger[0]} is {env[larger[0]]}. "
            "RANK and WORLD_SIZE are probably inherited, so unset both before the launcher. For processes that are to "
            "run apart, pass rank and world_size to init()."
        )


def _from_rank_alone(env: Mapping[str, str]) -> Launch | None:
    name = next((name for name in (*RANK_ALONE, "PMI_PORT") if name in env), None)
    if name is None or env.get("SLURM_STEP_NUM_TASKS", env.get("PMI_SIZE")) == "1" or _is_interactive(env):
        return None
    if (world_size := _number(env, "WORLD_SIZE")) is None or name == "PMI_PORT":
        raise LaunchError(
            f"The launcher sets {name}, but does not say how many ranks it started, so each would run alone. Set "
            + ("RANK and WORLD_SIZE." if name == "PMI_PORT" else "WORLD_SIZE to their number.")
        )
    on_pals = "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"
    names = Variables(name, "WORLD_SIZE", *(on_pals if on_pals[0] in env else LAUNCHERS["mpich"][2:]))
    local = (0, 1) if world_size == 1 else (_number(env, names.local_rank), _number(env, names.local_world_size))
    return _checked(Launch("pmi", _number(env, name) or 0, world_size, *local), names)


def _is_interactive(env: Mapping[str, str]) -> bool:
    """Whether this process runs in the shell of ``srun --pty`` or ``salloc``, which is task 0 of its step.

    The tasks of a later srun inherit that shell's variables, but not its terminal.
    """
    if (_number(env, "SLURM_STEP_ID") or 0) >= _FIRST_SPECIAL_STEP:
        return True
    if "SLURM_PTY_PORT" not in env or _number(env, "SLURM_PROCID") or _number(env, "SLURM_TASK_PID") == os.getpid():
        return False
    return _has_terminal()


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _from_slurm(env: Mapping[str, str]) -> Launch | None:
    def name_of(*names: str) -> str:
        return next((name for name in names if name in env), names[-1])

    size_name = name_of("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
    rank, world_size = _number(env, "SLURM_PROCID"), _number(env, size_name)
    step = _number(env, name_of("SLURM_STEP_ID", "SLURM_STEPID"))
    if rank is None or world_size in (None, 1) or (step is not None and step >= _FIRST_SPECIAL_STEP):
        return None
    assert world_size is not None
    if step is None:
        raise LaunchError(
            f"This Slurm job has {world_size} tasks, but its script started only this process. "
            "Start the program with srun, or with commlayer run."
        )
    if _is_interactive(env):
        warnings.warn(f"Running as one rank: an srun --pty shell is only one of its {world_size} tasks.", stacklevel=3)
        return None
    tasks_name = name_of("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE")
    launch = Launch(
        "slurm",
        rank,
        world_size,
        _number(env, "SLURM_LOCALID"),
        _tasks_on_node(env.get(tasks_name, ""), _number(env, "SLURM_NODEID"), world_size),
        _first_host(env.get(name_of("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"), "")),
        # Choose a port below the kernel's ephemeral range that differs between neighbouring jobs and between steps.
        15000 + ((_number(env, name_of("SLURM_JOB_ID", "SLURM_JOBID")) or 0) + 7919 * step) % 14000,
    )
    return _checked(launch, Variables("SLURM_PROCID", size_name, "SLURM_LOCALID", tasks_name))


def _tasks_on_node(counts: str, node: int | None, world_size: int) -> int | None:
    """Parse a list such as ``2(x3),1``. Ignore one that does not add up, since it describes the whole allocation."""
    runs = [(int(tasks), int(nodes or 1)) for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)]
    if node is None or sum(tasks * nodes for tasks, nodes in runs) != world_size:
        return None
    for tasks, nodes in runs:
        if node < nodes:
            return tasks
        node -= nodes
    return None


def _first_host(hosts: str) -> str | None:
    """Return the first name in a list such as ``rack[1-2]-node[03,07-09],login``."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0] or None
