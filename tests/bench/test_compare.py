"""commlayer bench compare, on files with made-up times."""

import csv
import json
import re
from xml.etree import ElementTree

import pytest

from tests.support.programs import COMMLAYER, run, succeeds

COMPARE = [*COMMLAYER, "bench", "compare"]


def row(backend, size, time, spread=0.02, **other):
    case = {"backend": backend, "collective": "all_reduce", "dtype": "float32", "op": "sum", "world_size": 2}
    figures = {"size_bytes": size, "time_us": time, "algbw_gbps": 1.0, "busbw_gbps": 1.0, "wrong": 0}
    quartiles = {"time_low_us": time * (1 - spread), "time_high_us": time * (1 + spread)} if spread else {}
    return case | figures | quartiles | other


def write(path, *rows, encoding="utf-8"):
    path.write_text(json.dumps({"version": 1, "machine": {}, "results": rows}), encoding=encoding)
    return path.name


def lines(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


def test_backends_from_several_files_make_one_table(tmp_path):
    first = write(tmp_path / "a.json", row("one", 1024, 10), row("one", 4096, 100), row("one", 2**20, 900))
    second = write(tmp_path / "b.json", row("two", 1024, 40, None), row("two", 4096, 95, None), encoding="utf-16")
    third = write(tmp_path / "c.json", row("bad", 1024, 1, wrong=3), encoding="utf-8-sig")
    found = lines(succeeds(*COMPARE, first, second, third, cwd=tmp_path))
    table = found[found.index("all_reduce, float32, sum, 2 ranks") + 1 :][:4]
    assert table == ["size one two bad", "1 KiB 10.0 * 40.0 1.0 !", "4 KiB 100.0 ~ 95.0 * -", "1 MiB 900.0 * - -"]
    assert "bad gave 3 wrong elements in c.json." in found
    assert found[-3].endswith("two 1.95.")
    assert found[-1] == 'backend = "one"'


def test_only_changes_beyond_the_noise_are_listed(tmp_path):
    before = write(tmp_path / "before.json", *(row("one", size, 100) for size in (1, 2, 3, 4)))
    changed = [row("one", 1, 108), row("one", 2, 150, spread=0.4), row("one", 3, 150), row("one", 4, 50)]
    found = lines(succeeds(*COMPARE, before, write(tmp_path / "after.json", *changed), cwd=tmp_path))
    assert "size one (before.json) one (after.json)" in found
    assert found[found.index("2 of 4 repeated cases differ beyond the noise.") + 1 :][:2] == [
        "one, all_reduce, float32, sum, 2 ranks, 3 B: 1.50 times slower in after.json than in before.json",
        "one, all_reduce, float32, sum, 2 ranks, 4 B: 2.00 times faster in after.json than in before.json",
    ]


@pytest.mark.parametrize(
    ("other", "line", "advises"),
    [
        (row("two", 8, 101), "one is fastest overall, but within the noise of two.", True),
        (row("one", 8, 200), "one (a.json) is fastest overall.", False),
        (row("two", 16, 200), "No backend is named the fastest", False),
    ],
)
def test_the_advice_claims_no_more_than_was_measured(tmp_path, other, line, advises):
    files = write(tmp_path / "a.json", row("one", 8, 100)), write(tmp_path / "b.json", other)
    output = succeeds(*COMPARE, *files, cwd=tmp_path).stdout
    assert (line in output, "backend = " in output) == (True, advises)


def test_a_device_is_part_of_the_advice_where_devices_differ(tmp_path):
    name = write(tmp_path / "a.json", row("one", 8, 50), row("one", 8, 10, device="cuda"))
    assert lines(succeeds(*COMPARE, name, cwd=tmp_path))[-2:] == ['device = "cuda"', 'backend = "one"']


def test_a_terminal_without_a_names_letters_still_gets_the_table(tmp_path):
    name = write(tmp_path / "a.json", row("é", 8, 50))
    assert "size ?" in lines(succeeds(*COMPARE, name, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}))


def test_it_does_not_import_torch(tmp_path):
    done = succeeds(
        *COMPARE, write(tmp_path / "a.json", row("one", 8, 50)), cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert re.findall(r"(?m)\| +(typer|torch)$", done.stderr) == ["typer"]


def test_text_from_files_stays_text(tmp_path):
    names = ["=1+1", r"$\nope$ <b>", "_hidden", "a\x1b[2J"]
    file = write(tmp_path / "a.json", *(row(name, 1024, 10) for name in names))
    done = succeeds(*COMPARE, file, "--csv", "a.csv", "--plot", "a.svg", cwd=tmp_path)
    assert "\x1b" not in done.stdout
    assert set(names[:3]) <= set(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    with (tmp_path / "a.csv").open(newline="") as table:
        assert [line["backend"] for line in csv.DictReader(table)] == ["'=1+1", *names[1:]]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, [], "a.json cannot be read"),
        ("backend,collective\n", [], "a.json is not what commlayer bench --json writes"),
        ("[]", [], "no list of results"),
        ('{"version": 2, "results": []}', [], "Upgrade commlayer"),
        ('{"results": []}', [], "hold no results"),
        (json.dumps({"results": [row("one", 8, 1), row("one", 8, 0)]}), [], "result 2 has no valid time_us"),
        (json.dumps({"results": [row("one", 8, 1)]}), ["--csv", "a.json"], "also reads"),
    ],
)
def test_a_bad_file_gets_one_message(tmp_path, text, flags, message):
    if text is not None:
        (tmp_path / "a.json").write_text(text)
    done = run(*COMPARE, "a.json", *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def steps(path, backend, times, spread=0.02):
    job = {"backend": backend, "world_size": 2, "device": "cpu", "parameters": 9, "batch_size": 1, "steps": 8}
    rows = [
        job
        | {"algorithm": name, "step_ms": time, "speed_up": 10 / time}
        | {"step_low_ms": time * (1 - spread), "step_high_ms": time * (1 + spread)}
        for name, time in {"torch's DDP": 10, **times}.items()
    ]
    path.write_text(json.dumps({"version": 1, "results": rows}))
    return path


@pytest.mark.parametrize(
    ("times", "spread", "ending"),
    [
        ({"gradient_allreduce": 8, "half": 5}, 0.02, 'backend = "shm"\nalgorithm = "half"\n'),
        ({"gradient_allreduce": 8, "half": 7.8}, 0.02, 'backend = "shm"\n'),
        ({"gradient_allreduce": 8, "half": 7}, 0.3, "Nothing is faster than torch's DDP beyond the noise.\n"),
    ],
    ids=["an algorithm", "exact gradients within the noise of it", "noise"],
)
def test_the_verdict_on_training_steps(tmp_path, times, spread, ending):
    files = steps(tmp_path / "a.json", "mpi", {"half": 12}), steps(tmp_path / "b.json", "shm", times, spread)
    assert succeeds(*COMMLAYER, "bench", "compare", *files).stdout.endswith(ending)


def test_the_baseline_has_no_backends_colour(tmp_path):
    files = [steps(tmp_path / f"{backend}.json", backend, {"half": 5}) for backend in ("mpi", "shm")]
    succeeds(*COMMLAYER, "bench", "compare", *files, "--plot", tmp_path / "a.svg")
    drawing = (tmp_path / "a.svg").read_text()
    # Each bar stands in both panels, and each colour in the legend.
    assert [drawing.count(f"fill: {colour}") for colour in ("#999999", "#1f77b4", "#ff7f0e")] == [5, 3, 3]
