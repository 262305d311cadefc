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
from commlayer.port.project import Project
from commlayer.port.rewriting import rewritten
from commlayer.port.source import Source
from commlayer.port.survey import Site, Survey, Target
from commlayer.port.tidy import tidied
from commlayer.port.values import Values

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
        _, values, unreadable = _analyse(paths)
        return _in_order([*unreadable, *checks.findings(values)])


def port(paths: Sequence[Path]) -> Outcome:
    """Port the files, and report on the result.

    One edit can enable another, so the rules repeat until nothing changes, and a port is idempotent.
    """
    with _large_trees():
        contents, values, findings = _analyse(paths)
        originals, survey = {source.path: raw for source, raw in contents.items()}, Survey(values)
        for _ in range(_MOST_PASSES):
            rules.apply(survey)
            results = {}
            for source, target in survey.targets.items():
                new, result = contents[source], source
                try:
                    if target.edits.changes:
                        new, result = _ported(new, target)
                except files.Unreadable as error:
                    findings.append(_left_alone(source.path, error))
                results[result] = new
            if results.keys() == contents.keys():
                break
            contents, survey = results, Survey(Values(Project(list(results))))
        starts = [site for site in survey.leading_to(names.OUR_INIT, names.HOROVOD_INIT) if site[0] not in survey.held]
        findings += [*reports.findings(survey), *checks.findings(survey.values)]
        changed = {each.path: (originals[each.path], new) for each, new in contents.items()}
        changed = {path: (old, new) for path, (old, new) in changed.items() if new != old}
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


def _ported(old: bytes, target: Target) -> tuple[bytes, Source]:
    source = target.source
    if any(variable.name == "commlayer" and not variable.is_import for variable in source.variables.values()):
        raise files.Unreadable("it uses the name commlayer for something else")
    new = tidied(source, rewritten(target.edits), target.project.taken_from(source)).bytes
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


def _entry_points(survey: Survey, starts: list[Site]) -> dict[Path, bool]:
    """Return the scripts that reach the set-up when they are run, each with whether it starts its own ranks."""
    # A call in a function counts too, since the script may give that to a library, as in app.run(main).
    reach = {source for source, call in starts if source.scope[source.scope[call]] is source.module}
    scripts = (target for source, target in survey.targets.items() if source in reach and _is_started(target))
    return {script.source.path: bool(script.calls(*names.SPAWN, names.RUN_RANKS)) for script in scripts}


def _is_started(target: Target) -> bool:
    has_main = any(syntax.text(node) == "__main__" for node in target.source.all(cst.SimpleString))
    submits = any(module.partition(".")[0] in _SCHEDULERS for _, module in target.imports())
    return not submits and (has_main or not target.project.importers[target.source])


def _in_order(findings: list[Finding]) -> list[Finding]:
    """Sort the findings, and keep one of each code for a line."""
    return sorted({(each.path, each.line, each.code or each.message): each for each in findings}.values())
