"""Runs a port or a check of some files, from reading them to the findings. Nothing is written here."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import libcst as cst

from commlayer.port import checks, files, names, reports, rules, syntax
from commlayer.port.diff import Diff
from commlayer.port.finding import Finding
from commlayer.port.rewriting import rewritten
from commlayer.port.source import Source
from commlayer.port.survey import Survey, Target
from commlayer.port.tidy import tidied

UNREADABLE = "CL001"
#: Most ports take two passes: one that edits, and one that finds nothing more.
_MOST_PASSES = 8
#: Packages with which a script hands its training to a scheduler, which then starts the ranks.
_SCHEDULERS = ("submitit", "ray", "torchx", "sagemaker")


@dataclasses.dataclass
class Outcome:
    #: The old and the new content of each file that changes.
    changed: dict[Path, tuple[bytes, bytes]]
    #: What is left for the user to do, with the line numbers of the new content.
    findings: list[Finding]
    #: Whether any file starts commlayer once it is ported.
    starts: bool
    #: The scripts to start, each with whether it starts its own ranks.
    entry_points: dict[Path, bool]

    def findings_before_writing(self) -> list[Finding]:
        diffs = {path: Diff(*contents) for path, contents in self.changed.items()}
        return [
            each._replace(line=diffs[each.path].old_line(each.line)) if each.path in diffs else each
            for each in self.findings
        ]


def check(paths: Sequence[Path]) -> list[Finding]:
    with _large_trees():
        _, sources, unreadable = _read(paths)
        return _in_order([*unreadable, *checks.findings(Survey(sources))])


def port(paths: Sequence[Path]) -> Outcome:
    """Port the files, and report on the result.

    One edit can enable another, so the rules repeat until nothing changes, and a port is idempotent.
    """
    with _large_trees():
        originals, sources, findings = _read(paths)
        contents, survey = dict(originals), Survey(sources)
        for _ in range(_MOST_PASSES):
            rules.apply(survey)
            ported = {}
            for source, target in survey.targets.items():
                try:
                    if target.edits.changes and (result := _ported(contents[source.path], target)):
                        contents[source.path], ported[source] = result
                except files.Unreadable as error:
                    findings.append(_left_alone(source.path, error))
            if not ported:
                break
            survey = Survey([ported.get(source, source) for source in survey.targets])
        starts = survey.leading_to(names.OUR_INIT, names.HOROVOD_INIT)
        starts = {source: calls for source, calls in starts.items() if source not in survey.held}
        findings += [*reports.findings(survey), *checks.findings(survey)]
        changed = {path: (old, contents[path]) for path, old in originals.items() if contents[path] != old}
        return Outcome(changed, _in_order(findings), bool(starts), _entry_points(survey, starts))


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


def _read(paths: Sequence[Path]) -> tuple[dict[Path, bytes], list[Source], list[Finding]]:
    contents, sources, unreadable = {}, [], []
    for path in files.python_files(paths):
        try:
            contents[path], module = files.read(path)
            sources.append(Source(path, module))
        except files.Unreadable as error:
            unreadable.append(_left_alone(path, error))
    return contents, sources, unreadable


def _left_alone(path: Path, error: files.Unreadable) -> Finding:
    return Finding(path, error.line, UNREADABLE, f"the file is left alone, since {error}.")


def _ported(old: bytes, target: Target) -> tuple[bytes, Source] | None:
    """Return a file's new content and tree, unless its edits leave it as it was."""
    source = target.source
    if any(variable.name == "commlayer" and not variable.is_import for variable in source.variables.values()):
        raise files.Unreadable("it uses the name commlayer for something else")
    # libcst drops the last line end from a file whose lines end in a bare CR. Any other difference is a loss.
    if not old.startswith(printed := source.module.bytes):
        raise files.Unreadable("libcst would not keep its layout")
    new = tidied(source, rewritten(target.edits), target.project.taken_from(source)).bytes + old[len(printed) :]
    try:
        return None if new == old else (new, Source(source.path, files.parse(new)))
    except files.Unreadable as error:
        raise files.Unreadable(f"its port would be faulty ({error}), which is a bug in commlayer") from None


def _entry_points(survey: Survey, starts: dict[Source, list[cst.Call]]) -> dict[Path, bool]:
    """Return the scripts that reach the set-up when they are run, each with whether it starts its own ranks."""
    targets = (target for source, target in survey.targets.items() if _is_started(target, starts.get(source, [])))
    return {target.source.path: bool(target.calls(*names.SPAWN, names.RUN_RANKS)) for target in targets}


def _is_started(target: Target, starts: list[cst.Call]) -> bool:
    source = target.source
    # A call in a function counts too, since the script may give that to a library, as in app.run(main).
    if not any(source.scope[source.scope[call]] is source.module for call in starts):
        return False
    has_main = any(syntax.text(node) == "__main__" for node in source.all(cst.SimpleString))
    submits = any(module.partition(".")[0] in _SCHEDULERS for _, module in target.imports())
    return not submits and (has_main or not target.project.importers[source])


def _in_order(findings: list[Finding]) -> list[Finding]:
    """Sort the findings, and keep one of each code for a line."""
    return sorted({(each.path, each.line, each.code or each.message): each for each in findings}.values())
