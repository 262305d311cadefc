"""From the ranks' times to a profile, on records that are written here."""

import itertools
import json
import math
import random
import tracemalloc

import pytest

from commlayer import ConfigError
from commlayer.profile import report, timeline
from commlayer.profile.results import Profile
from commlayer.profile.summary import Summary, encode
from commlayer.profile.timings import Call, Kind

SUM = Call(Kind("all_reduce", "float32", "sum"), 1, 4096)


def batch(rank, seconds, ranks=(0, 1, 2, 3), call=SUM, line="train.py:8", clock=0.0):
    """All ranks end call number n at n seconds, each by its own clock."""
    records = [(call, line, clock + number - each, each, 0.0, 0.0) for number, each in enumerate(seconds, 1)]
    return encode(rank, {("world", tuple(ranks)): records}, is_last=False)


def summarised(batches, seconds=10.0):
    summary = Summary("gloo", "cpu", 4)
    summary.seconds = seconds
    for each in batches:
        list(summary.add(each))
    return summary.profile()


def test_calls_are_matched_however_the_ranks_cut_their_batches():
    chance = random.Random(0)
    times = [[chance.random() for _ in range(50)] for _ in range(4)]
    cuts = [sorted({0, 50, *chance.sample(range(50), 6)}) for _ in range(4)]
    by_rank = [[batch(rank, times[rank][a:b]) for a, b in itertools.pairwise(cuts[rank])] for rank in range(4)]
    profile = summarised(filter(None, itertools.chain(*itertools.zip_longest(*reversed(by_rank)))))
    transfer, (calls,) = sum(map(min, *times)), profile.calls
    assert (calls.count, calls.bytes, calls.transfer_seconds) == (50, 50 * 4096, pytest.approx(transfer))
    assert profile.wait_seconds == pytest.approx([sum(own) - transfer for own in times])
    assert calls.wait_seconds == pytest.approx(sum(profile.wait_seconds) / 3)


@pytest.mark.parametrize(
    ("waits", "verdict"),
    [
        ([[0.41] * 10] * 3 + [[0] * 10], "rank 3 is the straggler: the others waited 41% of the run for it, most at t"),
        ([[0] * 10, [0.2] * 10] * 2, "ranks 0, 2 are stragglers: the others waited 20% of the run for them"),
        ([[3], [0], [3], [3]], "rank 1 is the straggler"),
        ([[0] + [0.05] * 50] + [[3] + [0] * 50] + [[3] + [0.05] * 50] * 2, "rank 1 is the straggler"),
        ([[0.9], [0], [0.9], [0.9]], "No rank"),
        ([[0.01] * 10] * 3 + [[0] * 10], "No rank"),
        ([[0.5 * (step % 4 != rank) for step in range(12)] for rank in range(4)], "No rank"),
        ([[0.5] * 10] + [[0] * 10] * 3, "No rank"),
    ],
    ids=[
        "one",
        "two",
        "one long wait",
        "beside a pause",
        "a late start",
        "too little",
        "in turns",
        "only the root waits",
    ],
)
def test_the_verdict(waits, verdict):
    profile = summarised(batch(rank, [0.001 + wait for wait in own]) for rank, own in enumerate(waits))
    assert report.text(profile).splitlines()[-1].startswith(verdict)


def test_a_rank_that_a_subgroup_holds_up_is_not_blamed():
    in_pair = [batch(2, [0.3] * 10, (2, 3), line="pair.py:1"), batch(3, [0] * 10, (2, 3))]
    profile = summarised([*in_pair, *(batch(rank, [0.3 * (rank < 2)] * 10) for rank in range(4))])
    assert (profile.stragglers, profile.line) == ([3], "pair.py:1")


def test_a_call_that_one_rank_has_captured_is_left_out():
    (calls,) = summarised([batch(0, [1, math.nan, 3], (0, 1)), batch(1, [2, 2, 2], (0, 1))]).calls
    assert (calls.count, calls.transfer_seconds) == (2, 3)


def test_memory_does_not_grow_with_the_run(monkeypatch):
    monkeypatch.setattr(timeline, "KEPT", 400)
    summary, kept, sizes = Summary("gloo", "cpu", 2), timeline.Timeline(2), []
    tracemalloc.start()
    for step in range(1200):
        for rank in range(2):
            for part in summary.add(batch(rank, [0.1] * 20, (0, 1), SUM._replace(nbytes=5000 + step))):
                kept.add(part)
        if step in (599, 1199):
            sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert [calls.count for calls in summary.profile().calls] == [24_000]
    assert sizes[1] - sizes[0] < 100_000  # The records in between take a megabyte.


def test_the_timeline_aligns_clocks_that_differ(tmp_path):
    summary, kept = Summary("gloo", "cpu", 2), timeline.Timeline(2)
    for each in (batch(0, [0.1, 0.1], (0, 1), clock=7), batch(1, [0.5, 0.5], (0, 1), clock=86_400)):
        for part in summary.add(each):
            kept.add(part)
    kept.write(tmp_path / "t.json", list(summary.kinds), list(summary.lines))
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [(names[e["pid"]], e["name"], e["ts"], e["dur"]) for e in events if e["ph"] == "X" and e["ts"] < 1e6] == [
        ("rank 0", "all_reduce", 400_000, 100_000),
        ("rank 1", "waits for rank 0", 0, 400_000),
        ("rank 1", "all_reduce", 400_000, 100_000),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_reads_back(tmp_path, encoding):
    (profile := summarised(batch(rank, [0.1]) for rank in range(4))).write(path := tmp_path / "calls.json")
    path.write_text(path.read_text(), encoding)
    assert Profile.read(path) == profile


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"profile": 1', '"profile": 2', "Upgrade"),
        ('"profile"', '"version"', "no profile"),
        ('"count": 1', '"count": 0', "no count"),
        ('"bytes": 4096', '"bytes": "many"', "bytes is many"),
        ('"seconds": 10.0', '"seconds": NaN', "seconds is nan"),
        ('"count": 1', f'"count": {10**400}', "count is 1000"),
        ('"calls"', '"cals"', "cals"),
        ("{", "", "not what commlayer profile"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, old, new, message):
    summarised(batch(rank, [0.1]) for rank in range(4)).write(path := tmp_path / "calls.json")
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(ConfigError, match=message):
        Profile.read(path)
