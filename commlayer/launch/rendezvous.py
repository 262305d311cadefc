"""The rendezvous: brings a job's ranks together at a torch store."""

from __future__ import annotations

import functools
import itertools
import os
import socket
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, replace
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist

from commlayer.core.settings import Settings
from commlayer.errors import CommError, CommTimeoutError, ConfigError, LaunchError, first_line
from commlayer.launch import keepalive, membership, secret, stores
from commlayer.launch.deadline import Deadline
from commlayer.launch.launchers import Launch, detect
from commlayer.watch.store_thread import StoreThread

# Numbers the calls of init(), to keep their store keys apart. All ranks call init() equally often.
_meetings = itertools.count()
_STUCK_SECONDS = 2.5


@dataclass(frozen=True)
class Meeting:
    """The result of a rendezvous: this rank's place in the job, and a store that is private to this ``init()``."""

    rank: int
    world_size: int
    store: dist.Store
    #: None in a world of one.
    members: membership.Membership | None = None
    keepalive_socket: socket.socket | None = None

    @property
    def local_rank(self) -> int:
        return 0 if self.members is None else self.members.local_rank

    @property
    def local_world_size(self) -> int:
        return 1 if self.members is None else self.members.local_world_size

    @functools.cached_property
    def key(self) -> bytes:
        return os.urandom(32) if self.members is None else self.members.directory.key

    def release_host(self) -> None:
        if self.keepalive_socket is not None:
            keepalive.disconnect(self.keepalive_socket)


def meet(launch: Launch, init_method: str | None, settings: Settings, shared: str = "") -> Meeting:
    """Find the other ranks, which must all pass the same ``shared`` text."""
    if launch.world_size == 1:
        return Meeting(0, 1, dist.HashStore())
    prefix, deadline = f"commlayer/{next(_meetings)}", _deadline(launch, settings)
    timeout = timedelta(seconds=deadline.seconds)
    open_store = stores.store_opener(launch, init_method, timeout, deadline)

    def join() -> Meeting:
        root, rank_0_hosts = open_store()
        root.set_timeout(timeout)
        return _join(launch, dist.PrefixStore(prefix, root), settings, shared, deadline, rank_0_hosts=rank_0_hosts)

    return _with_deadline(join, deadline)


def meet_at(launch: Launch, root: dist.Store, settings: Settings, shared: str) -> Meeting:
    """Find the other ranks at a store where torch has already brought them together."""
    if launch.world_size == 1:
        return Meeting(0, 1, dist.HashStore())
    store, deadline = dist.PrefixStore(f"commlayer/{next(_meetings)}", root), _deadline(launch, settings)
    rank_0_hosts = not stores.launcher_hosts_store(None)
    return _with_deadline(lambda: _join(launch, store, settings, shared, deadline, rank_0_hosts=rank_0_hosts), deadline)


def _deadline(launch: Launch, settings: Settings) -> Deadline:
    return Deadline(f"init on rank {launch.rank} of {launch.world_size}", settings["timeout"])


def _join(
    launch: Launch, store: dist.Store, settings: Settings, shared: str, deadline: Deadline, *, rank_0_hosts: bool
) -> Meeting:
    store, members = membership.join(launch, store, shared, secret.of_job(settings), deadline)
    hosts, keepalive_socket = [host for host, _ in members.directory.addresses], None
    if rank_0_hosts and all(hosts):
        keepalive_socket = keepalive.connect(store, launch.rank, launch.world_size, hosts[0], deadline.seconds)
    return Meeting(launch.rank, launch.world_size, store, members, keepalive_socket)


def _with_deadline(join: Callable[[], Meeting], deadline: Deadline) -> Meeting:
    """Run the rendezvous on a thread: a store call hangs if the store is stopped or another program has its port."""
    where, store_thread = deadline.who, StoreThread()
    advice = "Check that every rank started, and can reach MASTER_ADDR and MASTER_PORT."
    try:
        request = store_thread.submit(join)
        while not futures.wait([request], 0.5).done:
            # The rendezvous prints its own notices and errors, unless it is stuck in a store call.
            deadline.notify(lambda: "an answer from the store", overdue=_STUCK_SECONDS)
            if deadline.left() < -_STUCK_SECONDS:
                raise CommTimeoutError(
                    f"{where}: the store at {deadline.address}, which rank 0 or the launcher hosts, does not answer. "
                    f"Its process is stopped, or another program has the port. {advice}"
                )
        return request.result()
    except CommError:
        raise
    except (RuntimeError, OSError) as error:
        kind = CommTimeoutError if "time" in first_line(error).lower() else LaunchError
        raise kind(f"{where}: the ranks did not all meet ({first_line(error)}). {advice}") from error
    finally:
        store_thread.close()


def place(rank: int | None, world_size: int | None, init_method: str | None) -> Launch:
    """Return this process's place. The arguments are those of ``init()``, and override the launcher's variables."""
    if dist.is_initialized():
        if rank not in (None, dist.get_rank()) or world_size not in (None, dist.get_world_size()):
            raise ConfigError(
                f"init() was given rank={rank} and world_size={world_size}, but torch.distributed already runs as "
                f"rank {dist.get_rank()} of {dist.get_world_size()}. Leave both arguments out."
            )
        rank, world_size = dist.get_rank(), dist.get_world_size()
    launch = detect() if rank is None and world_size is None else given_place(rank, world_size)
    if init_method is not None and init_method.startswith("tcp://"):
        try:
            url = urlsplit(init_method)
            launch = replace(launch, master_addr=url.hostname, master_port=url.port)
        except ValueError:
            launch = replace(launch, master_port=None)
        if not launch.master_addr or not launch.master_port:
            raise ConfigError(f"init_method {init_method!r} needs a host and a port, as in 'tcp://127.0.0.1:29500'.")
    elif init_method is not None and not init_method.startswith(("env://", "file://")):
        raise ConfigError(f"init_method is {init_method!r}. Use 'env://', 'tcp://HOST:PORT' or 'file://PATH'.")
    return launch


def given_place(rank: int | None, world_size: int | None) -> Launch:
    try:
        launch = detect()
    except LaunchError:
        if rank is None or world_size is None:
            raise
        launch = detect({name: value for name, value in os.environ.items() if name.startswith("MASTER_")})
    if launch.launcher == "none" and world_size != 1 and (rank is None or world_size is None):
        raise ConfigError("No launcher started this process, so init() needs both rank and world_size, or neither.")
    rank, world_size = launch.rank if rank is None else rank, launch.world_size if world_size is None else world_size
    if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise ConfigError(f"init() was given rank={rank!r} and world_size={world_size!r}; ranks count from 0 up to it.")
    if (rank, world_size) == (launch.rank, launch.world_size):
        return launch
    return Launch("none", rank, world_size, None, None, launch.master_addr, launch.master_port)
