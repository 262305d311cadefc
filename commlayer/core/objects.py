"""Exchanges of pickled objects."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from commlayer.core.arguments import Arguments
from commlayer.core.operands import operand
from commlayer.core.transport import Transport


def pickled(obj: Any, check: Arguments) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise check.wrong_type(f"obj cannot be pickled ({error}). Send plain data instead.") from error


def broadcast_bytes(transport: Transport, payload: bytes, src: int) -> memoryview:
    """Give rank ``src``'s payload."""

    def broadcast(array: Any) -> None:
        transport.run("broadcast", (operand(array),), (src,), reads=transport.rank == src, writes=transport.rank != src)

    size = np.array([len(payload)], np.int64)
    broadcast(size)
    data = np.frombuffer(payload, np.uint8) if transport.rank == src else np.empty(size[0], np.uint8)
    broadcast(data)
    return data.data


def all_gather_bytes(transport: Transport, payload: bytes) -> list[memoryview]:
    """Give every rank's payload."""
    sizes = [size for (size,) in transport.all_gather_integers([len(payload)])]
    joined = np.empty(sum(sizes), np.uint8)
    transport.run("all_gather_uneven", (operand(joined), operand(np.frombuffer(payload, np.uint8))), (tuple(sizes),))
    return [piece.data for piece in np.split(joined, np.cumsum(sizes[:-1], dtype=np.int64))]
