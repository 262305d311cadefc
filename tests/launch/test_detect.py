import os

import pytest

from commlayer import LaunchError
from commlayer.launch import Launch, detect, device_index, launchers


def env(text):
    return dict(pair.split("=") for pair in text.split())


ALLOCATION = "SLURM_JOB_ID=12 SLURM_NTASKS=5 SLURM_TASKS_PER_NODE=2(x2),1 SLURM_NODELIST=r[1-2]n[07,09-10],login"
TASK = f"{ALLOCATION} SLURM_STEP_ID=0 SLURM_PROCID=4 SLURM_LOCALID=0 SLURM_NODEID=2"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", ("none", 0, 1, 0, 1)),
        ("WORLD_SIZE=4", ("none", 0, 1, 0, 1)),
        ("RANK=3 WORLD_SIZE=4", ("torchrun", 3, 4, None, None)),
        (f"{TASK} RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", ("torchrun", 3, 4, 1, 2)),
        ("HOROVOD_RANK=1 HOROVOD_SIZE=2 HOROVOD_LOCAL_RANK=0 HOROVOD_LOCAL_SIZE=1", ("horovod", 1, 2, 0, 1)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1", ("openmpi", 1, 2, 1, None)),
        (f"{TASK} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", ("mpich", 1, 2, 1, 2)),
        (TASK, ("slurm", 4, 5, 0, 1)),
        (f"{TASK} PMI_RANK=4 PMI_SIZE=5", ("slurm", 4, 5, 0, 1)),
        (f"{TASK} SLURM_STEP_NUM_TASKS=6 SLURM_STEP_TASKS_PER_NODE=2(x3)", ("slurm", 4, 6, 0, 2)),
        ("MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_RANK=1", ("mvapich", 1, 2, 1, None)),
        ("PALS_RANKID=3 WORLD_SIZE=4 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2", ("pmi", 3, 4, 1, 2)),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 SLURM_STEP_ID=0", ("none", 0, 1, 0, 1)),
        ("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RESTART_COUNT=0 PMI_RANK=1 PMI_SIZE=2", ("torchrun", 0, 1, 0, 1)),
        ("RANK=5 WORLD_SIZE=8 PMI_RANK=1 PMI_SIZE=2", ("torchrun", 5, 8, None, None)),
        (ALLOCATION, ("none", 0, 1, 0, 1)),
        (f"{ALLOCATION} SLURM_PROCID=0 SLURM_STEP_ID=4294967290", ("none", 0, 1, 0, 1)),
    ],
)
def test_place(variables, expected):
    launch = detect(env(variables))
    assert (launch.launcher, launch.rank, launch.world_size, launch.local_rank, launch.local_world_size) == expected


def test_slurm_gives_an_address_and_a_port_for_each_job_and_step():
    assert detect(env(TASK)).master_addr == "r1n07"
    assert len({detect(env(f"{TASK} {more}")).master_port for more in ("", "SLURM_JOB_ID=13", "SLURM_STEP_ID=1")}) == 3
    assert detect(env(f"{TASK} MASTER_ADDR=head MASTER_PORT=1234")) == Launch("slurm", 4, 5, 0, 1, "head", 1234)


SHELL = f"{TASK} SLURM_PROCID=0 SLURM_NODEID=0 SLURM_PTY_PORT=1"


def test_an_interactive_slurm_shell_is_one_rank(monkeypatch):
    monkeypatch.setattr(launchers, "_has_terminal", lambda: True)
    with pytest.warns(UserWarning, match="--pty"):
        assert detect(env(f"{SHELL} PMIX_RANK=0")) == Launch()
    assert detect(env(f"{SHELL} SLURM_TASK_PID={os.getpid()}")).world_size == 5


def test_an_srun_from_that_shell_starts_all_its_ranks(monkeypatch):
    monkeypatch.setattr(launchers, "_has_terminal", lambda: False)
    assert [detect(env(f"{SHELL} SLURM_PROCID={rank}")).world_size for rank in (0, 1)] == [5, 5]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=2 WORLD_SIZE=2", "RANK is 2, but must be below WORLD_SIZE"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=3", "not GPU indices"),
        ("RANK=-1 WORLD_SIZE=2", "RANK is '-1'"),
        ("RANK=0 WORLD_SIZE=1 PMI_RANK=0 PMI_SIZE=2", "PMI_SIZE is 2. RANK and WORLD_SIZE are probably inherited"),
        ("RANK=1 WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=4", "inherited"),
        ("RANK=0 WORLD_SIZE=1 PMIX_RANK=1", "inherited"),
        (f"RANK=0 WORLD_SIZE=1 {TASK} SLURM_STEP_NUM_TASKS=5", "inherited"),
        *((f"{name}=0", f"sets {name}, but") for name in ("PMIX_RANK", "PALS_RANKID", "MV2_COMM_WORLD_RANK")),
        ("PMI_PORT=host:1 PMI_ID=0", "Set WORLD_SIZE"),
        ("MASTER_PORT=70000", "MASTER_PORT"),
        (f"{ALLOCATION} SLURM_PROCID=0", "srun"),
    ],
)
def test_impossible_places(variables, message):
    with pytest.raises(LaunchError, match=message):
        detect(env(variables))


@pytest.mark.parametrize(
    ("arguments", "index"), [((1, 4), 1), ((3, 1), 0), ((1, 8, [2, 5]), 5), ((2, 2, [0, 1, 0]), 0)]
)
def test_device_index(arguments, index):
    assert device_index(*arguments) == index


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((2, 2), r"devices = \[0, 1, 0\]"), ((0, 0), "no GPU"), ((2, 4, [0, 1]), "no entry"), ((0, 2, [2]), "sees 2")],
)
def test_no_device_for_a_rank(arguments, message):
    with pytest.raises(LaunchError, match=message):
        device_index(*arguments)
