"""Brings a job's ranks together at a torch store."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, replace
from datetime import timedelta
from urllib.parse import unquote, urlsplit

import torch.distributed as dist

from commlayer import compat
from commlayer.errors import CommError, CommTimeoutError, ConfigError, LaunchError, first_line
from commlayer.launch import addresses, presence, roll_call
from commlayer.launch.addresses import LOOPBACK, is_loopback
from commlayer.launch.launchers import Launch, detect
from commlayer.watch.errands import Errands

#: Where `commlayer run` serves the store. A script that then sets MASTER_PORT wants one of its own.
LAUNCHERS_PORT = "COMMLAYER_LAUNCHERS_STORE"

# A store outlives close(): its port cannot be bound again while a slower rank still uses the old one.
_stores: dict[tuple[object, ...], dist.Store] = {}
# All ranks call init() equally often, so this count keeps one call's keys from those of the last.
_meetings = itertools.count()


@dataclass(frozen=True)
class Meeting:
    """A rank's place in the job, complete, and a store that is private to this meeting."""

    rank: int
    world_size: int
    store: dist.Store
    #: None in a world of one.
    roll: roll_call.Roll | None = None
    #: Where the launcher that started this rank reads when it closed.
    launcher_store: dist.Store | None = None
    attendance: socket.socket | None = None

    @property
    def local_rank(self) -> int:
        return 0 if self.roll is None else self.roll.local_rank

    @property
    def local_world_size(self) -> int:
        return 1 if self.roll is None else self.roll.local_world_size

    def report_closing(self) -> None:
        """Tell the launcher, which blames the first of several failing ranks to close. It waits for no answer."""
        if self.launcher_store is not None:
            with contextlib.suppress(RuntimeError):
                self.launcher_store.set(closing_key(self.rank), str(time.time_ns()))

    def release_host(self) -> None:
        if self.attendance is not None:
            presence.leave(self.attendance)


def closing_key(rank: int) -> str:
    return f"commlayer/closed/{rank}"


def host_store(address: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Serve a store on ``address`` alone, where torch would listen everywhere. Port 0 takes a free one."""
    try:
        listener = presence.listen(address, port)
    except OSError as error:
        raise LaunchError(
            f"Rank 0 cannot listen on port {port}: {error.strerror}. Set MASTER_PORT to a free port, or start the "
            "job with commlayer run, which finds one."
        ) from None
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def meet(rank: int | None, world_size: int | None, init_method: str | None, timeout: timedelta) -> Meeting:
    """Find the other ranks. The arguments are those of ``init()``, and override the launcher's variables."""
    launch = _place(rank, world_size, init_method)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    if launch.world_size == 1:
        return Meeting(0, 1, dist.HashStore())
    prefix = f"commlayer/{restarts}/{next(_meetings)}"
    deadline = time.monotonic() + timeout.total_seconds()
    open_store = _store_opener(launch, init_method, timeout, deadline)

    def attend() -> Meeting:
        root, address = open_store()
        root.set_timeout(timeout)
        store = dist.PrefixStore(prefix, root)
        roll = roll_call.call(launch, store, deadline, timeout.total_seconds())
        if dist.is_initialized():
            address = _host_of_torchs_store(launch, roll)
        attendance = _attend(store, launch, address, timeout)
        launcher_store = root if _launcher_hosts_store(init_method) and not dist.is_initialized() else None
        return Meeting(launch.rank, launch.world_size, store, roll, launcher_store, attendance)

    return _by_deadline(attend, launch, deadline)


def meet_at(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> Meeting:
    """Find the other ranks at a store where torch has already brought them together."""
    if world_size == 1:
        return Meeting(0, 1, dist.HashStore())
    store, launch = dist.PrefixStore(f"commlayer/{next(_meetings)}", store), _given_place(rank, world_size)
    deadline = time.monotonic() + timeout.total_seconds()

    def attend() -> Meeting:
        roll = roll_call.call(launch, store, deadline, timeout.total_seconds())
        attendance = _attend(store, launch, _host_of_torchs_store(launch, roll), timeout)
        return Meeting(rank, world_size, store, roll, None, attendance)

    return _by_deadline(attend, launch, deadline)


def _host_of_torchs_store(launch: Launch, roll: roll_call.Roll) -> str | None:
    """Give rank 0's address, if the store may end with that rank and every rank can reach it."""
    if _launcher_hosts_store(None) or not all(host for host, _ in roll.directory.addresses):
        return None
    return roll.address if launch.rank == 0 else roll.directory.addresses[0][0]


def _attend(store: dist.Store, launch: Launch, address: str | None, timeout: timedelta) -> socket.socket | None:
    return None if address is None else presence.attend(store, launch.rank, launch.world_size, address, timeout)


def _by_deadline(attend: Callable[[], Meeting], launch: Launch, deadline: float) -> Meeting:
    """A call to the store never returns if its host is stopped, or if another program has the port."""
    where, errands = f"init on rank {launch.rank} of {launch.world_size}", Errands()
    advice = "Check that every rank started, and can reach MASTER_ADDR and MASTER_PORT."
    try:
        errand = errands.submit(attend)
        if not futures.wait([errand], deadline - time.monotonic() + 3).done:
            raise CommTimeoutError(
                f"{where}: the store, which rank 0 or the launcher hosts, does not answer. Its process is stopped, or "
                f"another program has the port. {advice}"
            )
        return errand.result()
    except CommError:
        raise
    except (RuntimeError, OSError) as error:
        kind = CommTimeoutError if "time" in first_line(error).lower() else LaunchError
        raise kind(f"{where}: the ranks did not all meet ({first_line(error)}). {advice}") from error
    finally:
        errands.close()


def _place(rank: int | None, world_size: int | None, init_method: str | None) -> Launch:
    if dist.is_initialized():
        if rank not in (None, dist.get_rank()) or world_size not in (None, dist.get_world_size()):
            raise ConfigError(
                f"init() was given rank={rank} and world_size={world_size}, but torch.distributed already runs as "
                f"rank {dist.get_rank()} of {dist.get_world_size()}. Leave both arguments out."
            )
        rank, world_size = dist.get_rank(), dist.get_world_size()
    launch = detect() if rank is None and world_size is None else _given_place(rank, world_size)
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


def _given_place(rank: int | None, world_size: int | None) -> Launch:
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


def _launcher_hosts_store(init_method: str | None) -> bool:
    port = os.environ.get("MASTER_PORT")
    offered = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get(LAUNCHERS_PORT, port) == port
    return offered and init_method in (None, "env://")


def _store_opener(
    launch: Launch, init_method: str | None, timeout: timedelta, deadline: float
) -> Callable[[], tuple[dist.Store, str | None]]:
    """Give a function for the store, with its address if rank 0 hosts it. MPI may start here, on the main thread."""
    if dist.is_initialized():
        return lambda: (compat.default_store(), None)
    if init_method is not None and init_method.startswith("file://"):
        if (init_method,) not in _stores:
            _stores[(init_method,)] = dist.FileStore(unquote(urlsplit(init_method).path), launch.world_size)
        return lambda: (_stores[(init_method,)], None)
    one_host = launch.local_world_size == launch.world_size
    rank_0_hosts = not _launcher_hosts_store(init_method)
    if launch.master_addr is None or launch.master_port is None:
        address, port = _on_a_free_port(launch, one_host, timeout)
    else:
        private = rank_0_hosts and (one_host or is_loopback(launch.master_addr))
        address, port = LOOPBACK if private else launch.master_addr, launch.master_port
        if rank_0_hosts and launch.rank == 0 and (address, port) not in _stores:
            _stores[address, port] = host_store(LOOPBACK if private else "", port, timeout)

    def connect() -> tuple[dist.Store, str | None]:
        if (address, port) not in _stores:
            _wait_for_port(launch, address, port, timeout, deadline)
            _stores[address, port] = dist.TCPStore(address, port, None, False, timeout)
        return _stores[address, port], address if rank_0_hosts else None

    return connect


def _wait_for_port(launch: Launch, address: str, port: int, timeout: timedelta, deadline: float) -> None:
    """torch's own retries overshoot the timeout, and print a stack trace each."""
    while True:
        try:
            socket.create_connection((address, port), 1).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                late = roll_call.never_arrived(launch, [0], timeout.total_seconds())
                raise CommTimeoutError(f"{late} ({address}:{port}: {error.strerror or error})") from None
        time.sleep(0.05)


def _on_a_free_port(launch: Launch, one_host: bool, timeout: timedelta) -> tuple[str, int]:
    with addresses.courier_for(launch, str(len(_stores)), timeout) as courier:
        store, mine = None, None
        if launch.rank == 0:
            store = host_store(LOOPBACK if one_host else "", 0, timeout)
            mine = f"{LOOPBACK if one_host else launch.master_addr or socket.gethostname()} {store.port}"
        address, port = courier(mine).split()
    if store is not None:
        _stores[address, int(port)] = store
    return address, int(port)
