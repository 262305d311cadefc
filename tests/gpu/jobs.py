"""The ranks of the GPU tests. One GPU is enough: the ranks then share it."""

import importlib.util
import os

import pytest
import torch

from tests.support.backends import pool
from tests.support.programs import launcher, run

IS_SIMULATED = "SIMULATOR_FOLDER" in os.environ
GPUS = max(1, torch.cuda.device_count())
HAS_CUPY = importlib.util.find_spec("cupy") is not None
SETTINGS = {"device": "cuda", "devices": [rank % GPUS for rank in range(3)]}

#: These two libraries call CUDA from compiled code, which the simulator does not reach.
HOROVOD = [pytest.mark.card, pytest.mark.horovod]
BAGUA = [pytest.mark.card, pytest.mark.skipif(not importlib.util.find_spec("bagua"), reason="Bagua is not installed")]
GPU_BACKENDS = [
    "nccl",
    "gloo",
    "mpi",
    "shm",
    pytest.param("horovod", marks=HOROVOD),
    pytest.param("bagua", marks=BAGUA),
]


def gpu_pool(backend, nprocs=2, **settings):
    return pool(nprocs, backend, **SETTINGS, **settings)


def run_on_gpus(backend, *command, nprocs=2, **options):
    devices = ",".join(map(str, SETTINGS["devices"]))
    return run(
        *launcher("run", nprocs), "--backend", backend, "--device", "cuda", "--devices", devices, *command, **options
    )
