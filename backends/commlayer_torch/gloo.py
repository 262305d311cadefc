"""gloo, on host memory."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer.backend import BackendUnavailableError, Pending, ReduceOp
from commlayer_torch.base import TorchBackend

# gloo refuses int16, and its sum of bools stores a 2.
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
# In torch 2.1 it refuses bfloat16, and in float16 the sum of 1 and 15360 is 1.
_NUMBERS = (*_INTEGERS, torch.float32, torch.float64)


class Gloo(TorchBackend):
    """It leaves out gloo's ``reduce``, which overwrites every rank's input, and ``reduce_scatter``, which is slow."""

    torch_backend = "gloo"
    interface_variable = "GLOO_SOCKET_IFNAME"
    dtypes = _NUMBERS
    reductions = {  # noqa: RUF012
        ReduceOp.SUM: _NUMBERS,
        ReduceOp.PROD: _NUMBERS,
        ReduceOp.MAX: _INTEGERS,  # Its max and min keep a NaN only if it comes from rank 0.
        ReduceOp.MIN: _INTEGERS,
    }

    @classmethod
    def probe(cls) -> str:
        if not dist.is_gloo_available():
            raise BackendUnavailableError("This torch was built without gloo.", "pip install --force-reinstall torch")
        return f"gloo from torch {torch.__version__}"

    def _connect(self, store: dist.Store) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        interfaces = [name for name in os.environ.get(self.interface_variable, "").split(",") if name]
        settings = gloo._Options()
        settings._devices = [gloo.create_device(interface=name) for name in interfaces] or [
            gloo.create_default_device()
        ]
        settings._timeout = self.group.timeout
        settings._threads = 1  # With more, a call could overtake the one before it.
        return gloo(store, self.group.rank, self.group.world_size, settings)

    def all_gather(self, out: Tensor, t: Tensor) -> Pending:
        work: Pending = self._library.allgather([list(out.chunk(self.group.world_size))], [t])
        return work

    def barrier(self) -> Pending:
        work: Pending = self._library.barrier(dist.BarrierOptions())
        return work
