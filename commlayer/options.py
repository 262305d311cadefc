"""A setting's declaration, and parsers that take a value as typed in code, a file or a variable.

A parser raises ``ValueError`` saying what it expected. The caller adds the key, the value and its source.
"""

import difflib
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_UNITS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_AMOUNT = re.compile(r"((?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)\s*")
_LONGEST_WAIT = 365 * 86400.0


@dataclass(frozen=True)
class Option:
    """One setting: its default, and the function that checks and converts what a user gave."""

    default: object
    parse: Callable[[object], object]


@dataclass(frozen=True, repr=False)
class Secret:
    """A value that is never shown."""

    text: str

    def __repr__(self) -> str:
        return "hidden"


def nearest(name: str, known: Iterable[str], cutoff: float = 0.0) -> str | None:
    """Return the known name that is most like ``name``, if its similarity (0 to 1) is at least ``cutoff``."""
    return next(iter(difflib.get_close_matches(name, sorted(known), n=1, cutoff=cutoff)), None)


def word(value: object) -> str:
    """Return the value as lower-case text, without the spaces and quotes that env files leave around it."""
    if isinstance(value, (list, tuple, dict, set)):
        raise ValueError("expected a single value")
    return str(value).strip().strip("'\"").strip().lower()


def one_of(*words: str) -> Callable[[object], str]:
    """Return a parser that accepts one of these words."""

    def parse(value: object) -> str:
        chosen = word(value)
        if chosen not in words:
            guess = nearest(chosen, words, cutoff=0.6)
            raise ValueError(f"expected one of {', '.join(words)}" + (f"; did you mean {guess!r}?" if guess else ""))
        return chosen

    return parse


def whole_number(least: int) -> Callable[[object], int]:
    """Return a parser of integers from ``least`` up."""

    def parse(value: object) -> int:
        if not word(value).isdecimal() or int(word(value)) < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return int(word(value))

    return parse


def boolean(value: object) -> bool:
    """Parse true, yes, on or 1, and false, no, off or 0."""
    if word(value) not in _TRUTH:
        raise ValueError("expected true or false")
    return _TRUTH[word(value)]


def duration(value: object) -> float:
    """Parse seconds from a number, a ``timedelta`` or text such as ``90s``, ``10m`` and ``1h30m``."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = float(value)
    else:
        text = word(value)[:100]
        amounts = _AMOUNT.findall(text)
        whole = not _AMOUNT.sub("", text) and (len(amounts) == 1 or all(unit for _, unit in amounts))
        seconds = sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in amounts) if whole else math.nan
    if not 0 < seconds <= _LONGEST_WAIT:
        raise ValueError("expected a time above zero and at most 365 days, such as 600, '90s', '10m' or '1h'")
    return seconds


def indices(value: object) -> tuple[int, ...] | None:
    """Parse GPU indices from ``[2, 3]``, ``2,3`` or ``2``. Return None for ``all``."""
    if isinstance(value, (list, tuple, range)):
        items = [word(item) for item in value]
    elif word(value) == "all":
        return None
    else:
        items = word(value).strip("[]()").replace(",", " ").split()
    items = [item.removeprefix("cuda:").removesuffix(".0") for item in items]
    if not items or not all(item.isdecimal() for item in items):
        raise ValueError("expected GPU indices, such as [2, 3] or '2,3'")
    return tuple(map(int, items))
