"""gloo, on host memory."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from commlayer.backend import Backend, BackendUnavailableError, Group, Pending, ReduceOp
from commlayer_torch.base import TorchBackend

# gloo refuses int16, and its sum of bools stores a 2.
_INTEGERS = (torch.uint8, torch.int8, torch.int32, torch.int64)
# gloo adds half types in their own precision, where the core's route uses float32.
_NUMBERS = (*_INTEGERS, torch.float32, torch.float64)
_POLL_INTERVAL = timedelta(seconds=0.1)
_UNUSED_TAG = 1


class Gloo(TorchBackend):
    """gloo's adapter. It omits ``reduce``, which overwrites every rank's input, and the slow ``reduce_scatter``."""

    torch_backend = "gloo"
    interruptible = True
    #: The latest call, until it has been waited for.
    latest: Pending | None = None
    interface_variable = "GLOO_SOCKET_IFNAME"
    # commlayer times the calls. At its own timeout gloo cuts its connections, and the peers blame the wrong rank.
    call_options = {"timeout": timedelta(days=400)}  # noqa: RUF012
    exchange_bytes = 128 * 1024  # gloo's all-reduce goes round a ring twice, however small the tensor.
    dtypes = _NUMBERS
    reductions = {  # noqa: RUF012
        ReduceOp.SUM: _NUMBERS,
        ReduceOp.PROD: _NUMBERS,
        ReduceOp.MAX: _INTEGERS,  # gloo's max and min keep a NaN only if it comes from rank 0.
        ReduceOp.MIN: _INTEGERS,
    }

    @classmethod
    def probe(cls) -> str:
        if not dist.is_gloo_available():
            raise BackendUnavailableError("This torch was built without gloo.", "pip install --force-reinstall torch")
        return f"gloo from torch {torch.__version__}"

    def __init__(self, group: Group) -> None:
        #: The peer of each message that a thread is waiting for.
        self._awaited: list[int] = []
        super().__init__(group)

    def _connect(self, store: dist.Store) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        interfaces = [name for name in os.environ.get(self.interface_variable, "").split(",") if name]
        settings = gloo._Options()  # noqa: SLF001
        settings._devices = [gloo.create_device(interface=name) for name in interfaces] or [  # noqa: SLF001
            gloo.create_default_device()
        ]
        settings._timeout = self.group.timeout  # noqa: SLF001
        settings._threads = 1  # With more, a call could overtake the one before it.  # noqa: SLF001
        return gloo(store, self.group.rank, self.group.world_size, settings)

    def all_gather(self, out: Tensor, t: Tensor) -> Pending:
        parts = list(out.chunk(self.group.world_size))
        return self._pending(self._library.allgather([parts], [t], self._options(c10d.AllgatherOptions)))

    def send(self, t: Tensor, dst: int) -> None:
        self._wait_for_message(self._library.send([t], dst, 0), dst)

    def recv(self, t: Tensor, src: int) -> None:
        self._wait_for_message(self._library.recv([t], src, 0), src)

    def _wait_for_message(self, work: Any, peer: int) -> None:
        """Wait for the whole timeout at once, since a short wait that expires would cut the connection."""
        self._awaited.append(peer)
        try:
            work.wait(self.group.timeout)
        finally:
            self._awaited.remove(peer)

    @classmethod
    def abort_together(cls, adapters: Sequence[Backend], process_groups: Sequence[Any]) -> None:
        for adapter in adapters:
            if isinstance(adapter, Gloo):
                adapter.end_messages()

    def end_messages(self) -> None:
        """Cut the connections of pending messages, by a wait that expires, so that their threads leave gloo now.

        A thread that left gloo during Python's exit would abort the process.
        """
        for peer in set(self._awaited):
            with contextlib.suppress(RuntimeError):
                self._library.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _pending(self, work: Pending) -> Pending:
        self.latest = work
        return _Interruptible(work, self)

    def close(self) -> None:
        if self.latest is not None and not self.latest.is_completed():
            # Leak the group on purpose. Destroying it waits for its calls, even at exit, and an interrupted one may
            # never end.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._library))
            self._library = None
        super().close()


class _Interruptible:
    __slots__ = ("_backend", "_work")

    def __init__(self, work: Any, backend: Gloo) -> None:
        self._work, self._backend = work, backend

    def is_completed(self) -> bool:
        return bool(self._work.is_completed())

    def wait(self) -> bool:
        while True:
            try:
                self._work.wait(_POLL_INTERVAL)
                break
            except RuntimeError:
                if self._work.is_completed():
                    self._work.wait()  # This raises the call's own error, if it had one.
                    break
            if self._backend.interruption is not None:
                raise self._backend.interruption
        if self._backend.latest is self._work:
            self._backend.latest = None  # Drop the work, which holds the call's tensors.
        return True
