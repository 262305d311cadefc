"""The library calls and variables that the porter knows, each under one spelling."""

from __future__ import annotations

import re

DIST = "torch.distributed."
BAGUA = "bagua.torch_api."
HOROVOD = "horovod.torch."
OUR_HOROVOD = "commlayer.horovod"
#: The modules whose public names ``horovod.torch`` has too.
HOROVOD_MODULES = ("mpi_ops", "compression", "functions", "optimizer", "sync_batch_norm")

INIT = f"{DIST}init_process_group"
INIT_PARAMETERS = ("backend", "init_method", "timeout", "world_size", "rank", "store", "group_name", "pg_options")
OUR_INIT = "commlayer.init"
HOROVOD_INIT = f"{HOROVOD}init"
BAGUA_INIT = f"{BAGUA}init_process_group"
SPAWN = frozenset({"torch.multiprocessing.spawn", "torch.multiprocessing.start_processes"})
IS_LAUNCHED = "commlayer.is_launched"
RUN_RANKS = "commlayer.run_ranks"
DDP = "torch.nn.parallel.DistributedDataParallel"
OUR_DDP = "commlayer.nn.DistributedDataParallel"
BAGUA_DDP = f"{BAGUA}data_parallel.DistributedDataParallel"
SYNC_BATCH_NORM = "torch.nn.SyncBatchNorm"
OUR_SYNC_BATCH_NORM = "commlayer.nn.SyncBatchNorm"
SAMPLER = "torch.utils.data.DistributedSampler"
SET_DEVICE = frozenset({"torch.cuda.set_device", "torch.accelerator.set_device_index"})
GPU_COUNT = frozenset({"torch.cuda.device_count", "torch.accelerator.device_count"})
HAS_GPU = frozenset({"torch.cuda.is_available", "torch.accelerator.is_available"})

#: The code that a port writes for the rank's device, and for a test that it is a GPU.
DEVICE = "commlayer.get_device()"
ON_GPU = f'{DEVICE}.type == "cuda"'

#: Packages that are never one of the project's own modules.
LIBRARIES = frozenset({"torch", "os", "sys", "bagua", "horovod", "commlayer", "mpi4py", "apex", "multiprocessing"})

#: The launchers' variables, by the getter that replaces them. torchrun's come first.
VARIABLES = {
    "get_rank": ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "HOROVOD_RANK"),
    "get_world_size": (
        *("WORLD_SIZE", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"),
        *("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "HOROVOD_SIZE"),
    ),
    "get_local_rank": (
        *("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"),
        *("MPI_LOCALRANKID", "HOROVOD_LOCAL_RANK"),
    ),
    "get_local_world_size": (
        *("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        *("MPI_LOCALNRANKS", "HOROVOD_LOCAL_SIZE"),
    ),
}
GETTER_FOR = {variable: getter for getter, variables in VARIABLES.items() for variable in variables}
TORCHRUN = frozenset(variables[0] for variables in VARIABLES.values())
ADDRESS = frozenset({"MASTER_ADDR", "MASTER_PORT"})
VISIBLE = "CUDA_VISIBLE_DEVICES"
#: Any variable that only one scheduler or launcher sets.
FOREIGN = re.compile(r"(SLURM|OMPI|PMIX?|HOROVOD)_[A-Z_]+|MPI_LOCAL[A-Z]+")

#: The names that the porter knows and that a star import may bring in.
_STARRED = re.compile(
    r"(torch\.distributed|bagua\.torch_api|horovod\.torch)\.((init|destroy)_process_group|get_(rank|world_size|local_rank)"
    r"|new_group|ReduceOp|barrier|(broadcast|reduce|all_?(reduce|gather|to_?all)|gather|scatter)\w*)"
    r"|horovod\.torch\.(init|(local_)?(rank|size)|join|Adasum|\w*(_set|Set))"
    r"|torch\.(nn\.SyncBatchNorm|multiprocessing\.spawn|cuda\.(set_device|device_count))|os\.(environ|getenv)"
    rf"|{DDP}|{BAGUA_DDP}|{SAMPLER}"
)

_SPELLINGS = (
    ("torch.distributed.distributed_c10d.", DIST),
    ("torch.distributed.reduce_op", f"{DIST}ReduceOp"),
    ("torch.nn.parallel.distributed.", "torch.nn.parallel."),
    ("torch.nn.modules.batchnorm.Sync", "torch.nn.Sync"),
    ("torch.nn.modules.Sync", "torch.nn.Sync"),
    ("torch.multiprocessing.spawn.", "torch.multiprocessing."),
    ("torch.utils.data.distributed.", "torch.utils.data."),
    ("torch.accelerator.set_device_idx", "torch.accelerator.set_device_index"),
    (f"{BAGUA}communication.", BAGUA),
    (f"{BAGUA}env.", BAGUA),
    (f"{BAGUA}data_parallel.distributed.", f"{BAGUA}data_parallel."),
    (OUR_HOROVOD, HOROVOD.rstrip(".")),
    *((f"{HOROVOD}{module}.", HOROVOD) for module in HOROVOD_MODULES),
)


def canonical(name: str) -> str:
    return next((usual + name.removeprefix(other) for other, usual in _SPELLINGS if name.startswith(other)), name)


def exports(module: str, name: str) -> bool:
    """Whether ``from module import *`` brings in a name that the porter knows."""
    return bool(_STARRED.fullmatch(canonical(f"{module}.{name}")))
