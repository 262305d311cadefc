"""Runs the code and the commands that the README and the docs show, at smaller sizes, and follows their links."""

import json
import re
import shlex
import shutil
import sys

import pytest
import torch

import commlayer
from commlayer import nn
from commlayer.core.settings import load_settings
from commlayer.profile.results import Calls, Profile
from tests.support import clusters
from tests.support.backends import pool
from tests.support.pages import ACTIVATED, PAGES, blocks, commands, write_the_readmes_scripts
from tests.support.programs import COMMLAYER, ROOT, finished, launcher, run, started, succeeds


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    table = PAGES["README"].read_text().partition("## Docs")[2]
    assert set(re.findall(r"\(docs/([\w-]+)\.md\)", table)) == set(PAGES) - {"README"}


# Code.


def run_snippets(comm, page, folder):
    """Run a page's blocks with the names that they take for granted, and return what they did."""
    torch.manual_seed(0)
    backbone = torch.nn.Linear(8, 512).to(comm.device)
    head, images, labels = nn.PartialFC(512, 10), torch.randn(4, 8, device=comm.device), torch.arange(4)
    optimizer = commlayer.optim.SGD(head.parameters(), lr=0.1)
    names = {"commlayer": commlayer, "nn": nn, "comm": comm, "t": torch.ones(2), "folder": folder, "head": head}
    names |= {"backbone": backbone, "model": backbone, "images": images, "labels": labels, "optimizer": optimizer}
    names |= {"saved_by_rank_0": optimizer.state_dict(), "torch": torch, "dataset": range(8)}
    names |= {"loader": [(images, labels)]}
    for block in blocks(page, "python"):
        exec(block.replace("2_000_000", "2_000").replace("commlayer.init()", "commlayer.current()"), names)
    return {"t": names["t"].tolist(), "trained": backbone.weight.grad is not None, "model": type(names["model"])}


@pytest.mark.parametrize(
    ("page", "expected"),
    [("contract", {"t": [2, 2]}), ("partial-fc", {"trained": True}), ("choosing", {"trained": True})],
)
def test_snippets(page, expected, tmp_path):
    for outcome in pool(2, "shm").run(run_snippets, page, tmp_path):
        assert outcome.items() >= expected.items()


def test_the_horovod_snippet(tmp_path):
    ranks = pool(2, "shm", timeout=61)
    assert ranks.run(run_snippets, "existing-programs", tmp_path)[0]["t"] == [1, 1]
    ranks.close()


@pytest.mark.matrix
def test_the_compiled_snippet(tmp_path):
    assert all(outcome["trained"] for outcome in pool(2, "shm").run(run_snippets, "compile", tmp_path))


def test_the_checkpoint_snippets_write_the_fields_that_are_listed(tmp_path):
    pool(2, "shm").run(run_snippets, "checkpoints", tmp_path)
    table = PAGES["checkpoints"].read_text().partition("| the manifest's field |")[2].partition("\n\n")[0]
    listed = set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\| (.*?) \|", table))))
    for folder in (tmp_path, tmp_path / "run"):
        assert json.loads((folder / "manifest.json").read_text()).keys() == listed


@pytest.mark.bagua
def test_the_bagua_snippet(tmp_path):
    for outcome in pool(2, "bagua").run(run_snippets, "backends", tmp_path):
        assert issubclass(outcome["model"], nn.DistributedDataParallel)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("settings", {"backend": "mpi", "timeout": 600, "mpi.cuda_aware": False}),
        ("choosing", {"backend": "shm"}),
    ],
)
def test_the_settings_files(page, expected, tmp_path):
    (tmp_path / "commlayer.toml").write_text(*blocks(page, "toml"))
    settings = load_settings({}, tmp_path / "commlayer.toml")
    assert {key: settings[key] for key in expected} == expected


def test_the_handwritten_loss_is_shown_as_it_is():
    assert blocks("distributed-loss", "python")[1] in (ROOT / "examples" / "handwritten_loss.py").read_text()


@pytest.mark.slow
def test_the_contrastive_loss(script):
    program = script(blocks("distributed-loss", "python")[0] + "print(encoder.module.weight.grad.norm())")
    lines = sorted(succeeds(*launcher("run"), "--backend", "shm", program).stdout.splitlines())
    assert lines[0] == lines[1] != lines[2] == lines[3]


@pytest.mark.slow
def test_the_hang_gives_the_report_that_is_shown(tmp_path):
    (tmp_path / "hang.py").write_text(*blocks("hangs", "python"))
    report = run(*launcher("run"), "hang.py", cwd=tmp_path).stderr.replace(f"{tmp_path}/", "")
    report = re.sub(r"\(pid \d+ on .*\)", "(pid 4242 on alpha)", report)
    assert all(line in report for line in blocks("hangs", "text")[0].splitlines()), report


@pytest.mark.slow
def test_the_readmes_program_runs_on_the_backend_that_the_file_names(script, tmp_path):
    program = script("".join([*blocks("launching", "python"), *blocks("README", "python")]))
    (tmp_path / "commlayer.toml").write_text('backend = "shm"')
    done = succeeds(*launcher("run"), program, cwd=tmp_path)
    first, second = sorted(done.stdout.splitlines())
    assert (first.replace("rank 0", "rank 1"), done.stderr) == (second, "")
    assert first.startswith("rank 0 on shm: loss ")


@pytest.mark.slow
def test_torchs_own_start(script):
    program = script(
        "import torch.distributed\n" + "".join(blocks("torch-distributed", "python")) + "print(commlayer.current())"
    )
    assert succeeds(*launcher("run"), "--backend", "shm", program).stdout.count("<Communicator shm: rank") == 2


@pytest.mark.install
def test_the_adapter_installs_as_a_package_of_its_own_and_passes_the_suite(tmp_path):
    files = zip(
        ("commlayer_mine.py", "test_mine.py", "pyproject.toml"),
        (*blocks("adapters", "python"), *blocks("adapters", "toml")),
        strict=True,
    )
    for name, text in files:
        (tmp_path / name).write_text(text)
    install, doctor, test = commands("adapters")
    env = ACTIVATED | {"PYTHONPATH": str(tmp_path / "site")}
    succeeds(*install.replace("-e", "--target site").split(), cwd=tmp_path, env=env)
    assert re.search("mine +usable +three calls of gloo", succeeds(*doctor.split(), cwd=tmp_path, env=env).stdout)
    assert " passed" in succeeds(*test.split(), cwd=tmp_path, env=env, deadline=280).stdout


def test_no_page_has_code_that_nothing_runs():
    """`test_ported_scripts` runs the porting page's, and `test_insightface_page` that page's."""
    covered = {"README", "adapters", "backends", "checkpoints", "contract", "launching", "partial-fc", "porting"}
    covered |= {"torch-distributed", "compile", "existing-programs", "cluster", "choosing", "distributed-loss", "hangs"}
    assert {page for page in PAGES if blocks(page, "python")} == covered | {"insightface"}


# Commands.

#: What is added to a command to make it short. A later flag overrides an earlier one.
#: Each backend costs a start of ranks, and `tests/bench` and `tests/profile` run `bench` and its replay on all.
SHORTER = {
    "commlayer bench -n": "-b 1K -e 1K --seconds 0.001",
    "commlayer bench -n 2": "--backends gloo",
    "commlayer bench -n 4": "-n 2",
    "commlayer bench --replay": "--seconds 0.001 --backends shm",
    "commlayer bench ddp -n": "--backends gloo",
    "benchmarks/profiling.py": "--share 0.001 --backends shm --only cost",
    "commlayer bench ddp": "--size 4M --steps 1 --algorithms local_sgd",
    "benchmarks/slow_link.py": "--size 4M --steps 1 --algorithms half",
    "benchmarks/hosts.py": "--mebibytes 0.25 --seconds 0.001 --rounds 1",
    "examples/partial_fc.py": "--epochs 1",
    "benchmarks/shm.py": "--to 64 --seconds 0.001",
    "benchmarks/overhead.py": "--collectives broadcast --seconds 0.001",
    "benchmarks/call_paths.py": "--seconds 0.001",
    "benchmarks/ddp_step.py": "--rounds 1 --layers 1",
    "benchmarks/horovod_drop_in.py": "--seconds 0.001",
    "benchmarks/horovod_defaults.py": "--rounds 1",
    "benchmarks/port_scaling.py": "--lines 120",
    "benchmarks/agreement.py": "--steps 4",
    "benchmarks/checkpoints.py": "--megabytes 4 --rounds 1",
    "benchmarks/soak.py": "--calls 100 --splits 10",
}
#: `.ci/run` and `test_install` carry these out.
SET_UP = ("make ", "pip install ", "python -m commlayer_horovod.build", "python -m commlayer_bagua.install")
MARKS = {
    "horovod": pytest.mark.horovod,
    "--backend bagua": pytest.mark.bagua,
    "benchmarks/partial_fc.py": pytest.mark.large,
}
MARKS |= dict.fromkeys(("slow_link.py", "hosts.py"), pytest.mark.root)


def on_one_host():
    lines = [line for page in PAGES if page not in ("adapters", "cluster") for line in commands(page)]
    for line in dict.fromkeys(lines):
        if not line.startswith((*SET_UP, "srun ")) and "nccl.json" not in line:
            yield pytest.param(line, marks=[mark for word, mark in MARKS.items() if word in line])


@pytest.fixture
def folder(tmp_path):
    """With all the files that the commands name."""
    for name in ("examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "docs").mkdir()
    (tmp_path / "project").mkdir()
    write_the_readmes_scripts(tmp_path)
    shutil.copy(tmp_path / "train.py", tmp_path / "project")
    row = {"backend": "gloo", "collective": "all_reduce", "dtype": "float32", "op": "sum", "world_size": 2, "wrong": 0}
    for name, time in (("monday", 1), ("friday", 2)):
        result = row | {"size_bytes": 1000, "time_us": time, "algbw_gbps": 1 / time, "busbw_gbps": 1 / time}
        (tmp_path / f"{name}.json").write_text(json.dumps({"version": 1, "machine": {}, "results": [result]}))
    calls = [Calls("all_reduce", "float32", "sum", False, 2, count=1, bytes=4)]
    Profile("gloo", "cpu", 2, 1.0, calls, [0, 0], [], "").write(tmp_path / "calls.json")
    return tmp_path


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize("line", list(on_one_host()))
def test_a_command_runs_without_a_stray_warning(line, folder):
    line = " ".join([line, *(flags for word, flags in SHORTER.items() if word in line)])
    line = line.replace(" --peer path/to/insightface", " --rounds 1")
    device = {}
    if "--backend bagua" in line:  # The stand-in for CUDA cannot run bytegrad's kernels.
        line, device = line.replace("bytegrad", "decentralized"), {"COMMLAYER_DEVICE": "cuda"}
    done = run(*shlex.split(line), cwd=folder, env=ACTIVATED | device, deadline=880)
    assert done.returncode == ("--check" in line), done.stdout + done.stderr  # That script reads --local_rank.
    assert done.stdout
    assert not re.search(r"(?i)(?<!commlayer: )warn|\[W\d", done.stderr), done.stderr


@pytest.mark.matrix
@pytest.mark.root
def test_the_commands_for_slurm(folder):
    with clusters.slurm() as env:
        for line in (line for line in commands("benchmarking") if "srun" in line or "nccl" in line):
            line = line.replace("srun", "srun -n 2").replace("--backends nccl", "-e 1K --backends gloo")
            done = succeeds(
                *line.replace("--backends mpi", "-e 1K --backends mpi").split(), cwd=folder, env=ACTIVATED | env
            )
        assert re.search("size +gloo +mpi", done.stdout)
        line = commands("choosing")[-1].replace("srun", "srun -n 2") + " " + SHORTER["commlayer bench ddp"]
        assert "local_sgd" in succeeds(*line.split(), cwd=folder, env=ACTIVATED | env).stdout


@pytest.mark.matrix
@pytest.mark.root
def test_the_commands_for_several_hosts(tmp_path):
    (tmp_path / "train.py").write_text("import commlayer; print(commlayer.init().world_size)")
    each, once = (re.sub(r"-n (\d+)", lambda n: f"-n {int(n[1]) // 8}", line) for line in commands("cluster"))
    with clusters.two_hosts(tmp_path) as hosts:
        (tmp_path / "hosts").write_text("\n".join(hosts.addresses))
        options = {"cwd": tmp_path, "env": ACTIVATED | hosts.for_mpiexec}
        each = each.replace("alpha", hosts.addresses[0])
        with (
            started(*hosts.on(0), *each.split(), **options) as first,
            started(*hosts.on(1), *each.replace("rank 0", "rank 1").split(), **options) as second,
        ):
            assert [finished(first).stdout, finished(second).stdout] == ["2\n"] * 2
        assert succeeds(*hosts.on(0), *once.split(), **options).stdout == "2\n2\n"


@pytest.mark.parametrize("words", ["", "run", "doctor", "port", "profile", "bench", "bench compare"])
def test_help_is_plain_and_loads_no_heavy_library(words):
    done = succeeds(sys.executable, "-X", "importtime", *COMMLAYER[1:], *words.split(), "-h")
    assert done.stdout.startswith(f"Usage: commlayer {words}")
    assert not re.search(r"[<>{}]|]\.\.\.]", done.stdout)
    assert not re.search(r"(?m)\| +(torch|numpy|libcst)$", done.stderr)
