"""CI's choice of slow tests, in a repository of its own."""

import re
import sys

import pytest

from tests.support.programs import ROOT, succeeds

SUITE = """
import pytest

@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "mpi", "shm", "shm+mpi"])
def test_it(backend): ...
"""


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    for package in ("commlayer_torch", "commlayer_mpi"):
        (tmp_path / "backends" / package).mkdir(parents=True)
        (tmp_path / "backends" / package / "adapter.py").touch()
    succeeds("git", "init", cwd=tmp_path)
    commit(tmp_path)
    (tmp_path / ".ci").mkdir()
    (tmp_path / ".ci" / "tested-adapters").write_text(
        succeeds("git", "ls-tree", "HEAD", "backends/", cwd=tmp_path).stdout
    )
    return tmp_path


def commit(folder):
    succeeds("git", "add", ".", cwd=folder)
    succeeds("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "change", cwd=folder)


def chosen(folder, *flags):
    env = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = succeeds(
        sys.executable, "-m", "pytest", "-p", "tests.support.turns", "--co", "-q", *flags, cwd=folder, env=env
    )
    return re.findall(r"test_it\[(.*)\]", done.stdout)


def test_backends_take_turns_while_no_adapter_changes(repository):
    assert [chosen(repository, f"--turn={turn}") for turn in (0, 1)] == [["gloo"], ["mpi"]]


def test_an_adapter_that_has_changed_runs_out_of_turn(repository):
    (repository / "backends" / "commlayer_mpi" / "adapter.py").write_text("changed = True")
    commit(repository)
    (repository / "unrelated.txt").touch()
    commit(repository)
    assert chosen(repository, "--turn=2") == ["mpi", "shm+mpi"]
    (repository / "backends" / "commlayer_torch" / "new.py").touch()
    assert chosen(repository, "--turn=2") == ["gloo", "mpi", "shm+mpi"]
