"""The package as a user gets it, in an empty environment outside the checkout. `make test-install` runs this."""

import shutil
import sys

import pytest

from tests.support.programs import ROOT, succeeds

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]


def wheel(folder):
    """Build from the source distribution, which proves that one complete too."""
    succeeds(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, deadline=600)
    return f"{next(folder.glob('dist/*.whl'))}[mpi,examples]"


def git_url(folder):
    return f"commlayer[mpi,examples] @ git+file://localhost{ROOT}"  # Older pip refuses one with no host.


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_trains_the_example(tmp_path, monkeypatch, source):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Only what is imported is compiled, and only once.
    programs = tmp_path / "venv" / "bin"
    shutil.copy(ROOT / "examples" / "partial_fc.py", tmp_path)
    succeeds(sys.executable, "-m", "venv", programs.parent)
    pip = [programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    succeeds(*pip, source(tmp_path), "mpich", deadline=1200)
    for backend in ("gloo", "mpi", "shm"):
        done = succeeds(programs / "commlayer", "run", "-n", 2, "--backend", backend, "partial_fc.py", cwd=tmp_path)
        assert f"2 ranks on {backend}" in done.stdout
        assert float(done.stdout.splitlines()[-1].split()[2].rstrip("%")) >= 95
    shutil.rmtree(programs.parent)
