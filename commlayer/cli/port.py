"""``commlayer port``."""

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from commlayer.errors import ConfigError

if TYPE_CHECKING:
    from commlayer.port import Outcome


def port(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Python files, or a project's folder.")],
    to: Annotated[str | None, typer.Option(metavar="NAME", help="Also put this backend in the settings file.")] = None,
    write: Annotated[bool, typer.Option("--write", help="Change the files, and print no diff.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Only look for the mistakes of a port by hand.")] = False,
) -> None:
    """Port torch.distributed and Horovod scripts to any backend.

    It prints a diff, and reports what it leaves for you. The exit status is 1 if a file had to be left alone, or if
    --check has findings.
    """
    if check and write:
        raise ConfigError("--check changes nothing, so it does not go with --write. Run the two one after the other.")

    from commlayer.port import files, runs
    from commlayer.port.diff import Diff

    if check:
        findings = runs.check(paths)
        _say(*findings, to_stdout=True)
        raise typer.Exit(1 if findings else 0)

    outcome = runs.port(paths)
    if to is not None:
        from commlayer.port import settings  # This module imports torch, so it is loaded late.

        to = settings.checked_backend(to)
        file, old, new = settings.with_backend(paths, to)
        if new != old:
            outcome.changed[Path(os.path.relpath(file))] = old, new
    if write:
        files.replace_all({path: new for path, (_, new) in outcome.changed.items()})
    else:
        sys.stdout.buffer.writelines(Diff(*contents).unified(path) for path, contents in outcome.changed.items())
        sys.stdout.flush()
    _say(*(outcome.findings if write else outcome.findings_before_writing()), to_stdout=write)
    _say(_summary(outcome, write), to_stdout=write)
    if to is not None and outcome.entry_points:
        start = "When those are done, start" if outcome.findings else "Start"
        _say(f"{start} it like this, with as many ranks as GPUs:", to_stdout=write)
        _say(*(f"  {_command(*entry, to)}" for entry in outcome.entry_points.items()), to_stdout=write)
    if any(finding.code == runs.UNREADABLE for finding in outcome.findings):
        raise typer.Exit(1)


def _summary(outcome: "Outcome", written: bool) -> str:
    """Summarise what changed, and say so if the port is not finished."""
    sentences = []
    if changed := ", ".join(map(str, outcome.changed)):
        sentences.append(f"Changed {changed}." if written else f"--write would change {changed}.")
    if not outcome.starts:
        sentences.append("No script here starts commlayer: the port found no set-up that it can replace.")
    if places := len({(finding.path, finding.line) for finding in outcome.findings}):
        sentences.append(
            f"The port is not finished: {'1 line is' if places == 1 else f'{places} lines are'} left for you."
        )
    return " ".join(sentences) or "There is nothing to change."


def _command(script: Path, starts_its_ranks: bool, backend: str) -> str:
    name = shlex.quote(f"./{script}" if str(script).startswith("-") else str(script))
    if starts_its_ranks:
        return f"COMMLAYER_BACKEND={backend} python {name}"
    return f"commlayer run -n 2 --backend {backend} {name}"


def _say(*lines: object, to_stdout: bool) -> None:
    """Print lines, escaping what the terminal cannot encode.

    They go to standard error if a diff is on standard output.
    """
    stream = sys.stdout if to_stdout else sys.stderr
    for line in lines:
        print(str(line).encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)
