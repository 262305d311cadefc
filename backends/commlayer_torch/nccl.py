"""NCCL, on the memory of this rank's GPU."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer.backend import Backend, BackendUnavailableError, Pending, ReduceOp
from commlayer_torch.base import TorchBackend, options

_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)  # NCCL has no int16.
_NUMBERS = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Nccl(TorchBackend):
    torch_backend = "nccl"
    runs_on = ("cuda",)
    interface_variable = "NCCL_SOCKET_IFNAME"
    dtypes = _NUMBERS
    reductions = {  # noqa: RUF012
        ReduceOp.SUM: _NUMBERS,
        ReduceOp.PROD: _NUMBERS,
        ReduceOp.AVG: (torch.float32, torch.float64),
        ReduceOp.MAX: _INTEGERS,  # NCCL promises nothing about a NaN in max and min.
        ReduceOp.MIN: _INTEGERS,
    }

    @classmethod
    def probe(cls) -> str:
        if not dist.is_nccl_available():
            raise BackendUnavailableError(
                f"torch {torch.__version__} was built without CUDA and NCCL.",
                "pip install --force-reinstall torch (on Linux with an NVIDIA GPU)",
            )
        if not torch.cuda.is_available():
            raise BackendUnavailableError(
                "torch sees no GPU.", "nvidia-smi (it must list one; see CUDA_VISIBLE_DEVICES)"
            )
        return f"NCCL {'.'.join(map(str, torch.cuda.nccl.version()))} from torch {torch.__version__}"

    def _connect(self, store: dist.Store) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        settings = nccl.Options()
        # Let NCCL's timeout expire after commlayer's report, which names ranks.
        settings._timeout = self.group.timeout + timedelta(seconds=5)  # noqa: SLF001
        return nccl(store, self.group.rank, self.group.world_size, settings)

    @classmethod
    def abort_together(cls, adapters: Sequence[Backend], process_groups: Sequence[Any]) -> None:
        """Aborting one communicator can wait for another's kernel, so all are aborted as one group, as in torch."""
        ours = [adapter._library for adapter in adapters if isinstance(adapter, Nccl)]  # noqa: SLF001
        if ours:
            ours[0]._group_start()  # noqa: SLF001
            for library in (*ours, *process_groups):
                library.abort()
            ours[0]._group_end()  # noqa: SLF001

    def abort(self) -> None:
        self._library.abort()  # Without this, shutting down would wait for the peers.
        super().close()

    def reaches(self, device: torch.device) -> bool:
        return device == self.group.device

    def reduce(self, t: Tensor, dst: int, op: ReduceOp) -> Pending:
        work: Pending = self._library.reduce([t], options(dist.ReduceOptions, op, dst))
        return work

    def all_gather(self, out: Tensor, t: Tensor) -> Pending:
        work: Pending = self._library._allgather_base(out, t)  # noqa: SLF001
        return work

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> Pending:
        work: Pending = self._library._reduce_scatter_base(out, t, options(dist.ReduceScatterOptions, op))  # noqa: SLF001
        return work

    def send(self, t: Tensor, dst: int) -> Pending:
        work: Pending = self._library.send([t], dst, 0)
        return work

    def recv(self, t: Tensor, src: int) -> Pending:
        work: Pending = self._library.recv([t], src, 0)
        return work
