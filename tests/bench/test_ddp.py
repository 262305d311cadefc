"""commlayer bench ddp, and what the algorithms really put on a link."""

import csv
import json
import re
import signal
import sys

import pytest

from commlayer.core.settings import ALGORITHMS
from tests.support import clusters
from tests.support.programs import COMMLAYER, finished, launcher, run, started, succeeds

pytestmark = pytest.mark.slow

SMALL = ["bench", "ddp", "--size", "4M", "--steps", 4]


def test_a_table_json_csv_and_a_plot(tmp_path):
    files = ["--json", "a.json", "--csv", "a.csv", "--plot", "a.svg"]
    done = run(*COMMLAYER, *SMALL, "--backends", "shm,nccl", *files, cwd=tmp_path)
    assert done.returncode == 1
    assert "nccl failed" in done.stdout
    content = json.loads((tmp_path / "a.json").read_text())
    baseline, *rows = content["results"]
    assert [row["algorithm"] for row in rows] == list(ALGORITHMS)
    assert baseline["bytes_sent"] == 4 * baseline["parameters"]
    shares = [row["bytes_sent"] / baseline["bytes_sent"] for row in rows]
    assert shares == pytest.approx([1, 0.5, 0.25, 9 / 1025, 1, 1 / 8], rel=0.01)
    assert [row["steps"] for row in rows] == [4, 4, 4, 4, 4, 8]
    for row in rows:
        assert row["step_low_ms"] <= row["step_ms"] <= row["step_high_ms"]
        assert row["speed_up"] == pytest.approx(baseline["step_ms"] / row["step_ms"])
        assert re.search(rf"(?m)^{row['algorithm']} +{row['step_ms']:.1f} ", done.stdout)
        assert row["algorithm"] in (tmp_path / "a.svg").read_text()
    assert len(list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))) == 7


def test_under_a_launcher_it_prints_one_table(tmp_path):
    flags = ["--backend", "mpi", "--algorithms", "half", "--json", tmp_path / "a.json"]
    done = succeeds(*launcher("mpiexec"), "-m", "commlayer", *SMALL, *flags)
    assert done.stdout.count("# mpi, 2 ranks") == done.stdout.count("\nhalf") == 1
    assert list(json.loads((tmp_path / "a.json").read_text())["machine"]["libraries"]) == ["mpi"]


@pytest.mark.matrix
def test_sigterm_keeps_what_was_measured(tmp_path):
    flags = ["-n", 1, "--backends", "shm,gloo", "--algorithms", "half", "--json", tmp_path / "a.json"]
    with started(*COMMLAYER, *SMALL, *flags) as process:
        next(line for line in process.stdout if line == "# Measuring gloo.\n")
        process.send_signal(signal.SIGTERM)
        assert finished(process).returncode == 128 + signal.SIGTERM
    assert [row["backend"] for row in json.loads((tmp_path / "a.json").read_text())["results"]] == ["shm"] * 2


@pytest.mark.parametrize(
    ("flags", "message"), [(["--algorithms", "bytegard"], "did you mean 'bytegrad'"), (["--size", "9T"], "memory")]
)
def test_a_wrong_flag_is_refused_before_anything_runs(flags, message):
    done = run(*COMMLAYER, "bench", "ddp", *flags)
    assert (done.returncode, message in done.stderr) == (2, True)


@pytest.mark.root
def test_the_bytes_on_the_link_between_two_hosts(script, tmp_path):
    program = script("""
        import json, psutil

        with commlayer.init("gloo") as comm:
            sent = {}
            for name in ("gradient_allreduce", "half", "bytegrad", "local_sgd"):
                model = commlayer.nn.DistributedDataParallel(torch.nn.Linear(1024, 1024), algorithm=name)
                optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
                comm.barrier()
                before = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
                for _ in range(16):
                    model(torch.randn(2, 1024)).sum().backward()
                    optimizer.step()
                comm.barrier()
                sent[name] = psutil.net_io_counters(pernic=True)["wire"].bytes_sent - before
            print(json.dumps(sent))
        """)
    with clusters.two_hosts(tmp_path) as hosts:
        env = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": "29500"}
        with (
            started(*hosts.on(0), sys.executable, program, env=env | {"RANK": "0"}) as first,
            started(*hosts.on(1), sys.executable, program, env=env | {"RANK": "1"}) as second,
        ):
            results = [finished(first), finished(second)]
    for done in results:
        assert done.returncode == 0, done.stderr
        plain, *others = json.loads(done.stdout).values()
        print([sent / plain for sent in others])
        assert plain > 16 * 4 * 1024**2
        assert all(sent / plain <= most for sent, most in zip(others, (0.53, 0.28, 0.14), strict=True))
