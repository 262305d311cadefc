"""Runs ``commlayer port`` in this process, where it need not import torch again."""

import collections
import contextlib
import os
import re
import runpy
import sys
import textwrap

from typer.testing import CliRunner

import commlayer
from commlayer.cli import app

#: What every snippet starts with.
HEAD = "import argparse, os\nimport torch\nimport torch.distributed as dist\n"
INIT = 'dist.init_process_group("nccl")\n'
DDP = "commlayer.nn.DistributedDataParallel"
_REPORT = r"(?m)^(\S+\.py):(\d+): (.*)"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())


def port(folder, *arguments):
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())  # noqa: PTH109
        os.chdir(folder)
        return CliRunner().invoke(app, ["port", *arguments], catch_exceptions=False)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def ported(folder, files):
    """Return the new text of each file without its imports, and what was reported. A second run must agree."""
    write(folder, files)
    report = port(folder, ".", "--write")
    assert report.exit_code == 0, report.output
    once = contents(folder)
    again = port(folder, ".", "--write")
    assert contents(folder) == once
    assert re.findall(_REPORT, again.output) == re.findall(_REPORT, report.output)
    return {
        name: re.sub(r"(?m)^(import|from) .*\n", "", text.decode()).strip() for name, text in once.items()
    }, report.output


def reported(folder, files):
    """Port the files, and return the report on each line, by the line's text."""
    _, report = ported(folder, files)
    found = collections.defaultdict(str)
    for name, number, advice in re.findall(_REPORT, report):
        found[(folder / name).read_text().splitlines()[int(number) - 1].strip()] += advice
    return dict(found)


def after(folder, snippet):
    texts, report = ported(folder, {"a.py": HEAD + textwrap.dedent(snippet)})
    return texts["a.py"], report


def run_ported(folder, monkeypatch, *flags):
    """Return the globals of ``a.py``. Its calls of ``commlayer.init`` connect nothing, and go to INIT_CALLS."""
    calls = []
    monkeypatch.setattr(commlayer, "init", lambda **given: calls.append(given))
    monkeypatch.setattr(sys, "argv", ["a.py", *flags])
    return runpy.run_path(str(folder / "a.py"), {"INIT_CALLS": calls})
