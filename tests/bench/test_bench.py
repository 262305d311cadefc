"""commlayer bench, on real ranks. Nothing here depends on how long a call takes."""

import csv
import json
import os
import signal
import sys

import pytest
import torch
from PIL import Image

import commlayer
from commlayer.backend import ReduceOp
from commlayer.bench import cases, checking, machine, timing
from commlayer.bench.sizes import size_range
from commlayer.environment import usable_cores
from tests.support.backends import pool
from tests.support.programs import COMMLAYER, finished, launcher, run, started, succeeds

BENCH = [*COMMLAYER, "bench", "--seconds", 0.001]
SMALL = ["--collectives", "all_reduce", "-b", "1K", "-e", "4K"]
BUS_FACTORS = {"all_reduce": 4 / 3, "broadcast": 1, "reduce": 1}


def measure_all(comm, *flags):
    return list(timing.measure_all(cases.make_cases(*flags, comm.world_size), 1e-6, True, comm, lambda: None))


def test_every_collective_is_right_and_has_the_formulas_of_nccl_tests(three_ranks):
    results, *others = three_ranks.run(measure_all, "all", "float32", "sum", [20_000])
    assert [result.collective for result in results] == list(cases.COLLECTIVES)
    assert [[result.time_us for result in theirs] for theirs in others] == [[result.time_us for result in results]] * 2
    for result in results:
        in_place = result.collective in BUS_FACTORS
        assert (result.size_bytes, result.count, result.wrong) == ((20_000, 5000, 0) if in_place else (19_992, 1666, 0))
        assert result.algbw_gbps == pytest.approx(result.size_bytes / (result.time_us * 1e-6) / 1e9)
        assert result.busbw_gbps == pytest.approx(result.algbw_gbps * BUS_FACTORS.get(result.collective, 2 / 3))
        assert result.time_low_us <= result.time_us <= result.time_high_us
        if result.collective in ("all_reduce", "broadcast"):
            assert bool(result.bare_time_us) == (result.backend != "shm")


def wrong_counts(comm):
    counts = {}
    for case in cases.make_cases("all", "all", "all", [20_000], comm.world_size):
        collective, (out, t) = cases.COLLECTIVES[case.collective], timing.buffers(comm, case)
        checking.fill(t, comm.rank, comm.world_size, case.op)
        if (result := collective.call(comm, out, t, case.op)) is not None:
            pieces = collective.pieces(comm.rank, comm.world_size)
            right = checking.count_wrong(result, pieces, comm.world_size, case.op)
            for index in (0, -1):
                result[index] = 0 if result[index] != 0 else 1
            counts[str(case)] = right, checking.count_wrong(result, pieces, comm.world_size, case.op)
    return counts


@pytest.mark.parametrize("nprocs", [1, 3])
def test_the_check_counts_just_the_wrong_elements_for_every_dtype_and_op(nprocs):
    for counts in pool(nprocs, "gloo").run(wrong_counts):
        assert counts == dict.fromkeys(counts, (0, 2))


@pytest.mark.parametrize("op", ["sum", "prod"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_on_hundreds_of_ranks_rounding_is_not_wrong_but_any_missing_rank_is(op, dtype):
    op, inputs, fold = ReduceOp(op), torch.empty(300, 1500, dtype=dtype), torch.add if op == "sum" else torch.mul
    for rank, t in enumerate(inputs):
        checking.fill(t, rank, len(inputs), op)
    for missing in (None, 0, 150, 299):
        total = torch.full_like(inputs[0], int(op == "prod"))
        for rank, t in enumerate(inputs):
            total = total if rank == missing else fold(total, t)
        assert bool(checking.count_wrong(total, [(None, 0)], len(inputs), op)) == (missing is not None)


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        (("8", "128", 2), [8, 16, 32, 64, 128]),
        (("1.5k", "20 KiB", 4), [1536, 6144]),
        (("1GB", None, 4), [2**30]),
        ((None, "64", 4), [64]),
        ((None, None, 256), [2**10, 2**18, 2**26]),
    ],
)
def test_sizes(flags, sizes):
    assert size_range(*flags) == sizes


def test_names_may_be_spelled_as_elsewhere_and_undefined_cases_are_left_out():
    found = cases.make_cases("AllReduce, all-gather,allreduce", "half,torch.int8", "AVG", [1, 3], 2)
    assert [(case.collective, case.dtype, case.size_bytes) for case in found] == [
        ("all_reduce", "float16", 2),
        ("all_gather", "int8", 2),
    ]


@pytest.mark.slow
def test_a_run_on_every_backend_with_its_files(tmp_path):
    files = [tmp_path / f"a run.{suffix}" for suffix in ("json", "csv", "png")]
    done = succeeds(*BENCH, "-n", 2, *SMALL, "--bare", "--json", files[0], "--csv", files[1], "--plot", files[2])
    content = json.loads(files[0].read_text())
    backends = {row["backend"] for row in content["results"]}
    assert backends == set(content["machine"]["libraries"]) == set(commlayer.available_backends()) - {"minimal"}
    with files[1].open(newline="") as file:
        assert list(csv.DictReader(file)) == [
            {key: "" if value is None else str(value) for key, value in row.items()} for row in content["results"]
        ]
    assert Image.open(files[2]).format == "PNG"
    products = dict.fromkeys(backends, 1)
    for row in content["results"]:
        products[row["backend"]] *= row["time_us"]
    assert done.stdout.splitlines()[-1] == f'backend = "{min(products, key=products.get)}"'
    assert done.stdout.count(" *") == 3  # One in the legend, and one for each size.
    assert succeeds(*COMMLAYER, "bench", "compare", files[0]).stdout.splitlines()[-6:] == done.stdout.splitlines()[-6:]


@pytest.mark.slow
def test_wrong_elements_are_counted_and_make_it_exit_1(faulty):
    done = run(*BENCH, "--backends", "wrong", *SMALL, env=faulty)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "wrong gave 2 wrong elements.")


@pytest.mark.matrix
@pytest.mark.parametrize(("nprocs", "hang"), [(2, "hangs failed: rank"), (1, "hangs failed: it hung")])
def test_a_backend_that_fails_or_hangs_is_reported_and_the_others_run(faulty, tmp_path, nprocs, hang):
    flags = ["-n", nprocs, "--backends", "absent,crashes,hangs,gloo", "--timeout", 5, "--json", tmp_path / "run.json"]
    done = run(*BENCH, *flags, *SMALL, env=faulty)
    content = json.loads((tmp_path / "run.json").read_text())
    assert [row["backend"] for row in content["results"]] == ["crashes", "hangs", "gloo", "gloo"]
    assert list(content["failures"]) == ["absent", "crashes", "hangs"]
    assert "killed by signal 9 (Killed). The next case was all_reduce of 4096 bytes" in content["failures"]["crashes"]
    assert hang in done.stdout
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1].startswith('backend = "gloo"' if nprocs > 1 else "No backend is named")


@pytest.mark.slow
def test_ranks_that_exit_early_with_status_0_have_failed(script):
    program = script("""
        from commlayer.bench import outputs, planning, running

        def measure(comm, heartbeat):
            os._exit(0)

        if __name__ == "__main__":
            ranks = planning.choose_ranks(1, "shm", {}, None)
            assert not running.benchmark(running.Task(measure, 1), ranks, outputs.Outputs())
    """)
    assert "shm failed: its ranks exited before" in succeeds(sys.executable, program).stdout


@pytest.mark.matrix
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_was_measured(faulty, tmp_path, signum):
    with started(
        *BENCH, "-n", 1, "--backends", "hangs", *SMALL, "--json", tmp_path / "run.json", env=faulty
    ) as process:
        next(line for line in process.stdout if line.startswith("all_reduce"))
        os.kill(process.pid, signum)
        assert finished(process).returncode != 0
    content = json.loads((tmp_path / "run.json").read_text())
    assert (len(content["results"]), content["failures"]) == (1, {"hangs": "it was interrupted."})


@pytest.mark.matrix
@pytest.mark.parametrize(("how", "name"), [("torchrun", "gloo"), ("mpiexec", "mpi")])
def test_under_a_launcher_it_measures_one_backend_on_those_ranks(tmp_path, how, name):
    command = [*launcher(how, 3), *BENCH[1:], *SMALL, "--json", tmp_path / "run.json"]
    done = succeeds(*command, env={"COMMLAYER_BACKEND": name})
    rows = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [(row["backend"], row["world_size"]) for row in rows] == [(name, 3)] * 2
    assert done.stdout.count("backend = ") == 1
    assert done.stderr.count("3 ranks outnumber") == (machine.crowding(3, len(usable_cores())) is not None)


@pytest.mark.matrix
def test_under_a_launcher_what_was_measured_outlasts_a_lost_rank(faulty, tmp_path):
    flags = ["--backends", "crashes", "--json", tmp_path / "run.json"]
    assert run(*launcher("run"), *BENCH[1:], *SMALL, *flags, env=faulty).returncode != 0
    content = json.loads((tmp_path / "run.json").read_text())
    assert (len(content["results"]), list(content["failures"])) == (1, ["crashes"])


def test_more_ranks_than_cores_are_warned_of():
    assert "3 ranks outnumber a host's" in machine.crowding(3, 2)
    assert machine.crowding(0, 1) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-e", "lots"], "-e is 'lots'"),
        (["-b", "2M", "-e", "1M"], "above -e"),
        (["-e", "64T"], "Keep the size to"),
        (["-e", "1"], "nothing to measure"),
        (["--backends", "glo"], "did you mean 'gloo'"),
        (["--backends", "nccl"], "nccl"),
        (["--plot", "plot.pdf"], ".png or .svg"),
        (["--json", "nowhere/run.json"], "cannot be written"),
        (["--csv", "a.csv", "compare", "a.json"], "after its name"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_starts(tmp_path, flags, message):
    done = run(*BENCH, *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr
