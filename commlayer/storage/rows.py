"""Copies rows between the ranges in which a matrix was saved and those in which it is now held."""

from __future__ import annotations

from typing import Any

from torch import Tensor

#: The elements to copy at a time, since taking a slice of a file may itself make a copy.
_CHUNK = 2**22


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def copy(target: Tensor, wanted: range, source: Any, held: range) -> None:
    """Copy the shared rows. ``target`` holds the matrix's rows in ``wanted``, and ``source`` those in ``held``."""
    both, step = overlap(wanted, held), max(_CHUNK // target.shape[1], 1)
    for start in both[::step]:
        stop = min(start + step, both.stop)
        target[start - wanted.start : stop - wanted.start] = source[start - held.start : stop - held.start]
