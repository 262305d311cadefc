"""Detects launchers whose flags contradict each other, such as two with the same ``--node-rank``.

The ranks cannot detect this: two ranks 0 would each host a store, and without a rank 0 there is no store. So each
launcher keeps sending its flags to the master port over UDP, which does not clash with the store's TCP.

The launcher that receives them replies with the contradiction, or with an empty text once it has heard from every host.
Ranks do not wait for this check. If a firewall drops the datagrams, a contradictory job ends at its timeout.
"""

from __future__ import annotations

import contextlib
import math
import os
import socket
import threading
import time

from commlayer.errors import LaunchError
from commlayer.launch.addresses import is_loopback, towards
from commlayer.launch.job import Nodes

_SEND_EVERY_SECONDS = 0.2
#: The receiver keeps replying for this long after its decision, so that every launcher gets it.
_LINGER_SECONDS = 1.5


class NodeCheck:
    def __init__(self, nodes: Nodes, shared_flags: str) -> None:
        """Start the check in the background. ``shared_flags`` must be the same on all hosts."""
        self._nodes, self._flags = nodes, shared_flags
        self._name = f"{socket.gethostname()} (pid {os.getpid()})"
        self._problem = ""
        self._verdict: str | None = None
        self._latest: dict[str, str] = {}
        self._heard: set[str] = set()
        self._end = math.inf
        self._thread = threading.Thread(target=self._run, name="commlayer-node-check", daemon=True)
        self._thread.start()

    def raise_problem(self) -> None:
        if self._problem:
            self._thread.join()
            raise LaunchError(self._problem)

    def _run(self) -> None:
        address, port = self._nodes.master_addr, self._nodes.master_port
        with contextlib.suppress(OSError):  # The ranks report an address that does not resolve.
            found = socket.getaddrinfo(address, port, type=socket.SOCK_DGRAM)
            family, kind, _, _, master = min(found, key=lambda entry: entry[0] != socket.AF_INET)
            with socket.socket(family, kind) as channel:
                own = "" if is_loopback(str(master[0])) and not is_loopback(address) else towards(str(master[0]))
                try:
                    channel.bind((own, port))
                except OSError:  # Another launcher on this machine has the port, and is the receiver.
                    channel.bind((own, 0))
                while time.monotonic() < self._end:
                    # This round has timed out, or the datagram is not ours.
                    with contextlib.suppress(OSError, ValueError):
                        self._exchange(channel, master)

    def _exchange(self, channel: socket.socket, master: tuple[object, ...]) -> None:
        """Send this host's flags, and serve the socket until it is time to send them again."""
        end = time.monotonic() + _SEND_EVERY_SECONDS
        with contextlib.suppress(OSError):
            channel.sendto(f"flags\n{self._nodes.node_rank}\n{self._name}\n{self._flags}".encode(), master)
        while (left := end - time.monotonic()) > 0:
            channel.settimeout(left)
            message, sender = channel.recvfrom(2048)
            match message.decode().split("\n"):
                case ["verdict", problem]:
                    self._problem, self._end = problem, min(self._end, time.monotonic() + _LINGER_SECONDS)
                case ["flags", node_rank, name, flags]:
                    if self._verdict is None:
                        self._verdict = self._judge(node_rank, name, flags)
                    if self._verdict is not None:
                        channel.sendto(f"verdict\n{self._verdict}".encode(), sender)

    def _judge(self, node_rank: str, name: str, flags: str) -> str | None:
        """Return the problem, an empty text if all hosts agree, or None while some have not been heard."""
        if flags != self._flags:
            return f"The launcher on {name} has {flags}, but that on {self._name} has {self._flags}. Make them equal."
        other = self._latest.get(node_rank, name)
        # Two launchers that send alternately are both alive, so this is not one launcher that was restarted.
        if other != name and name in self._heard:
            return (
                f"Two hosts have --node-rank {node_rank}: {' and '.join(sorted((name, other)))}. Give each host its "
                f"own, from 0 to {self._nodes.nnodes - 1}, and give 0 to {self._nodes.master_addr}."
            )
        self._heard.add(name)
        self._latest[node_rank] = name
        return "" if len(self._latest) == self._nodes.nnodes else None
