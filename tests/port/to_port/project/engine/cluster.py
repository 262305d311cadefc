"""Joins the job under Slurm, Open MPI, Horovod or torchrun."""

import os
import subprocess

import torch
import torch.distributed as dist

try:
    import horovod.torch as hvd
except ImportError:
    hvd = None


def init_distributed(args):
    if args.backend == "horovod":
        hvd.init()
        args.rank, args.world_size, args.local_rank = hvd.rank(), hvd.size(), hvd.local_rank()
    elif "SLURM_PROCID" in os.environ:
        args.rank = int(os.environ["SLURM_PROCID"])
        args.world_size = int(os.environ["SLURM_NTASKS"])
        args.local_rank = int(os.environ["SLURM_LOCALID"])
        nodes = os.environ["SLURM_NODELIST"]
        os.environ["MASTER_ADDR"] = subprocess.getoutput(f"scontrol show hostname {nodes} | head -n1")
        os.environ.setdefault("MASTER_PORT", "29500")
    elif os.getenv("OMPI_COMM_WORLD_RANK") is not None:
        args.rank = int(os.getenv("OMPI_COMM_WORLD_RANK"))
        args.world_size = int(os.getenv("OMPI_COMM_WORLD_SIZE"))
        args.local_rank = int(os.getenv("OMPI_COMM_WORLD_LOCAL_RANK"))
    else:
        args.rank = int(os.environ.get("RANK", 0))
        args.world_size = int(os.environ.get("WORLD_SIZE", 1))
        args.local_rank = int(os.environ.get("LOCAL_RANK", 0))

    if torch.cuda.is_available():
        gpu = [int(index) for index in args.devices.split(",")][args.local_rank] if args.devices else args.local_rank
        torch.cuda.set_device(gpu)
        args.device = torch.device("cuda:" + str(gpu))
    else:
        args.device = torch.device("cpu")
    if args.backend != "horovod":
        dist.init_process_group(args.backend, rank=args.rank, world_size=args.world_size)


def shut_down(args):
    if args.backend == "horovod":
        hvd.shutdown()
    else:
        dist.destroy_process_group()
