"""Finds a script's argparse flags."""

from __future__ import annotations

import re
from typing import NamedTuple

import libcst as cst

from commlayer.port import syntax
from commlayer.port.source import Source

_BACKEND = re.compile(r"((dist|ddp|distributed|comm)_)?backend")


class Flag(NamedTuple):
    call: cst.Call
    spellings: list[str]
    #: The first long spelling.
    spelling: str
    #: The attribute in which argparse stores the flag.
    dest: str

    def option(self, keyword: str) -> cst.BaseExpression | None:
        return syntax.argument(self.call, keyword)

    @property
    def is_local_rank(self) -> bool:
        return self.spelling.replace("-", "_") == "__local_rank"

    @property
    def may_name_backend(self) -> bool:
        return bool(_BACKEND.fullmatch(self.dest))


def flags_of(source: Source) -> list[Flag]:
    found = []
    for call in source.all(cst.Call):
        spellings = [syntax.text(value) or "" for value in syntax.positional(call)]
        if syntax.method(call) == "add_argument" and spellings:
            spelling = next((each for each in spellings if each.startswith("--")), spellings[0])
            dest = syntax.text(syntax.argument(call, "dest")) or spelling.lstrip("-").replace("-", "_")
            found.append(Flag(call, spellings, spelling, dest))
    return found
