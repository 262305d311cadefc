"""The adapter interface: all that an adapter implements, declares and may import.

An adapter is a subclass of `Backend`, named in the entry-point group ``commlayer.backends``. It declares which calls
its library carries out correctly, and forwards those. The Communicator builds everything else from them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import os
import socket
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store, TCPStore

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
from commlayer.options import Option, boolean, one_of, whole_number, word
from commlayer.patches.imports import unaliased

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

#: The dtypes that an adapter may get. A Communicator takes others too, and passes them on as integers.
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

    __hash__ = str.__hash__  # Enum's own hash is written in Python, and every call hashes its op.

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
    #: This process's index among the job's ranks on its host, and their number. A subgroup inherits both.
    local_rank: int
    local_world_size: int
    #: Whether all members run on this host.
    one_host: bool
    device: torch.device
    #: A key-value store that the members share. Its keys are private to this group.
    store: Store
    timeout: timedelta
    #: The values of the settings that the adapter declares in `Backend.options`.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    #: The group's name, which is unique within the job and equal on all members.
    name: str = "world"
    #: The address at which the other ranks can reach this host.
    address: str = "127.0.0.1"
    #: The network interface that leads to the other ranks. It is set if a library could not find it from the host's
    #: name.
    interface: str | None = None
    #: A number for each member's host. It is empty if the hosts are not known.
    host_ids: tuple[int, ...] = ()
    #: Whether every rank of the job computes on a GPU.
    all_on_gpus: bool = False

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    def hosts(self) -> list[list[int]]:
        """Return the group's ranks, as one list for each host."""
        if self.one_host or not self.host_ids:
            return [list(range(self.world_size))]
        hosts: dict[int, list[int]] = {}
        for rank, host in enumerate(self.host_ids):
            hosts.setdefault(host, []).append(rank)
        return list(hosts.values())

    def using_interface(self, variable: str) -> contextlib.AbstractContextManager[None]:
        """Set a library's variable, such as NCCL_SOCKET_IFNAME, to `interface`, unless the user has set it."""
        return variables({} if self.interface is None or os.environ.get(variable) else {variable: self.interface})

    def subgroup(self, ranks: Sequence[int], name: str) -> Group:
        """Return the group of ``ranks``, which count within this group and must include this process."""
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
    """Open a new connection to the store, since a thread that waits for a key blocks its whole connection."""
    root: Any = store
    while isinstance(root, PrefixStore):
        root = root.underlying_store
    if not isinstance(root, TCPStore):
        return store
    socket.socket().close()  # Raise now if no descriptor is left. torch would retry, and log, for the whole timeout.
    prefix = store.compare_set("prefix", "", uuid.uuid4().hex).decode()
    return PrefixStore(prefix, TCPStore(root.host, root.port, None, False, timeout))


@dataclasses.dataclass(frozen=True)
class Replica:
    """The model that a data-parallel engine must keep equal across the ranks."""

    #: Each trained parameter once, with equal values on all ranks. Partial FC's shards are left out.
    parameters: Sequence[torch.nn.Parameter]
    #: ``algorithm`` and ``optimizers`` are the user's arguments to DistributedDataParallel.
    algorithm: Any
    optimizers: Sequence[torch.optim.Optimizer]
    bucket_bytes: int
    #: The reason why no engine can run this model, if commlayer knows of one.
    obstacle: str | None
    #: The name from the argument or the settings, if it is among the adapter's `algorithms`, and the setting
    #: ``communication_interval``.
    setting: tuple[str, int | None] | None = None


class Engine(Protocol):
    """A library's own data parallelism. DistributedDataParallel exposes its public attributes."""

    def listen(self, on: bool) -> None:
        """Start or stop acting on gradients. An engine starts out not listening."""

    def start_step(self) -> None:
        """Begin a step that synchronises gradients. This is called once, before the step's first gradient."""

    def last_gradient_is_ready(self) -> None:
        """Arrange for the averaged results to be in place when the current backward pass ends."""

    def close(self) -> None:
        """Take all hooks off the parameters, without waiting for the peers."""


class Backend(ABC):
    """One library's connection between the ranks of a group.

    Every tensor that reaches a primitive is one-dimensional, contiguous, free of autograd, on a device that
    `reaches` accepts, and of a declared dtype. ``out`` never overlaps ``t``. Counts are in elements, and ranks count
    within the group. Only `all_to_all` and the uneven primitives ever see an empty tensor.

    A primitive blocks and returns None, or, if the adapter is `asynchronous`, returns a `Pending`. Collectives come
    one at a time, though not always from the same thread. One `send` to each peer and one `recv` from each peer may
    overlap them, and each other.
    """

    #: The adapter's own settings: users give them in a table that has the backend's name.
    options: ClassVar[Mapping[str, Option]] = {}
    #: The name of the same library in torch.distributed, if it has one. Without it, torch runs over the bridge.
    torch_backend: ClassVar[str | None] = None
    #: The values of the ``device`` setting that the adapter can start with.
    runs_on: ClassVar[Collection[str]] = ("cpu", "cuda")
    #: Whether primitives return a `Pending`. Calls must then progress without polling, and take effect in order.
    #: If such a library reaches only the GPU, it must enqueue as NCCL does: its calls and their ``wait`` only add work
    #: to the current stream, and a call that is on that stream already may return None.
    asynchronous: ClassVar[bool] = False
    #: Whether primitives wait in a loop that raises `interruption`. Otherwise a call that hangs ends the process.
    interruptible: ClassVar[bool] = False
    #: Whether the adapter cannot run without an MPI launcher. `needs_mpiexec` alone may be a mere preference.
    mpiexec_only: ClassVar[bool] = False
    #: The error to raise. The watchdog's thread sets it once a call has timed out or has lost a peer.
    interruption: CommError | None = None
    #: Whether each collective compares the ranks' `signature`, and raises `MismatchError` on all of them before it
    #: writes to a tensor. Such an adapter gets calls on empty tensors too.
    compares_calls: ClassVar[bool] = False
    #: A 64-bit digest of the user's current call. The executor sets it before it runs that call's primitives.
    signature: int = 0

    #: The dtypes that the library can send. The others travel as uint8, which every adapter must support.
    dtypes: Collection[torch.dtype] = (torch.uint8,)
    #: For each op, the dtypes that the library reduces as the contract demands, NaN and overflow included.
    reductions: Mapping[ReduceOp, Collection[torch.dtype]] = {}
    #: The primitives that `bind` accepts. An adapter may add ``all_to_all``.
    binds: ClassVar[Collection[str]] = ("broadcast", "all_reduce", "all_gather", "reduce_scatter")
    #: If the ranks' tensors add up to at most this many bytes, an all-reduce runs as one `all_to_all` that sends every
    #: rank everything. Set it where that is faster than the library's own all-reduce.
    exchange_bytes: ClassVar[int] = 0

    def __init__(self, group: Group) -> None:
        """Connect the group. Every member calls this, and again for each further channel if there is no `subgroup`."""
        self.group = group

    @classmethod
    @abstractmethod
    def probe(cls) -> str:
        """Return the library's name and version, or raise `BackendUnavailableError`. This must start nothing."""

    @classmethod
    def needs_mpiexec(cls, options: Mapping[str, Any]) -> bool:
        """Whether ``commlayer run`` and ``spawn`` must start the ranks through mpiexec."""
        return False

    def reaches(self, device: torch.device) -> bool:
        """Whether the library can read this device's memory. It must reach the CPU or the group's device."""
        return device.type == "cpu"

    def reduces(self, primitive: str, dtype: torch.dtype, op: ReduceOp) -> bool:
        """Whether the library can do this reduction. Override it if `reductions` does not hold for every primitive."""
        return self.defines(primitive) and dtype in self.reductions.get(op, ())

    @classmethod
    def classify(cls, error: Exception) -> type[CommError]:
        """Return the class of commlayer's errors that matches one of the library's errors."""
        return CommError

    def close(self) -> None:  # noqa: B027
        """Free the group's resources, without waiting for the peers."""

    def abort(self) -> None:
        """Close after a failure, when the peers may be inside a call that this rank will never join."""
        self.close()

    @classmethod  # noqa: B027
    def abort_together(cls, adapters: Sequence[Backend], process_groups: Sequence[Any]) -> None:
        """Abort a communicator and its subgroups at once, if the library cannot abort them one by one.

        This is called before each adapter's `abort`. ``process_groups`` are torch's groups of the same communicators.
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
        """Return a blocking function that repeats one call on other tensors, with less Python than the primitive.

        ``primitive`` is one of `binds`, and ``arguments`` are its arguments, whose tensors only show a dtype and a
        size. The returned function takes only the tensors. These are contiguous tensors of the same dtype and size, on
        the CPU unless the library enqueues. They may have any shape and require a gradient, so the function should use
        nothing but their addresses.
        """
        raise NotImplementedError

    #: The values of the ``algorithm`` setting that `data_parallel` implements, beside the default. commlayer runs the
    #: rest.
    algorithms: ClassVar[Collection[str]] = ()

    def data_parallel(self, replica: Replica) -> Engine:
        """Start the library's own data parallelism.

        Raise `UnsupportedError` on all ranks to fall back to torch's DDP.
        """
        raise NotImplementedError

    def bare(self, collective: str, out: Tensor, t: Tensor, op: ReduceOp | None) -> Callable[[], object] | None:
        """Return the blocking call that a user of the library would write, for ``commlayer bench --bare``, or None.

        This is called on the whole job's group only, and with a declared dtype and op. The root is rank 0, and pieces
        are equal. ``out`` is ``t`` for a call that works in place. The result need not end up in ``out``.
        """
        return None

    # Without these three, subgroups and point-to-point calls run on the device's default backend.

    def subgroup(self, ranks: Sequence[int], name: str) -> Backend:
        """Connect ``ranks``, in that order. Only those ranks call this, all with one name that is new to this group."""
        raise NotImplementedError

    def send(self, t: Tensor, dst: int) -> Pending | None:
        raise NotImplementedError

    def recv(self, t: Tensor, src: int) -> Pending | None:
        raise NotImplementedError

    def defines(self, primitive: str) -> bool:
        """Whether the adapter has its own version of an optional method."""
        return getattr(type(self), primitive) is not getattr(Backend, primitive)
