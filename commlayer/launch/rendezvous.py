"""Brings a job's ranks together at a torch store."""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
import os
import socket
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from urllib.parse import unquote, urlsplit

import torch.distributed as dist

from commlayer import compat
from commlayer.errors import CommTimeoutError, ConfigError, LaunchError, first_line
from commlayer.launch import addresses, presence
from commlayer.launch.launchers import Launch, detect

LOOPBACK = "127.0.0.1"

# A store outlives close(): its port cannot be bound again while a slower rank still uses the old one.
_stores: dict[tuple[object, ...], dist.Store] = {}
# All ranks call init() equally often, so this count keeps one call's keys from those of the last.
_meetings = itertools.count()


@dataclass(frozen=True)
class Meeting:
    """A rank's place in the job, complete, and a store that is private to this meeting."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    store: dist.Store
    #: Where the launcher that started this rank reads when it closed.
    launcher_store: dist.Store | None = None
    attendance: socket.socket | None = None

    def report_closing(self) -> None:
        """Tell the launcher, which blames the first of several failing ranks to close. It waits for no answer."""
        if self.launcher_store is not None:
            with contextlib.suppress(RuntimeError):
                self.launcher_store.set(closing_key(self.rank), repr(time.time()))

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
    prefix = f"commlayer/{restarts}/{next(_meetings)}"
    if launch.world_size == 1 and not dist.is_initialized():
        return Meeting(0, 1, 0, 1, dist.HashStore())
    try:
        root, address = _root_store(launch, init_method, timeout)
        root.set_timeout(timeout)
        store = dist.PrefixStore(prefix, root)
        attendance = (
            None if address is None else presence.attend(store, launch.rank, launch.world_size, address, timeout)
        )
        local_rank, local_world_size = _local_place(launch, store)
    except (LaunchError, ConfigError):
        raise
    except (RuntimeError, OSError) as error:
        cause = first_line(error)
        kind = CommTimeoutError if "time" in cause.lower() else LaunchError
        raise kind(
            f"init on rank {launch.rank} of {launch.world_size}: the ranks did not all meet ({cause}). Check that "
            "every rank started, and can reach MASTER_ADDR and MASTER_PORT."
        ) from error
    launcher_store = root if _launcher_hosts_store(init_method) and not dist.is_initialized() else None
    return Meeting(launch.rank, launch.world_size, local_rank, local_world_size, store, launcher_store, attendance)


def meet_at(store: dist.Store, rank: int, world_size: int) -> Meeting:
    """Find the other ranks at a store where torch has already brought them together."""
    store = dist.PrefixStore(f"commlayer/{next(_meetings)}", store)
    return Meeting(rank, world_size, *_local_place(_given_place(rank, world_size), store), store)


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
    return init_method in (None, "env://") and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _root_store(launch: Launch, init_method: str | None, timeout: timedelta) -> tuple[dist.Store, str | None]:
    """Give the store, and its address if rank 0 hosts it."""
    if dist.is_initialized():
        return compat.default_store(), None
    if init_method is not None and init_method.startswith("file://"):
        key: tuple[object, ...] = (init_method,)
        if key not in _stores:
            _stores[key] = dist.FileStore(unquote(urlsplit(init_method).path), launch.world_size)
        return _stores[key], None
    one_host = launch.local_world_size == launch.world_size
    if launch.master_addr is None or launch.master_port is None:
        return _store_on_a_free_port(launch, one_host, timeout)
    rank_0_hosts = not _launcher_hosts_store(init_method)
    private = rank_0_hosts and (one_host or is_loopback(launch.master_addr))
    address = LOOPBACK if private else launch.master_addr
    key = (address, launch.master_port)
    if key not in _stores:
        if rank_0_hosts and launch.rank == 0:
            _stores[key] = host_store(LOOPBACK if private else "", launch.master_port, timeout)
        else:
            _stores[key] = dist.TCPStore(address, launch.master_port, None, False, timeout)
    return _stores[key], address if rank_0_hosts else None


def is_loopback(address: str) -> bool:
    """Judge by the spelling: a host's own name often resolves to loopback there, and to its real address elsewhere."""
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _store_on_a_free_port(launch: Launch, one_host: bool, timeout: timedelta) -> tuple[dist.Store, str]:
    courier = addresses.courier_for(launch, str(len(_stores)), timeout)
    store, mine = None, None
    if launch.rank == 0:
        store = host_store(LOOPBACK if one_host else "", 0, timeout)
        mine = f"{LOOPBACK if one_host else launch.master_addr or socket.gethostname()} {store.port}"
    address, port = courier(mine).split()
    _stores[address, port] = dist.TCPStore(address, int(port), None, False, timeout) if store is None else store
    return _stores[address, port], address


def _local_place(launch: Launch, store: dist.Store) -> tuple[int, int]:
    """Give the local rank and size, from the ranks' host names where the launcher left one out."""
    store.set(f"host/{launch.rank}", socket.gethostname())
    if launch.local_rank is not None and launch.local_world_size is not None:
        return launch.local_rank, launch.local_world_size
    hosts = store.multi_get([f"host/{rank}" for rank in range(launch.world_size)])
    local_rank = hosts[: launch.rank].count(hosts[launch.rank]) if launch.local_rank is None else launch.local_rank
    return local_rank, launch.local_world_size or hosts.count(hosts[launch.rank])
