"""A torch process group that carries out torch's calls on a Communicator."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer.bridge.work import BridgeWork
from commlayer.core.communicator import Communicator
from commlayer.errors import UnsupportedError

NAME = "commlayer"

# Without these methods torch says "No backend type associated with device type cpu".
_NOT_BRIDGED = {
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": "send",
    "recv": "recv",
    "recv_anysource": "recv",
    "allreduce_coalesced": "all_reduce_many",
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), "all_to_all"),
    **dict.fromkeys(("allgather_coalesced", "allgather_into_tensor_coalesced"), "all_gather"),
    **dict.fromkeys(("reduce_scatter_tensor_coalesced",), "reduce_scatter"),
}


class BridgeGroup(dist.ProcessGroup):
    """It owns its communicator, whose thread carries out the calls while the caller computes."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.world_size)  # type: ignore[call-arg]
        self._comm = comm
        self._name = ""

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def shutdown(self) -> None:
        self._comm.close()

    def abort(self) -> None:
        self._comm._close(wait=False)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        reduce = self._all_reduce_sparse if tensors[0].is_sparse else self._comm.all_reduce
        return self._start(lambda: reduce(tensors[0], _op(opts)), tensors, opts)

    def _all_reduce_sparse(self, t: Tensor, op: Any) -> None:
        if self._comm._checks["all_reduce"].op(op, t.dtype) != "sum":
            raise ValueError(f"all_reduce on rank {self._comm.rank}: a sparse tensor can only be summed.")
        mine = t.detach().coalesce()
        indices, values = (self._comm.all_gather(part, uneven=True) for part in (mine.indices().T, mine.values()))
        t.detach_().copy_(torch.sparse_coo_tensor(indices.T, values, t.shape, check_invariants=False).coalesce())

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        return self._start(lambda: self._comm.broadcast(tensors[0], opts.rootRank if opts else 0), tensors, opts)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        def run() -> None:
            sizes = [output.numel() for output in outputs[0]]
            joined = self._comm.all_gather(inputs[0].detach().reshape(-1), splits=sizes)
            for output, piece in zip(outputs[0], joined.split(sizes), strict=True):
                output.data.copy_(piece.view(output.shape))

        return self._start(run, outputs[0], opts)

    def all_gather_single(self, output: Tensor, t: Tensor, opts: Any = None) -> dist.Work:
        def run() -> None:
            stacked = t.dim() > 0 and output.dim() == t.dim() + 1
            mine = t.reshape(-1) if output.dim() == 1 else t[None] if stacked else t
            self._comm.all_gather(mine, out=output)

        return self._start(run, [output], opts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None) -> dist.Work:  # type: ignore[override]
        def run() -> None:
            pieces = [piece.detach().reshape(-1) for piece in inputs[0]]
            share = self._comm.reduce_scatter(torch.cat(pieces), _op(opts), splits=[len(piece) for piece in pieces])
            outputs[0].data.copy_(share.view(outputs[0].shape))

        return self._start(run, outputs, opts)

    def reduce_scatter_single(self, output: Tensor, t: Tensor, opts: Any = None) -> dist.Work:
        def run() -> None:
            self._comm.reduce_scatter(t.reshape(self._comm.world_size, *output.shape), _op(opts), out=output[None])

        return self._start(run, [output], opts)

    # The names before torch 2.13.
    _allgather_base: Any = all_gather_single
    _reduce_scatter_base: Any = reduce_scatter_single

    def barrier(self, opts: Any = None, *_: Any, **__: Any) -> dist.Work:  # type: ignore[override]
        return self._start(self._comm.barrier, [], opts)

    def _start(self, call: Callable[[], object], results: list[Tensor], opts: Any) -> dist.Work:
        dispatcher = self._comm._dispatcher
        dispatcher.require_open("torch.distributed")
        # A comm hook's callback runs on the queue's thread, which cannot wait for a task of its own.
        if getattr(opts, "asyncOp", True) and not dispatcher.queue.is_current_thread():
            return BridgeWork(dispatcher.submit(call, {t.device for t in results}).future, results)
        done: Future[object] = Future()
        done.set_result(call())
        return BridgeWork(done, results)


def _op(opts: Any) -> Any:
    return getattr(opts, "reduceOp", "sum" if opts is None else opts)


def _refusal(method: str, ours: str) -> Callable[..., NoReturn]:
    def refuse(self: BridgeGroup, *arguments: object, **keywords: object) -> NoReturn:
        raise UnsupportedError(
            f"torch.distributed's {method} does not run on backend {self._comm.backend!r} "
            f"(rank {self._comm.rank}). Call commlayer.current().{ours} instead."
        )

    return refuse


for _method, _ours in _NOT_BRIDGED.items():
    setattr(BridgeGroup, _method, _refusal(_method, _ours))
