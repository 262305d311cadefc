"""All that an adapter implements, declares and may import.

An adapter is a subclass of `Backend`, named in the entry-point group ``commlayer.backends``. It declares what its
library does right by itself, and forwards those calls. The Communicator builds everything else from them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store, TCPStore

from commlayer.compat import first_value
from commlayer.environment import hard_deadline, loopback_interface, mpi_launcher, variables
from commlayer.errors import (
    BackendUnavailableError,
    CommError,
    CommTimeoutError,
    ConfigError,
    LaunchError,
    MismatchError,
    PeerLostError,
    UnsupportedError,
)
from commlayer.imports import unaliased
from commlayer.options import Option, boolean, one_of, whole_number, word

__all__ = [
    "DTYPES",
    "Backend",
    "BackendUnavailableError",
    "CommError",
    "CommTimeoutError",
    "ConfigError",
    "Engine",
    "Group",
    "LaunchError",
    "MismatchError",
    "Option",
    "PeerLostError",
    "Pending",
    "ReduceOp",
    "Replica",
    "UnsupportedError",
    "boolean",
    "hard_deadline",
    "loopback_interface",
    "mpi_launcher",
    "one_of",
    "unaliased",
    "variables",
    "whole_number",
    "word",
]

#: The dtypes that every Communicator takes.
DTYPES = (
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex64,
    torch.complex128,
)


class ReduceOp(str, enum.Enum):
    """How a reduction combines the ranks' values."""

    SUM = "sum"
    AVG = "avg"
    MAX = "max"
    MIN = "min"
    PROD = "prod"

    __hash__ = str.__hash__  # Enum's own is written in Python, and every call looks its op up.

    def __str__(self) -> str:
        return self.value


class Pending(Protocol):
    """A call that the library is still carrying out."""

    def wait(self) -> object:
        """Return once the result may be used, which on CUDA means once the current stream is ordered after it."""

    def is_completed(self) -> bool: ...


@dataclasses.dataclass(frozen=True)
class Group:
    """The ranks that an adapter connects, as this process sees them."""

    #: This process's index in `ranks`.
    rank: int
    #: Each member's rank in the whole job.
    ranks: tuple[int, ...]
    #: This process's place among the job's ranks on its host. A subgroup inherits both.
    local_rank: int
    local_world_size: int
    #: Whether all members run on this host.
    one_host: bool
    device: torch.device
    #: Shared by the members, and private to this group.
    store: Store
    timeout: timedelta
    #: The values of the settings that the adapter declares in `Backend.options`.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: Unique within the job, and equal on all members.
    name: str = "world"
    #: Where the other ranks can reach this host.
    address: str = "127.0.0.1"
    #: The network interface that leads to the other ranks, where the host's name would not lead a library to it.
    interface: str | None = None
    #: A number for each member's host, if the launch has told them apart.
    host_ids: tuple[int, ...] = ()

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    def hosts(self) -> list[list[int]]:
        """Give the group's ranks, host by host."""
        if self.one_host or not self.host_ids:
            return [list(range(self.world_size))]
        hosts: dict[int, list[int]] = {}
        for rank, host in enumerate(self.host_ids):
            hosts.setdefault(host, []).append(rank)
        return list(hosts.values())

    def using_interface(self, variable: str) -> contextlib.AbstractContextManager[None]:
        """Name `interface` in a library's variable, such as NCCL_SOCKET_IFNAME, unless the user has set that."""
        return variables({} if self.interface is None or os.environ.get(variable) else {variable: self.interface})

    def subgroup(self, ranks: Sequence[int], name: str) -> Group:
        """Describe the group of this one's ``ranks``, which include this process."""
        host_ids = tuple(self.host_ids[rank] for rank in ranks) if self.host_ids else ()
        one_host = self.one_host or len(ranks) == 1 or len(set(host_ids)) == 1
        return dataclasses.replace(
            self,
            one_host=one_host,
            host_ids=host_ids,
            address="127.0.0.1" if one_host else self.address,
            rank=ranks.index(self.rank),
            ranks=tuple(self.ranks[rank] for rank in ranks),
            store=_reconnected(PrefixStore(name, self.store), self.timeout),
            name=f"{self.name}/{name}",
        )


def _reconnected(store: Store, timeout: timedelta) -> Store:
    """Give a subgroup a connection of its own: while one thread waits for a key, no other can use that connection."""
    root: Any = store
    while isinstance(root, PrefixStore):
        root = root.underlying_store
    if not isinstance(root, TCPStore):
        return store
    prefix = first_value(store, "prefix", uuid.uuid4().hex)
    return PrefixStore(prefix, TCPStore(root.host, root.port, None, False, timeout))


@dataclasses.dataclass(frozen=True)
class Replica:
    """What a data-parallel engine is to keep equal across the ranks."""

    #: Each trained parameter once, with equal values on all ranks. No shard is among them.
    parameters: Sequence[torch.nn.Parameter]
    #: These two are as the user gave them to DistributedDataParallel.
    algorithm: Any
    optimizers: Sequence[torch.optim.Optimizer]
    bucket_bytes: int
    #: Why no engine can run this model, if commlayer knows of a reason.
    obstacle: str | None
    #: The ``algorithm`` setting, if it is one of the adapter's `algorithms`, and ``communication_interval``.
    setting: tuple[str, int | None] | None = None


class Engine(Protocol):
    """A library's own data parallelism. Its public attributes show on DistributedDataParallel."""

    def listen(self, on: bool) -> None:
        """Start or stop acting on gradients. An engine starts out not listening."""

    def start_step(self) -> None:
        """Begin a step that synchronises. This comes once, before the step's first gradient."""

    def last_gradient_is_ready(self) -> None:
        """Have the ranks' results in place by the time the current backward pass ends."""

    def close(self) -> None:
        """Take all hooks off the parameters, without waiting for the peers."""


class Backend(ABC):
    """One library's connection between the ranks of a group.

    Every tensor that reaches a primitive is one-dimensional, contiguous, free of autograd, on a device that
    `reaches` accepts, and of a declared dtype. ``out`` never overlaps ``t``. Counts are in elements, and ranks count
    within the group. Only `all_to_all` and the uneven primitives ever see an empty tensor.

    A primitive blocks and returns None, or, if the adapter is `asynchronous`, returns a `Pending`. Collectives come
    one at a time, though not always from the same thread. `send` and `recv` may overlap them.
    """

    #: The adapter's own settings: users give them in a table that has the backend's name.
    options: ClassVar[Mapping[str, Option]] = {}
    #: The name of the same library in torch.distributed, if it has one. Without it, torch runs over the bridge.
    torch_backend: ClassVar[str | None] = None
    #: The values of the ``device`` setting that it can start with.
    runs_on: ClassVar[Collection[str]] = ("cpu", "cuda")
    #: Whether primitives return a `Pending`. Calls must then progress unattended, and take effect in order.
    asynchronous: ClassVar[bool] = False
    #: Whether it waits in a loop that raises `interruption`. Otherwise a call that hangs ends the process.
    interruptible: ClassVar[bool] = False
    #: Whether it runs under an MPI launcher only. `needs_mpiexec` may be a preference.
    mpiexec_only: ClassVar[bool] = False
    #: Set from another thread, once a call has outlasted the timeout or has lost a peer.
    interruption: CommError | None = None
    #: Whether each collective compares the ranks' `signature`, and raises `MismatchError` on all of them before it
    #: writes to a tensor. Such an adapter gets calls on empty tensors too.
    compares_calls: ClassVar[bool] = False
    #: A 64-bit digest of the user's call that the next primitives, or a function from `bind`, are part of.
    signature: int = 0

    #: The dtypes that it moves. The others travel as uint8, which is required.
    dtypes: Collection[torch.dtype] = (torch.uint8,)
    #: The dtypes that it reduces as the contract demands, NaN and overflow included, by op.
    reductions: Mapping[ReduceOp, Collection[torch.dtype]] = {}
    #: The primitives that `bind` takes. It may add ``all_to_all``.
    binds: ClassVar[Collection[str]] = ("broadcast", "all_reduce", "all_gather", "reduce_scatter")
    #: While all ranks' tensors together have at most this many bytes, an all-reduce is fastest as one `all_to_all` in
    #: which each rank gets everything.
    exchange_bytes: ClassVar[int] = 0

    def __init__(self, group: Group) -> None:
        """Connect the group. Every member calls this. Without `subgroup`, it is called again for a second channel."""
        self.group = group

    @classmethod
    @abstractmethod
    def probe(cls) -> str:
        """Name the library and its version, or raise `BackendUnavailableError`. This must start nothing."""

    @classmethod
    def needs_mpiexec(cls, options: Mapping[str, Any]) -> bool:
        """Whether ``commlayer run`` and ``spawn`` must start the ranks through mpiexec."""
        return False

    def reaches(self, device: torch.device) -> bool:
        """Whether the library can read this device's memory. It must reach the CPU or the group's device."""
        return device.type == "cpu"

    def reduces(self, primitive: str, dtype: torch.dtype, op: ReduceOp) -> bool:
        """Whether a reducing primitive is native. Override it where `reductions` is not the same for all of them."""
        return self.defines(primitive) and dtype in self.reductions.get(op, ())

    @classmethod
    def classify(cls, error: Exception) -> type[CommError]:
        """Say which of commlayer's errors one of the library's amounts to."""
        return CommError

    def close(self) -> None:  # noqa: B027
        """Free what the group holds, without waiting for the peers."""

    def abort(self) -> None:
        """Like `close`, after a failure: the peers may be inside a call that this rank will never join."""
        self.close()

    @classmethod  # noqa: B027
    def abort_together(cls, adapters: Sequence[Backend], process_groups: Sequence[Any]) -> None:
        """Precede the `abort` of a communicator and its subgroups, for a library that cannot abort one at a time.

        ``process_groups`` are torch's groups of the same communicators.
        """

    # Required primitives.

    @abstractmethod
    def broadcast(self, t: Tensor, src: int) -> Pending | None:
        """Overwrite ``t`` with rank ``src``'s."""

    @abstractmethod
    def all_gather(self, out: Tensor, t: Tensor) -> Pending | None:
        """Fill ``out`` with the ranks' equally long ``t``, in rank order."""

    @abstractmethod
    def all_to_all(self, out: Tensor, t: Tensor, recv_counts: list[int], send_counts: list[int]) -> Pending | None:
        """Send consecutive pieces of ``t``, one to each rank, and fill ``out`` with those that arrive."""

    # Optional primitives: define one only where the library does better than a route through the required ones.

    def all_reduce(self, t: Tensor, op: ReduceOp) -> Pending | None:
        """Reduce in place, with the same result on every rank."""
        raise NotImplementedError

    def reduce(self, t: Tensor, dst: int, op: ReduceOp) -> Pending | None:
        """Reduce in place on ``dst``, and leave the other ranks' ``t`` unchanged."""
        raise NotImplementedError

    def reduce_scatter(self, out: Tensor, t: Tensor, op: ReduceOp) -> Pending | None:
        """Fill ``out`` with this rank's equal share of the reduction, and leave ``t`` unchanged."""
        raise NotImplementedError

    def all_gather_uneven(self, out: Tensor, t: Tensor, counts: list[int]) -> Pending | None:
        """Like `all_gather`, with ``counts[r]`` elements from rank ``r``."""
        raise NotImplementedError

    def reduce_scatter_uneven(self, out: Tensor, t: Tensor, counts: list[int], op: ReduceOp) -> Pending | None:
        """Like `reduce_scatter`, with ``counts[r]`` elements for rank ``r``."""
        raise NotImplementedError

    def bind(self, primitive: str, *arguments: Any) -> Callable[..., None]:
        """Give a blocking function that repeats a call on other tensors, for a library so fast that Python shows.

        The call is one of `binds` with ``arguments``, whose tensors only show their dtype and size. The function gets
        only the tensors. They are contiguous host memory of the same dtype and size, but may have any shape and
        require a gradient, so it should use nothing but their addresses.
        """
        raise NotImplementedError

    #: The values of the ``algorithm`` setting that `data_parallel` has, beside the default. commlayer runs the rest.
    algorithms: ClassVar[Collection[str]] = ()

    def data_parallel(self, replica: Replica) -> Engine:
        """Start the library's own data parallelism, or raise `UnsupportedError` on all ranks to leave it to torch's."""
        raise NotImplementedError

    def bare(self, collective: str, out: Tensor, t: Tensor, op: ReduceOp | None) -> Callable[[], object] | None:
        """Give the blocking call that a user of the library would write, for ``commlayer bench --bare``, or None.

        Only the whole job's group is asked, and only for a declared dtype and op. The root is rank 0, and pieces are
        equal. ``out`` is ``t`` for a call that works in place. The result need not end up in ``out``.
        """
        return None

    # Without these three, subgroups and point-to-point calls run on the device's default backend.

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        """Connect ``ranks``, in that order. Only they call this, all with one name that is new to this group."""
        raise NotImplementedError

    def send(self, t: Tensor, dst: int) -> Pending | None:
        raise NotImplementedError

    def recv(self, t: Tensor, src: int) -> Pending | None:
        raise NotImplementedError

    def defines(self, primitive: str) -> bool:
        """Whether the adapter has its own version of an optional method."""
        return getattr(type(self), primitive) is not getattr(Backend, primitive)
