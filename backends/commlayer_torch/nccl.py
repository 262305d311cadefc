"""NCCL, on the memory of this rank's GPU."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from commlayer.backend import Backend, BackendUnavailableError, Pending, ReduceOp
from commlayer_torch.base import TorchBackend

_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)  # NCCL has no int16.
_NUMBERS = (*_INTEGERS, torch.float16, torch.bfloat16, torch.float32, torch.float64)
# torch's timeout must expire after commlayer's report, which names ranks.
_GRACE = timedelta(seconds=10)


class Nccl(TorchBackend):
    torch_backend = "nccl"
    runs_on = ("cuda",)
    interface_variable = "NCCL_SOCKET_IFNAME"
    # With asyncOp off, torch launches on the current stream, keeps no tensor and returns no handle. An async
    # call is made with its lane's stream as the current one.
    call_options = {"asyncOp": False}  # noqa: RUF012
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
        settings._timeout = self.group.timeout + _GRACE  # noqa: SLF001
        return nccl(store, self.group.rank, self.group.world_size, settings)

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass a subgroup's own timeout on to torch."""
        super().__setattr__(name, value)
        if name == "group" and hasattr(self, "_library"):
            setter = getattr(self._library, "set_timeout", None) or self._library._set_default_timeout  # noqa: SLF001
            setter(value.timeout + _GRACE)

    @classmethod
    def abort_together(cls, adapters: Sequence[Backend], process_groups: Sequence[Any]) -> None:
        """Abort each communicator on a thread of its own, since one's abort can wait for another's kernel to stop.

        NCCL's group calls do not help: they hold for one thread, and torch aborts on another.
        """
        ours = [adapter._library for adapter in adapters if isinstance(adapter, Nccl)]  # noqa: SLF001
        torchs = [group for group in process_groups if group.name() == cls.torch_backend]
        threads = [threading.Thread(target=each.abort, daemon=True) for each in (*ours, *torchs) if each is not None]
        with contextlib.suppress(RuntimeError):  # From Python 3.12, an exit handler cannot start a thread.
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def abort(self) -> None:
        self._library.abort()  # Without this, shutting down would wait for the peers.
        super().close()

    def reaches(self, device: torch.device) -> bool:
        return device == self.group.device

    def reduce(self, t: Tensor, dst: int, op: ReduceOp) -> None:
        self._library.reduce([t], self._options(dist.ReduceOptions, op, dst))

    def all_gather(self, out: Tensor, t: Tensor) -> None:
        self.bind("all_gather", out, t)(out, t)

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> None:
        self.bind("reduce_scatter", out, t, op)(out, t)

    def bind(self, primitive: str, *arguments: Any) -> Callable[..., Any]:
        library = self._library
        if primitive == "broadcast":
            root = self._options(dist.BroadcastOptions, root=arguments[1])
            return lambda t: library.broadcast([t], root)
        if primitive == "all_reduce":
            op = self._options(dist.AllreduceOptions, arguments[1])
            return lambda t: library.allreduce([t], op)
        if primitive == "all_gather":
            plain = self._options(c10d.AllgatherOptions)
            return lambda out, t: library._allgather_base(out, t, plain)  # noqa: SLF001
        op = self._options(dist.ReduceScatterOptions, arguments[2])
        return lambda out, t: library._reduce_scatter_base(out, t, op)  # noqa: SLF001

    def send(self, t: Tensor, dst: int) -> Pending:
        work: Pending = self._library.send([t], dst, 0)
        return work

    def recv(self, t: Tensor, src: int) -> Pending:
        work: Pending = self._library.recv([t], src, 0)
        return work
