"""The package as a user gets it, in an empty environment outside the checkout. `make test-install` runs this."""

import shutil
import sys

import pytest

from tests.support.pages import blocks, commands, write_the_readmes_scripts
from tests.support.programs import ROOT, succeeds

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

JOBS = ("run", "port", "bench")


def wheel(folder):
    """Build from the source distribution, which proves that one complete too."""
    succeeds(sys.executable, "-m", "build", "--outdir", folder / "dist", ROOT, deadline=600)
    return f"{next(folder.glob('dist/*.whl'))}[mpi,plot,examples]"


def git_url(folder):
    return f"commlayer[mpi,plot,examples] @ git+file://localhost{ROOT}"  # Older pip refuses one with no host.


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_does_the_readmes_three_jobs(tmp_path, source):
    programs = tmp_path / "venv" / "bin"
    write_the_readmes_scripts(tmp_path)
    succeeds(sys.executable, "-m", "venv", programs.parent)
    pip = [programs / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    succeeds(*pip, source(tmp_path), "mpich", deadline=1200)

    def output_of(line):
        return succeeds(programs / "commlayer", *line.split()[1:], cwd=tmp_path).stdout

    shown = {word: [line for line in commands("README") if f"commlayer {word}" in line] for word in JOBS}
    assert "rank 1 on gloo: loss" in output_of(shown["run"][0])
    assert "rank 1 on mpi: loss" in output_of(shown["run"][1])
    assert sorted(output_of(shown["run"][2]).split()) == ["0", "1"]
    assert "fastest overall" in output_of(f"{shown['bench'][0]} --collectives all_reduce -e 1K --plot run.png")
    assert "Changed train.py" in output_of(shown["port"][1])
    assert (tmp_path / "train.py").read_text() == blocks("porting", "python")[1]
    assert float(output_of("commlayer run -n 2 --backend shm train.py")) > 0
    shutil.rmtree(programs.parent)
