"""The pieces of the tables that the commands print."""

from __future__ import annotations

from collections.abc import Sequence

PREFIXES = ("", "K", "M", "G", "T")


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(PREFIXES) - 1)
    return f"{size / 1024**power:.4g} {PREFIXES[power]}iB" if power else f"{size:.4g} B"


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def aligned(rows: Sequence[Sequence[str]], left: int = 0) -> list[str]:
    """Return the rows as lines. The first ``left`` columns are aligned on the left, and the others on the right."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return [
        "".join([*map(str.ljust, row[:left], widths), *map(str.rjust, row[left:], widths[left:])]).rstrip()
        for row in rows
    ]


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
