"""Scripts in the shapes that people write are ported with no hand edit, and then train as they did on gloo."""

import functools
import re
import shutil
import sys
import tempfile

import pytest

from tests.port.porting import port
from tests.support.programs import ROOT, free_port, launcher, run, succeeds

pytestmark = pytest.mark.matrix

ORIGINALS = ROOT / "tests" / "port" / "to_port"
SCRIPTS = {
    "partial_fc.py": ["partial_fc.py"],
    "spawned.py": ["spawned.py"],
    "trainer.py": ["trainer.py", "snapshot.pt"],
    "project": ["project/train.py"],
}


def losses(done):
    values = [float(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("loss")]
    assert len(values) == 6, done.stdout + done.stderr
    return values


@functools.cache
def losses_on_gloo(name):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ORIGINALS, folder, dirs_exist_ok=True)
        start, flags = launcher("torchrun"), ["--backend", "gloo"] if name in ("spawned.py", "project") else []
        if name == "spawned.py":
            start, flags = [sys.executable], [*flags, "--port", free_port()]
        if name == "partial_fc.py":
            start = [str(word).replace("distributed.run", "distributed.launch") for word in start]
        env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        return losses(succeeds(*start, *SCRIPTS[name], *flags, cwd=folder, env=env))


def ported(name, folder, backend):
    (shutil.copytree if name == "project" else shutil.copy)(ORIGINALS / name, folder / name)
    assert port(folder, ".", "--write", "--to", backend).exit_code == 0
    assert port(folder, ".", "--check").output == ""


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_port_gives_the_originals_losses(name, backend, tmp_path):
    ported(name, tmp_path, backend)
    start = [sys.executable] if name == "spawned.py" else launcher("run")
    done = succeeds(*start, *SCRIPTS[name], cwd=tmp_path, env={"COMMLAYER_CHECK": "true"})
    assert losses(done) == pytest.approx(losses_on_gloo(name), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "start", "backend"),
    [
        ("spawned.py", "run", "mpi"),
        ("project", "mpiexec", "mpi"),
        ("partial_fc.py", "torchrun", "gloo"),
        pytest.param("project", "horovodrun", "horovod", marks=pytest.mark.horovod),
        pytest.param("partial_fc.py", "bagua", "bagua", marks=pytest.mark.bagua),
    ],
)
def test_it_no_longer_depends_on_its_launcher(name, start, backend, tmp_path):
    ported(name, tmp_path, backend)
    env = {"COMMLAYER_DEVICE": "auto", "COMMLAYER_DEVICES": "2,3"} if backend == "bagua" else {}
    done = succeeds(*launcher(start), *SCRIPTS[name], cwd=tmp_path, env=env)
    lines = [line.partition("<stdout>:")[2] or line for line in done.stdout.splitlines()]  # horovodrun tags each.
    done.stdout = "\n".join(lines)
    assert losses(done) == pytest.approx(losses_on_gloo(name), rel=1e-5)


def test_a_scripts_own_flag_chooses_the_backend_and_a_wrong_rank_count_is_refused(tmp_path):
    ported("spawned.py", tmp_path, "gloo")
    script = tmp_path / "spawned.py"
    script.write_text(
        script.read_text().replace("    torch.manual_seed", "    print(commlayer.current())\n    torch.manual_seed")
    )
    assert "<Communicator mpi: rank 1 of 2" in succeeds(sys.executable, script, "--backend", "mpi", cwd=tmp_path).stdout
    done = run(*launcher("run", 1), script, cwd=tmp_path)
    assert done.returncode == 1
    assert "asks for 2 ranks on this host, but its launcher started 1" in done.stderr


def test_the_guides_example_is_what_the_port_writes_and_it_runs(tmp_path):
    before, after = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "porting.md").read_text())
    (tmp_path / "train.py").write_text(before)
    port(tmp_path, "train.py", "--write")
    assert (tmp_path / "train.py").read_text() == after
    done = succeeds(*launcher("run"), "--backend", "mpi", "train.py", cwd=tmp_path)
    assert float(done.stdout) == pytest.approx(1, abs=0.01)  # The mean square of a normalised batch.
