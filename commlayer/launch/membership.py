"""Waits until every rank has reached the store, reports missing ranks, and exchanges the ranks' hosts and addresses."""

from __future__ import annotations

import contextlib
import hmac
import json
import os
import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch.distributed as dist

from commlayer.environment import loopback_interface
from commlayer.errors import CommTimeoutError, ConfigError, LaunchError
from commlayer.launch import keepalive
from commlayer.launch.addresses import LOOPBACK, is_loopback, resolved, towards
from commlayer.launch.deadline import Deadline
from commlayer.launch.launchers import Launch
from commlayer.watch.peers import Directory
from commlayer.watch.reports import named

#: The first rank to time out adds this to the count of arrivals, which makes the others give up too.
_GIVEN_UP = 1 << 40
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Membership(NamedTuple):
    local_rank: int
    local_world_size: int
    directory: Directory
    #: This host's address as the other hosts see it, and its interface if a library could not find that by itself.
    address: str
    interface: str | None
    #: A number for each rank's host. It is empty if nothing tells the hosts apart.
    host_ids: tuple[int, ...]


def join(
    launch: Launch, shared: dist.Store, settings: str, secret: bytes, deadline: Deadline
) -> tuple[dist.Store, Membership]:
    """Wait for all ranks. Return a prefix of the store that is private to this start, and the ranks' layout."""
    rank, size = launch.rank, launch.world_size
    prefix = _KeyPrefix(launch, shared)
    store = dist.PrefixStore(str(prefix.join(deadline)), shared)
    store.set(f"host/{rank}", json.dumps([_machine(), os.environ.get("GROUP_RANK")]))
    store.set(f"settings/{rank}", settings)
    _wait_for_all(store, "arrived", launch, deadline, prefix.admit)
    # Launchers with different --node-rank count as different hosts, even on one machine.
    nodes = store.multi_get([f"host/{each}" for each in range(size)])
    hosts = [json.loads(node)[0] for node in nodes]
    local_rank = hosts[:rank].count(hosts[rank]) if launch.local_rank is None else launch.local_rank
    local_size = launch.local_world_size or hosts.count(hosts[rank])

    address = _own_address(store, launch, LOOPBACK if local_size == size else _store_address(store))
    listener = keepalive.listen(address, 0)
    with contextlib.ExitStack() as undo:
        undo.callback(listener.close)
        store.set(f"answers-at/{rank}", mine := json.dumps([address, listener.getsockname()[1], secrets.token_hex(16)]))
        token = store.compare_set("token", "", secrets.token_hex(16)).decode()
        _wait_for_all(store, "listening", launch, deadline)
        records = store.multi_get([f"answers-at/{each}" for each in range(size)])
        _require_equal(store, launch)
        undo.pop_all()
    # The key depends on this rank's own address and random number. So a signature from an earlier job is worthless, and
    # so is one that a peer has sent to a forged address.
    records[rank] = mine.encode()
    key = hmac.digest(secret, b"".join(records), "sha256")
    addresses = [  # A loopback address on another host cannot be reached from here.
        ("" if local_size < size and is_loopback(host) and name != hosts[rank] else host, port)
        for (host, port, _), name in zip(map(json.loads, records), hosts, strict=True)
    ]
    on_one_host = all(is_loopback(host) for host, _ in addresses)
    interface = (
        loopback_interface() if on_one_host else None if _name_resolves_to_real_address() else _interface_of(address)
    )
    numbers = {name: number for number, name in enumerate(dict.fromkeys(nodes))}
    host_ids = tuple(numbers[name] for name in nodes) if len(numbers) > 1 else ()
    directory = Directory(listener, addresses, token, key)
    return store, Membership(local_rank, local_size, directory, address, interface, host_ids)


def _own_address(store: dist.Store, launch: Launch, store_address: str) -> str:
    """Return this host's address on the route to the store. The store's own host may need the route to a peer."""
    mine = "" if is_loopback(store_address) else towards(store_address)
    store.set(f"address/{launch.rank}", mine)
    if mine:
        return mine
    far = next(filter(None, store.multi_get([f"address/{each}" for each in range(launch.world_size)])), None)
    return LOOPBACK if far is None else towards(far.decode())


class _KeyPrefix:
    """Gives this start of the job its own key prefix, since earlier starts leave keys in a file or torchrun's store.

    Each process draws a ticket from a counter. Rank 0 keeps posting its own ticket together with the highest one drawn
    so far. A post that covers a rank's ticket was written after that rank arrived, so it comes from the current rank 0.
    """

    def __init__(self, launch: Launch, store: dist.Store) -> None:
        self._launch, self._store = launch, store
        self._ticket = store.add("tickets", 1)

    def admit(self) -> None:
        if self._launch.rank == 0:
            self._store.set("admitted", str(self._store.add("tickets", 0) << 32 | self._ticket))

    def join(self, deadline: Deadline) -> int:
        """Wait for the current rank 0's post, and return its ticket."""
        self.admit()

        def is_admitted() -> bool:
            return self._store.add("admitted", 0) >> 32 >= self._ticket

        if not deadline.wait_until(is_admitted, lambda: "rank 0", _first_on_this_host(self._store)):
            raise never_arrived([0], deadline)
        return self._store.add("admitted", 0) % 2**32


def _machine() -> str:
    """Identify this machine by name and boot id, since containers on different machines may share a name."""
    return f"{socket.gethostname()} {_BOOT_ID.read_text() if _BOOT_ID.exists() else ''}"


def _first_on_this_host(store: dist.Store) -> Callable[[str], bool]:
    return lambda name: store.add(f"{name}/{_machine()}", 1) == 1


def _require_equal(store: dist.Store, launch: Launch) -> None:
    settings = store.multi_get([f"settings/{rank}" for rank in range(launch.world_size)])
    for rank, theirs in enumerate(settings):
        if theirs != settings[0]:
            time.sleep(1)  # Let the other ranks read the settings too, before this process exits and ends the store.
            raise ConfigError(
                f"init: rank 0 has {settings[0].decode()}, but rank {rank} has {theirs.decode()}. Give all ranks the "
                "same settings. commlayer doctor shows where a host's come from."
            )


def never_arrived(ranks: list[int], deadline: Deadline) -> CommTimeoutError:
    return CommTimeoutError(
        f"{deadline.who}: after {deadline.seconds:g} s, {named(ranks)} never arrived at {deadline.address}. Check that "
        "every rank started and calls init(), and can reach MASTER_ADDR and MASTER_PORT."
    )


def _wait_for_all(
    store: dist.Store, stage: str, launch: Launch, deadline: Deadline, meanwhile: Callable[[], None] = lambda: None
) -> None:
    """Wait until all ranks reach ``stage``. The store's own wait cannot say who is missing, and prints warnings."""
    if store.add(f"{stage}/{launch.rank}", 1) > 1:
        raise LaunchError(
            f"init: two processes claim to be rank {launch.rank} of {launch.world_size}. Give each host its own "
            "--node-rank, or each process its own RANK, and unset a RANK that a launcher's ranks inherit."
        )
    store.add(stage, 1)

    def all_have_arrived() -> bool:
        meanwhile()
        return store.add(stage, 0) >= launch.world_size

    def absent() -> list[int]:
        return [rank for rank in range(launch.world_size) if not store.add(f"{stage}/{rank}", 0)]

    if not deadline.wait_until(all_have_arrived, lambda: named(absent()), _first_on_this_host(store)):
        if not (missing := absent()):
            return
        store.compare_set("missing", "", json.dumps(missing))
        store.add(stage, _GIVEN_UP)
    if store.add(stage, 0) >= _GIVEN_UP:
        missing = json.loads(store.get("missing"))
        time.sleep(1)  # Let the other ranks read the list too, before this process exits and ends the store or the job.
        raise never_arrived(missing, deadline)


def _store_address(store: Any) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return resolved(store.host if isinstance(store, dist.TCPStore) else socket.gethostname())


def _name_resolves_to_real_address() -> bool:
    """Return whether the host's name resolves to a real address. gloo listens there, even if it is loopback."""
    try:
        return not is_loopback(socket.gethostbyname(socket.gethostname()))
    except OSError:
        return False


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
