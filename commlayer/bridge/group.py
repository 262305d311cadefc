"""A torch process group that carries out torch's calls on a Communicator."""

# torch's stubs declare overloads that its own code never calls.
# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import dynamo, patches
from commlayer.bridge import collectives
from commlayer.bridge.barrier import monitored_barrier
from commlayer.bridge.collectives import our_op
from commlayer.bridge.messages import Messages
from commlayer.bridge.work import BridgeWork
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work as OurWork

NAME = "commlayer"

# torch wraps most tensor arguments in a list of one.
Tensors = Sequence[Tensor]
Lists = Sequence[Tensors]
Work = dist.Work


@dynamo.untraced_methods
class BridgeGroup(dist.ProcessGroup):
    """A process group that owns a Communicator. Async calls go through that communicator's executor.

    If torch calls a method that is missing here, it raises "No backend type associated with device type cpu".
    """

    supports_splitting = supports_coalescing = False

    def __init__(
        self, comm: Communicator, on_shutdown: Callable[[], None] | None = None, *, has_own_timeout: bool = False
    ) -> None:
        super().__init__(comm.rank, comm.world_size)  # type: ignore[call-arg]
        self.comm = comm
        self._name = ""
        self._messages = Messages(comm)
        self._batch: list[OurWork[Any]] | None = None
        self._on_shutdown = on_shutdown or comm.close
        self._executor, self._barriers = comm.context.executor, itertools.count()
        self._meets_at_store = has_own_timeout and not comm.context.adapter.interruptible
        self._wake = self._executor.queue.wake
        #: All blocking calls return this one handle, since creating a handle costs as much as a small call.
        self._finished = BridgeWork((), (), self._wake)
        comm.context.before_close.append(self._messages.close)
        patches.apply(patches.Trigger.BRIDGE)

    # Code that holds a group may call these four with a bare tensor, a root and an op, in place of lists and options.

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None, *, op: Any = None) -> Work:
        t = tensors[0] if type(tensors) is list else _only(tensors)
        return self._start((t,), opts, collectives.all_reduce, t, our_op(opts if op is None else op))

    def reduce(self, tensors: Tensors | Tensor, opts: Any = None, op: Any = "sum", *, root: int = 0) -> Work:
        t = _only(tensors)
        return self._start([t], opts, collectives.reduce, t, _root(opts, root), our_op(getattr(opts, "reduceOp", op)))

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = None, *, root: int = 0) -> Work:
        t = _only(tensors)
        return self._start([t], opts, Communicator.broadcast, t, _root(opts, root))

    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = None) -> Work:
        parts = outputs if isinstance(inputs, Tensor) else outputs[0]
        return self._start(parts, opts, collectives.all_gather, parts, _only(inputs))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self._start(tensors, opts, collectives.all_reduce_many, tensors, our_op(opts))

    def allgather_coalesced(self, outputs: Lists, inputs: Tensors, opts: Any = None) -> Work:
        results = [t for of_one_rank in outputs for t in of_one_rank]
        return self._start(results, opts, _each, collectives.all_gather, list(zip(*outputs, strict=True)), inputs)

    def all_gather_single(self, output: Tensor, t: Tensor, opts: Any = None) -> Work:
        return self._start([output], opts, collectives.all_gather_single, output, t)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(outputs, opts, _each, collectives.all_gather_single, outputs, inputs)

    def gather(self, outputs: Lists, inputs: Tensors, opts: Any) -> Work:
        results = outputs[0] if outputs else []
        return self._start(results, opts, collectives.gather, results, inputs[0], opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: Lists, opts: Any) -> Work:
        return self._start(outputs, opts, collectives.scatter, outputs[0], inputs[0] if inputs else [], opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: Lists, opts: Any = None) -> Work:
        return self._start(outputs, opts, collectives.reduce_scatter, outputs[0], inputs[0], our_op(opts))

    def reduce_scatter_single(self, output: Tensor, t: Tensor, opts: Any = None) -> Work:
        return self._start([output], opts, collectives.reduce_scatter_single, output, t, our_op(opts))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(outputs, opts, _each, collectives.reduce_scatter_single, outputs, inputs, our_op(opts))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(outputs, opts, collectives.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, t: Tensor, output_rows: Sequence[int], input_rows: Sequence[int], opts: Any = None
    ) -> Work:
        return self._start([output], opts, collectives.all_to_all_single, output, t, output_rows, input_rows)

    def barrier(self, opts: Any = None, *_: Any, **__: Any) -> Work:
        return self._start([], opts, self._barrier_with_timeout if self._meets_at_store else Communicator.barrier)

    def monitored_barrier(self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False) -> None:
        self._executor.require_open("monitored_barrier")
        monitored_barrier(self.comm.context.group, next(self._barriers), timeout)

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> Work:
        return self._handle(self._messages.send(tensors[0], dst, tag), tensors)

    def recv(self, tensors: Tensors, src: int | None, tag: int = 0) -> Work:
        return self._handle(self._messages.recv(tensors[0], src, tag), tensors)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # The names before torch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def shutdown(self) -> None:
        self._on_shutdown()

    def abort(self) -> None:
        self.comm.context.close(wait=False)

    def get_group_store(self) -> dist.Store:
        return dist.PrefixStore("user", self.comm.context.group.store)

    def _get_sequence_number_for_group(self) -> int:
        return self.comm.context.monitor.log.count

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(kind) for kind in dict.fromkeys(("cpu", self.comm.device.type))]

    def _get_backend(self, device: object) -> Any:
        return self

    def _start_coalescing(self, device: object) -> None:
        self._batch = []

    def _end_coalescing(self, device: object) -> Work:
        batch, self._batch = self._batch or [], None
        return BridgeWork(batch, [], self._wake)

    def _barrier_with_timeout(self, comm: Communicator) -> None:
        """Raise if a peer is late. Programs probe for peers with a barrier, and MPI's timeout would end the process."""
        self.monitored_barrier()
        comm.barrier()

    def _start(self, results: Tensors, opts: Any, function: Callable[..., object], *arguments: Any) -> Work:
        if not getattr(opts, "asyncOp", True):
            function(self.comm, *arguments)
            return self._finished
        work = self._executor.submit(function.__name__.lstrip("_"), function, (self.comm, *arguments))
        return self._handle(work, results)

    def _handle(self, work: OurWork[Any], results: Tensors) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return BridgeWork((work,), results, self._wake)


def _only(tensors: Tensors | Tensor) -> Tensor:
    return tensors if isinstance(tensors, Tensor) else tensors[0]


def _root(opts: Any, otherwise: int) -> int:
    return int(getattr(opts, "rootRank", otherwise if opts is None else opts))


def _each(
    comm: Communicator, function: Callable[..., None], outputs: Sequence[Any], inputs: Tensors, *arguments: Any
) -> None:
    for output, t in zip(outputs, inputs, strict=True):
        function(comm, output, t, *arguments)
