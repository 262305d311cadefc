"""Exchanges of pickled objects. A payload is never empty, and must be writable for ``torch.frombuffer``."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch

from commlayer.core import pickles
from commlayer.core.arguments import ArgumentChecker
from commlayer.core.transport import Transport

Payload = bytearray | memoryview


def pickled(obj: Any, key: bytes, check: ArgumentChecker) -> memoryview:
    try:
        return pickles.dumps(obj, key)
    except Exception as error:
        raise check.wrong_type(f"obj cannot be pickled ({error}). Send plain data instead.") from error


def broadcast_bytes(transport: Transport, src: int, payload: Payload) -> Payload:
    """Return rank ``src``'s payload."""
    size = torch.tensor([len(payload)], device="cpu")
    transport.run("broadcast", (size,), (src,))
    data = payload if transport.rank == src else np.empty(int(size), np.uint8).data
    transport.run("broadcast", (torch.frombuffer(data, dtype=torch.uint8),), (src,))
    return data


def all_gather_bytes(transport: Transport, payload: Payload) -> list[memoryview]:
    """Return every rank's payload."""
    sizes = tuple(size for (size,) in transport.all_gather_integers([len(payload)]))
    joined = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
    transport.run("all_gather_uneven", (joined, torch.frombuffer(payload, dtype=torch.uint8)), (sizes,))
    memory = joined.numpy().data
    return [memory[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]
