"""CI's choice of slow tests, in a repository of its own."""

import re
import sys

from tests.support.programs import ROOT, succeeds

SUITE = """
import pytest

@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "mpi", "shm", "shm+mpi"])
def test_it(backend): ...
"""


def chosen_after_a_commit(folder, path, day):
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    (folder / path).touch()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    succeeds(*git, "add", path, cwd=folder)
    succeeds(*git, "commit", "-m", "change", cwd=folder, env={"GIT_COMMITTER_DATE": f"2020-01-{day:02}T12:00:00Z"})
    env = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    flags = ["-p", "tests.support.selection", "--one-backend", "--collect-only", "--quiet"]
    return re.findall(r"test_it\[(.*)\]", succeeds(sys.executable, "-m", "pytest", *flags, cwd=folder, env=env).stdout)


def test_the_backends_rotate_unless_only_adapters_have_changed_in_the_last_day(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    succeeds("git", "init", cwd=tmp_path)
    assert chosen_after_a_commit(tmp_path, "commlayer/a.py", day=1) == ["mpi"]
    assert chosen_after_a_commit(tmp_path, "backends/commlayer_torch/a.py", day=1) == ["shm"]
    assert chosen_after_a_commit(tmp_path, "backends/commlayer_mpi/a.py", day=3) == ["shm+mpi"]
    assert chosen_after_a_commit(tmp_path, "README.md", day=3) == ["mpi"]
