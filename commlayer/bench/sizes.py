"""Sizes in bytes, as nccl-tests writes them: K, M and G are powers of 1024."""

from __future__ import annotations

import re

from commlayer.errors import ConfigError
from commlayer.tables import PREFIXES

_SMALLEST, _LARGEST = 2**10, 2**26


def parse_size(text: str, flag: str) -> int:
    found = re.fullmatch(r"(\d{1,16}(?:\.\d+)?)\s*(?:([KMGT])I?)?B?", text.strip().upper())
    size = int(float(found[1]) * 1024 ** PREFIXES.index(found[2] or "")) if found else 0
    if size < 1:
        raise ConfigError(f"{flag} is {text!r}. Give a size of 1 byte or more, such as 512, 4K, 64M or 1G.")
    return size


def size_range(smallest: str | None, largest: str | None, factor: int) -> list[int]:
    """Return the sizes from ``smallest`` to ``largest``. A missing end gets its default, or else the other end."""
    end = None if largest is None else parse_size(largest, "-e")
    sizes = [min(_SMALLEST, end or _SMALLEST) if smallest is None else parse_size(smallest, "-b")]
    end = end or max(_LARGEST, sizes[0])
    if sizes[0] > end:
        raise ConfigError(f"-b is {smallest}, which is above -e, {largest}. -b is the smallest size.")
    while sizes[-1] * factor <= end:
        sizes.append(sizes[-1] * factor)
    return sizes
