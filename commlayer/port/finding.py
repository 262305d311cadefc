"""A finding: one message to the user about a line."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from commlayer.port import syntax
from commlayer.port.project import Project
from commlayer.port.syntax import Node

#: What a report or a check yields: nodes, each with a message.
Advice = Iterator[tuple[Node, str]]
REDIRECT = "To change its backend without a port, start it with commlayer run --redirect."


class Finding(NamedTuple):
    path: Path
    line: int
    #: The check's code, such as CL101. It is empty for advice on what the port has left.
    code: str
    message: str

    def __str__(self) -> str:
        return " ".join(filter(None, (f"{self.path}:{self.line}:", self.code, self.message)))


def found(project: Project, code: str, advice: Advice) -> Iterator[Finding]:
    for node, message in advice:
        source = project.home[node]
        yield Finding(source.path, source.line(node), code, message)


def shown(node: Node) -> str:
    """Return an expression on one short line."""
    text = " ".join(syntax.code(node).split())
    return text if len(text) <= 50 else f"{text[:47]}..."
