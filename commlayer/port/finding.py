"""One thing to tell the user about a line."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from commlayer.port import syntax
from commlayer.port.source import Source
from commlayer.port.syntax import Node


class Finding(NamedTuple):
    path: Path
    line: int
    #: Empty for advice on what the port left.
    code: str
    message: str

    def __str__(self) -> str:
        return (
            f"{self.path}:{self.line}: {self.code} {self.message}"
            if self.code
            else f"{self.path}:{self.line}: {self.message}"
        )


def found(source: Source, node: Node, code: str, message: str) -> Finding:
    return Finding(source.path, source.line(node), code, message)


def shown(node: Node) -> str:
    """Give an expression on one short line."""
    text = " ".join(syntax.code(node).split())
    return text if len(text) <= 50 else f"{text[:47]}..."
