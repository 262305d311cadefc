import json
import sys

import pytest

from tests.support.programs import COMMLAYER, run, succeeds

pytestmark = pytest.mark.slow


def test_each_backend_and_each_setting_with_its_source(tmp_path):
    (tmp_path / "commlayer.toml").write_text('timeout = "2m"')
    options = {"cwd": tmp_path, "env": {"COMMLAYER_BACKEND": "MPI"}}
    report = json.loads(succeeds(*COMMLAYER, "doctor", "--json", **options).stdout)
    assert report["backends"]["gloo"]["usable"]
    assert all(backend["usable"] or backend["fix"] for backend in report["backends"].values())
    assert report["settings"]["timeout"] == {"value": 120, "source": str(tmp_path / "commlayer.toml")}
    assert report["settings"]["backend"] == {"value": "mpi", "source": "COMMLAYER_BACKEND"}
    assert report["settings"]["mpi.cuda_aware"]["source"] == "default"
    assert succeeds(*COMMLAYER, "doctor", **options).stdout.endswith("init() would run mpi on cpu.\n")


def test_wrong_settings_do_not_hide_the_backends():
    done = run(*COMMLAYER, "doctor", env={"COMMLAYER_TIMEOUT": "soon"})
    assert done.returncode == 2
    assert "gloo from torch" in done.stdout
    assert "COMMLAYER_TIMEOUT: timeout is 'soon'" in done.stdout


@pytest.mark.parametrize(
    ("setup", "fix"),
    [
        ("sys.modules['mpi4py'] = None", "pip install mpi4py mpich"),
        ("os.environ['MPI4PY_LIBMPI'] = 'libnothing.so'", "pip install mpich"),
    ],
)
def test_a_missing_library_gives_its_install_command(setup, fix):
    code = f"import os, sys; {setup}; from commlayer.cli import main; main()"
    done = run(sys.executable, "-c", code, "doctor", "--json", env={"COMMLAYER_BACKEND": "mpi"})
    report = json.loads(done.stdout)
    assert report["backends"]["mpi"]["fix"] == fix
    assert report["problem"].endswith(f"To fix it: {fix}")


def test_an_adapters_author_is_told_what_is_missing(faulty):
    assert (
        "faulty_adapters:Incomplete, does not define all_to_all." in succeeds(*COMMLAYER, "doctor", env=faulty).stdout
    )
    done = run(sys.executable, "-c", "import commlayer; commlayer.init('forgetful')", env=faulty)
    assert "must call super().__init__(group)" in done.stderr
    done = run(sys.executable, "-c", "import sys; sys.modules['hypothesis'] = None; from commlayer.testing import *")
    assert "pip install pytest hypothesis" in done.stderr
