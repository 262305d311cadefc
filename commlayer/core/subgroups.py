"""Subgroups and point-to-point links, on the device's default backend where an adapter has none."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence

from commlayer.backend import Backend
from commlayer.core import registry
from commlayer.core.operands import Operand
from commlayer.core.transport import Transport


def connect(parent: Backend, parent_name: str, ranks: Sequence[int], name: str) -> tuple[Backend, str]:
    """Connect some of a group's ranks, and return the adapter and its backend's name. Only those ranks call this."""
    if parent.defines("subgroup"):
        return parent.subgroup(ranks, name), parent_name
    return _on_default_backend(parent, ranks, name)


def duplicate(parent: Backend, name: str) -> Backend:
    """Connect all of a group's ranks a second time, on the same backend."""
    everyone = range(parent.group.world_size)
    if parent.defines("subgroup"):
        return parent.subgroup(everyone, name)
    return type(parent)(parent.group.subgroup(everyone, name))


def _on_default_backend(parent: Backend, ranks: Sequence[int], name: str) -> tuple[Backend, str]:
    default = registry.DEFAULTS[parent.group.device.type]
    adapter = registry.load_usable(default)
    options = {key: option.default for key, option in adapter.options.items()}
    return adapter(dataclasses.replace(parent.group.subgroup(ranks, name), options=options)), default


class Links:
    """Runs ``send`` and ``recv``. If the adapter has none, two ranks connect on the default backend at first use."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._native = transport.adapter.defines("send")
        self._pairs: dict[int, Transport] = {}
        self._locks = {} if self._native else {peer: threading.Lock() for peer in range(transport.world_size)}

    def run(self, primitive: str, x: Operand, peer: int) -> None:
        if self._native:
            self._transport.run(primitive, (x,), (peer,))
            return
        pair = sorted((self._transport.rank, peer))
        with self._locks[peer]:
            if peer not in self._pairs:
                backend, _ = _on_default_backend(self._transport.adapter, pair, f"pair-{pair[0]}-{pair[1]}")
                self._pairs[peer] = Transport(backend)
        self._pairs[peer].run(primitive, (x,), (pair.index(peer),))

    def close(self) -> None:
        while self._pairs:
            self._pairs.popitem()[1].close()
