"""``commlayer port`` and the files themselves: diffs, encodings, faults and the settings file."""

import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commlayer.core.settings import load_settings
from commlayer.port import files
from commlayer.port.diff import Diff
from tests.port.porting import contents, port, write
from tests.support.programs import COMMLAYER, ROOT, run

BEFORE = (
    "# café\nimport torch\n\ndef main():\n\ttorch.distributed.init_process_group('nccl')  # é\n"
    "\ttorch.cuda.synchronize()\n"
)
AFTER = (
    "# café\nimport torch\nimport commlayer\n\ndef main():\n\tcommlayer.init()  # é\n"
    '\tif commlayer.get_device().type == "cuda":\n\t\ttorch.cuda.synchronize()\n'
)
SAVED = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# -*- coding: latin-1 -*-\n{text}".encode("latin-1"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("# é\n", "# é\r\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "shebang": lambda text: f"#!/usr/bin/env python\n{text}".encode(),
    "form feed": lambda text: text.replace("\ndef", "\f\ndef").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
def test_encoding_and_line_ends_are_kept(tmp_path, saved):
    write(tmp_path, {"a.py": SAVED[saved](BEFORE)})
    assert port(tmp_path, "a.py", "--write").exit_code == 0
    assert contents(tmp_path) == {"a.py": SAVED[saved](AFTER)}


def test_the_diff_changes_nothing_and_applies_to_give_what_write_does(tmp_path):
    for name in ("patched", "written"):
        shutil.copytree(
            ROOT / "tests" / "port" / "to_port", tmp_path / name, ignore=shutil.ignore_patterns("__pycache__")
        )
        write(
            tmp_path / name, {f"{saved}.py": SAVED[saved](BEFORE) for saved in ("crlf", "latin-1", "no last line end")}
        )
    untouched = contents(tmp_path / "patched")
    diff = port(tmp_path / "patched", ".", "--to", "bagua").stdout_bytes
    assert contents(tmp_path / "patched") == untouched
    subprocess.run(["git", "apply", "-p0", "--whitespace=nowarn"], input=diff, cwd=tmp_path / "patched", check=True)
    port(tmp_path / "written", ".", "--to", "bagua", "--write")
    assert contents(tmp_path / "patched") == contents(tmp_path / "written") != untouched


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(*[st.lists(st.sampled_from([b"a\n", b"b\n", b"c\n", b"\n"]), max_size=20)] * 2)
def test_a_diff_leads_from_the_old_lines_to_the_new(old, new):
    steps = Diff(b"".join(old), b"".join(new)).get_opcodes()
    assert [line for tag, i, end, j, stop in steps for line in (old[i:end] if tag == "equal" else new[j:stop])] == new
    assert [line for _, i, end, _, _ in steps for line in old[i:end]] == old


FAULTY = {
    "does not parse": b"import torch\ndef broken(:\n",
    "UTF-16": BEFORE.encode("utf-16"),
    "encoding declaration": BEFORE.encode("latin-1"),
    "larger than 2 MiB": b"x = 1\n" * (files.LARGEST_FILE // 6 + 1),
    "nests deeper": b"x = " + b" + ".join([b"1"] * 5000),
    "too many nested": b"x = " + b"(" * 5000 + b")" * 5000,
    "the name commlayer": BEFORE.encode() + b"commlayer = 1\n",
}


@pytest.mark.parametrize("reason", FAULTY)
def test_a_faulty_file_is_named_and_left_and_the_rest_are_ported(tmp_path, reason):
    write(tmp_path, {"a.py": FAULTY[reason], "b.py": BEFORE.encode()})
    result = port(tmp_path, ".", "--write")
    assert result.exit_code == 1
    assert re.search(rf"(?m)^a\.py:\d+: CL001 .*{reason}", result.output)
    assert contents(tmp_path) == {"a.py": FAULTY[reason], "b.py": AFTER.encode()}


def test_code_that_nests_up_to_the_limit_is_ported(tmp_path):
    long_sum = "x = y.cuda()" + " + 1" * (files.DEEPEST - 10) + "\n"
    write(tmp_path, {"a.py": (BEFORE + long_sum).encode()})
    assert port(tmp_path, ".", "--write").exit_code == 0
    assert contents(tmp_path)["a.py"].decode() == AFTER + long_sum.replace("cuda()", "to(commlayer.get_device())")


def test_links_and_modes_are_kept_and_environments_skipped(tmp_path):
    skipped = dict.fromkeys(("p/env/lib/a.py", "p/.hidden/a.py", "p/env/pyvenv.cfg"), BEFORE.encode())
    write(tmp_path, {"real.py": BEFORE.encode(), **skipped})
    (tmp_path / "real.py").chmod(0o750)
    (tmp_path / "p" / "link.py").symlink_to("../real.py")
    port(tmp_path, "p", "p/link.py", "--write")
    assert (tmp_path / "p" / "link.py").is_symlink()
    assert (tmp_path / "real.py").stat().st_mode & 0o777 == 0o750
    assert contents(tmp_path) == {"real.py": AFTER.encode(), "p/link.py": AFTER.encode(), **skipped}


def test_a_failed_write_changes_no_file(tmp_path, monkeypatch):
    write(tmp_path, {"a.py": b"1", "b.py": b"2"})
    outcomes = iter([None, OSError(28, "No space left on device")])

    def fsync(_):
        if error := next(outcomes):
            raise error

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(Exception, match=r"b\.py: No space left on device. No file was changed"):
        files.replace_all({tmp_path / "a.py": b"3", tmp_path / "b.py": b"4"})
    assert contents(tmp_path) == {"a.py": b"1", "b.py": b"2"}


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("commlayer.toml", None, b'backend = "bagua"\n'),
        ("commlayer.toml", b'# Ours.\r\nBackend = "mpi"  # Why.\r\n', b'# Ours.\r\nBackend = "bagua"  # Why.\r\n'),
        ("commlayer.toml", b"# \xe9\ncheck = true\n\n[mpi]\n", b'# \xe9\ncheck = true\nbackend = "bagua"\n\n[mpi]\n'),
        ("commlayer.toml", "check = true\n".encode("utf-16"), 'check = true\nbackend = "bagua"\n'.encode("utf-16")),
        ("pyproject.toml", b"[tool.commlayer]\n\n[tool.x]\n", b'[tool.commlayer]\nbackend = "bagua"\n\n[tool.x]\n'),
    ],
)
def test_to_sets_the_backend_and_keeps_the_rest(tmp_path, name, before, after):
    write(tmp_path, {"my $cript.py": BEFORE.encode()} | ({} if before is None else {name: before}))
    result = port(tmp_path, "my $cript.py", "--to", "Bagua", "--write")
    assert contents(tmp_path) == {"my $cript.py": AFTER.encode(), name: after}
    assert load_settings({}, tmp_path / name)["backend"] == "bagua"
    assert "commlayer run -n 2 --backend bagua 'my $cript.py'\n" in result.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no file or folder 'missing.py'"),
        (["a.py", "--write", "--to", "baqua"], "did you mean 'bagua'?"),
        (["a.py", "--write", "--check"], "does not go with --write"),
        (["sub", "--write", "--to", "mpi"], "Cannot parse"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(tmp_path, arguments, message):
    write(tmp_path, {"a.py": BEFORE.encode(), "sub/a.py": BEFORE.encode(), "sub/commlayer.toml": b"backend = mpi"})
    before, done = contents(tmp_path), run(*COMMLAYER, "port", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr
    assert contents(tmp_path) == before
