"""Runs a port or a check of some files, from reading them to the findings. Nothing is written here."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from commlayer.port import checks, files, names, rules
from commlayer.port.diff import Diff
from commlayer.port.edits import Edits
from commlayer.port.finding import Finding
from commlayer.port.launcher_variables import variables_left
from commlayer.port.project import Project
from commlayer.port.rewriting import rewritten
from commlayer.port.source import Source, Variable
from commlayer.port.syntax import Node
from commlayer.port.tidy import tidied
from commlayer.port.values import Values

UNREADABLE = "CL001"
#: Most ports take two passes: one that edits, and one that finds nothing more.
_MOST_PASSES = 8


@dataclasses.dataclass
class Outcome:
    #: The old and the new content of each file that changes.
    changed: dict[Path, tuple[bytes, bytes]] = dataclasses.field(default_factory=dict)
    #: What is left for the user to do, with the line numbers of the old content.
    findings: list[Finding] = dataclasses.field(default_factory=list)
    #: The scripts to start, each with whether it starts its own ranks.
    entry_points: dict[Path, bool] = dataclasses.field(default_factory=dict)

    def findings_after_writing(self) -> list[Finding]:
        diffs = {path: Diff(*contents) for path, contents in self.changed.items()}
        moved = (
            each._replace(line=diffs[each.path].new_line(each.line)) if each.path in diffs else each
            for each in self.findings
        )
        return list(dict.fromkeys(moved))


def check(paths: Sequence[Path]) -> list[Finding]:
    with _large_trees():
        _, values, unreadable = _analyse(paths)
        return _in_order([*unreadable, *checks.findings(values)])


def port(paths: Sequence[Path]) -> Outcome:
    """Port the files.

    One edit can enable another, so the rules repeat until nothing changes, and a port is idempotent.
    """
    with _large_trees():
        contents, values, findings = _analyse(paths)
        originals, mistakes = {source.path: raw for source, raw in contents.items()}, list(checks.findings(values))
        outcome = Outcome()
        for number in range(_MOST_PASSES):
            survey, results = rules.Survey(values), {}
            for source, edits in rules.edits_for(survey).items():
                old = contents[source]
                try:
                    new, result = _ported(old, edits, values) if edits else (old, source)
                except files.Unreadable as error:
                    new, result = old, source
                    findings.append(_left_alone(source.path, error))
                results[result] = new
                if number == 0 or new != old:
                    findings += _at_original_lines(source, edits.notes, old, originals[source.path])
            if results.keys() == contents.keys():
                break
            contents, values = results, Values(Project(list(results)))
        for source, new in contents.items():
            if new != originals[source.path]:
                outcome.changed[source.path] = originals[source.path], new
            if source in survey.distributed or source in survey.on_horovod:
                left = variables_left(source, values.environ[source])
                findings += _at_original_lines(source, list(left), new, originals[source.path])
        kept = (each for each in mistakes if each.code not in checks.FIXED_BY_PORT or each.path not in outcome.changed)
        outcome.findings = _in_order([*findings, *kept])
        outcome.entry_points = dict(_entry_points(survey, contents))
        return outcome


def _at_original_lines(source: Source, notes: list[tuple[Node, str]], content: bytes, original: bytes) -> list[Finding]:
    """Turn notes on a file's current content into findings with the line numbers of its original."""
    diff = Diff(content, original) if notes else None
    return [Finding(source.path, diff.new_line(source.line(node)), "", advice) for node, advice in notes if diff]


@contextlib.contextmanager
def _large_trees() -> Iterator[None]:
    """Raise the recursion limit for long expressions, and pause the garbage collector, which rescans all trees."""
    limit, collects = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(limit, 10 * files.DEEPEST))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)
        if collects:
            gc.enable()


def _analyse(paths: Sequence[Path]) -> tuple[dict[Source, bytes], Values, list[Finding]]:
    contents, unreadable = {}, []
    for path in files.python_files(paths):
        try:
            raw, module = files.read(path)
        except files.Unreadable as error:
            unreadable.append(_left_alone(path, error))
        else:
            contents[Source(path, module)] = raw
    return contents, Values(Project(list(contents))), unreadable


def _left_alone(path: Path, error: files.Unreadable) -> Finding:
    return Finding(path, error.line, UNREADABLE, f"the file is left alone, since {error}.")


def _ported(old: bytes, edits: Edits, values: Values) -> tuple[bytes, Source]:
    source = edits.source

    def used_elsewhere(variable: Variable) -> bool:
        return variable.scope is source.module and variable.name in values.project.taken_from(source)

    if any(variable.name == "commlayer" and not variable.is_import for variable in source.variables.values()):
        raise files.Unreadable("it uses the name commlayer for something else")
    new = tidied(source, rewritten(edits), used_elsewhere).bytes
    if source.module.bytes != old:
        new = _with_same_ending(old, source.module.bytes, new)
    try:
        return new, source if new == old else Source(source.path, files.parse(new))
    except files.Unreadable as error:
        raise files.Unreadable(f"its port would be faulty ({error}), which is a bug in commlayer") from None


def _with_same_ending(old: bytes, printed: bytes, new: bytes) -> bytes:
    """Restore the last line end, which libcst drops from a file whose lines end in a bare CR."""
    if not old.startswith(printed):
        raise files.Unreadable("libcst would not keep its layout")
    return new + old[len(printed) :]


def _entry_points(survey: rules.Survey, contents: dict[Source, bytes]) -> Iterator[tuple[Path, bool]]:
    project = survey.values.project
    starters = {source for source, _ in survey.leading_to(names.OUR_INIT, names.HOROVOD_INIT)} - survey.held
    imported = {other for source in starters for other in project.imports[source] if other is not source}
    for source in project.sources:
        spawns = bool(project.calls(source, *names.SPAWN, names.RUN_RANKS)) and source in survey.ported
        if (spawns or source in starters) and (source not in imported or b"__main__" in contents[source]):
            yield source.path, spawns


def _in_order(findings: list[Finding]) -> list[Finding]:
    """Sort the findings, and keep one of each code for a line."""
    return sorted({(each.path, each.line, each.code or each.message): each for each in findings}.values())
