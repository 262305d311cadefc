"""A port or a check of some files, from reading them to what the user is told. Nothing is written here."""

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
from commlayer.port.finding import Finding, found
from commlayer.port.launcher_variables import variables_left
from commlayer.port.project import Project
from commlayer.port.rewriting import rewritten
from commlayer.port.source import Source, Variable
from commlayer.port.tidy import tidied
from commlayer.port.values import Values

UNREADABLE = "CL001"


@dataclasses.dataclass
class Outcome:
    #: The old and the new content of each file that changes.
    changed: dict[Path, tuple[bytes, bytes]] = dataclasses.field(default_factory=dict)
    #: What is left for the user, by the lines of the old content.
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
    with _room_for_trees():
        _, values, unreadable = _analyse(paths)
        return _in_order([*unreadable, *checks.findings(values)])


def port(paths: Sequence[Path]) -> Outcome:
    with _room_for_trees():
        contents, values, findings = _analyse(paths)
        survey, outcome = rules.Survey(values), Outcome()
        for source, edits in rules.edits_for(survey).items():
            try:
                new = _ported(contents[source], edits, values) if edits else contents[source]
            except files.Unreadable as error:
                findings.append(_left_alone(source.path, error))
                continue
            if new != contents[source]:
                outcome.changed[source.path] = contents[source], new
            findings += [found(source, node, "", advice) for node, advice in edits.notes]
            if survey.is_portable(survey.targets[source]) and source in survey.distributed:
                findings += variables_left(source.path, contents[source], new)
        findings += [
            each
            for each in checks.findings(values)
            if each.code not in checks.MENDED_BY_PORT or each.path not in outcome.changed
        ]
        outcome.findings = _in_order(findings)
        outcome.entry_points = dict(_entry_points(survey, contents))
        return outcome


@contextlib.contextmanager
def _room_for_trees() -> Iterator[None]:
    """libcst recurses through long expressions, and the collector would scan all the live trees again and again."""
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


def _ported(old: bytes, edits: Edits, values: Values) -> bytes:
    source = edits.source

    def used_elsewhere(variable: Variable) -> bool:
        return variable.scope is source.module and variable.name in values.project.taken_from(source)

    if any(variable.name == "commlayer" and not variable.is_import for variable in source.variables.values()):
        raise files.Unreadable("it uses the name commlayer for something else")
    new = tidied(source, rewritten(edits), used_elsewhere).bytes
    if source.module.bytes != old:
        new = _with_same_ending(old, source.module.bytes, new)
    try:
        files.parse(new)
    except files.Unreadable as error:
        raise files.Unreadable(f"its port would be faulty ({error}), which is a bug in commlayer") from None
    return new


def _with_same_ending(old: bytes, printed: bytes, new: bytes) -> bytes:
    """libcst drops the last line end of a file whose lines end in a bare CR."""
    if not old.startswith(printed):
        raise files.Unreadable("libcst would not keep its layout")
    return new + old[len(printed) :]


def _entry_points(survey: rules.Survey, contents: dict[Source, bytes]) -> Iterator[tuple[Path, bool]]:
    project = survey.values.project
    imported = {other for source in survey.starters for other in project.imports[source] if other is not source}
    for source in project.sources:
        spawns = bool(project.calls(source, *names.SPAWN, names.RUN_RANKS))
        if (spawns or source in survey.starters) and (source not in imported or b"__main__" in contents[source]):
            yield source.path, spawns


def _in_order(findings: list[Finding]) -> list[Finding]:
    """Keep one finding of a code for each line."""
    return sorted({(each.path, each.line, each.code or each.message): each for each in findings}.values())
