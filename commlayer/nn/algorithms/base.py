"""The base of the algorithms: their own communicator, and calls that overlap the backward pass."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from commlayer import bridge, dynamo
from commlayer.core import collectives
from commlayer.core.communicator import Communicator
from commlayer.core.work import Work

T = TypeVar("T")

_duplicates: weakref.WeakKeyDictionary[Communicator, list[Communicator]] = weakref.WeakKeyDictionary()


class Algorithm(ABC):
    #: Whether the algorithm counts its steps by DDP's last bucket, and so must get every bucket in every step.
    counts_steps: ClassVar[bool] = True
    #: A checkpoint may read straight into the tensors of `state_dict`.
    loads_in_place = True

    def __init__(self, module: torch.nn.Module, comm: Communicator) -> None:
        # Use a duplicate communicator. DDP hands over a bucket as soon as this rank has it, so the algorithm's calls
        # and the program's interleave differently on each rank.
        if comm not in _duplicates:
            names = ["algorithms"]
            if not comm.context.group.all_on_gpus and not comm.context.group.one_host:
                names += ["algorithms-upward", "algorithms-downward"]
            _duplicates[comm] = [Communicator.over(comm.context.duplicate(name)) for name in names]
        self.comm, *self._directions = _duplicates[comm]
        self.module = module
        #: The bytes that this rank has sent so far, assuming a ring all-reduce.
        self.bytes_sent = 0.0

    @abstractmethod
    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        """Return a future of the bucket's gradients, as the optimizer should see them."""

    @dynamo.untraced  # noqa: B027
    def before_forward(self) -> None:
        """Called on every rank before each forward pass in training."""

    def start_interval(self) -> None:  # noqa: B027
        """Called once the replicas have been made equal, so that a run resumed from there behaves the same."""

    def state_dict(self) -> dict[str, Any]:
        """Return what this rank needs to go on as an unbroken run would."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Go on from a state, or start afresh from an empty one."""

    def hook(self) -> Callable[[Any, dist.GradBucket], Any]:
        @dynamo.untraced
        def hook(_state, bucket):  # type: ignore[no-untyped-def]  # torch refuses string annotations.
            return self.on_bucket(bucket)

        hook.__qualname__ = type(self).__name__  # DDP logs this name.
        return hook

    def start(self, function: Callable[..., T], *arguments: Any) -> Work[T]:
        """Run calls beside the backward pass. ``arguments`` must hold the tensors that they get from it."""
        return self.comm.context.executor.submit("DistributedDataParallel", function, arguments)

    def start_exchange(self, t: Tensor, splits: list[int]) -> Callable[[], Tensor]:
        """Start swapping ``splits[r]`` rows with rank ``r``, and return a function that waits for the result.

        Between hosts, each direction uses its own communicator. On a shared connection, the library's "ready to
        receive" message queues behind the data being sent, so the directions take turns and half the link is idle.
        """
        rank, size, out = self.comm.rank, self.comm.world_size, torch.empty_like(t)

        def start(comm: Communicator, to: range, coming: range) -> Work[Tensor]:
            sent, arriving = ([splits[peer] if peer in peers else 0 for peer in range(size)] for peers in (to, coming))
            source, target = t[sum(splits[: to.start]) :][: sum(sent)], out[sum(splits[: coming.start]) :]
            return comm.all_to_all(source, sent, recv_splits=arriving, out=target[: sum(arriving)], async_op=True)

        works = []
        if self._directions:
            works.append(start(self._directions[0], range(rank, size), range(rank + 1)))
            works.append(start(self._directions[1], range(rank), range(rank + 1, size)))
        else:
            self.comm.all_to_all(t, splits, recv_splits=splits, out=out)

        def wait() -> Tensor:
            for work in works:
                work.wait()
            return out

        return wait

    def future(self, t: Tensor, work: Work[Any] | None = None) -> Any:
        """Return a future that yields ``t`` once ``work`` has ended."""
        works = [] if work is None else [work]
        return bridge.future_of(works, t, [t.device] if t.is_cuda else [], self.comm.context.executor.queue.wake)

    def count(self, nbytes: float, passes: int = 2) -> None:
        """Add to `bytes_sent` for ``passes`` passes round a ring. An all-reduce makes two."""
        self.bytes_sent += passes * nbytes * (self.comm.world_size - 1) / self.comm.world_size


class Compressing(Algorithm):
    """The base of the algorithms that average compressed gradients.

    The replicas stay equal, and an infinity on any rank reaches all. Sparse gradients are already small, so they are
    sent uncompressed.
    """

    def on_bucket(self, bucket: dist.GradBucket) -> Any:
        if (t := bucket.buffer()).is_sparse:
            return self.future(t, self.start(self._average_sparse, t))
        return self.future(t, self.on_dense(bucket) if t.numel() else None)

    @abstractmethod
    def on_dense(self, bucket: dist.GradBucket) -> Work[None]:
        """Start replacing the bucket's gradients with their average."""

    def _average_sparse(self, t: Tensor) -> None:
        collectives.all_reduce_sparse(self.comm.context, t)
        t.div_(self.comm.world_size)
