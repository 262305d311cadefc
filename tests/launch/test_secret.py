"""Without the job's secret, a process can neither read a rank's stack nor have a rank unpickle code."""

import collections
import io
import json
import pickle
import re
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import commlayer
from commlayer.core import pickles
from commlayer.core.settings import load_settings
from commlayer.launch import secret
from tests.support import clusters
from tests.support.programs import COMMLAYER, finished, run, started, succeeds

OURS, THEIRS = b"ours", b"theirs"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "config"


def test_ranks_that_start_together_make_one_private_file(config):
    with ThreadPoolExecutor(8) as threads:
        (made,) = set(threads.map(secret.of_job, [load_settings({})] * 8))
    (file,) = (config / "commlayer").iterdir()
    assert (file.read_bytes(), len(made), stat.S_IMODE(file.stat().st_mode)) == (made, 64, 0o600)


@pytest.mark.parametrize("fault", ["others can read it", "no folder can be made"])
def test_the_temporary_folder_stands_in(config, fault):
    first = secret.of_job(load_settings({}))
    if fault == "others can read it":
        (config / "commlayer" / "secret").chmod(0o644)
    else:
        config.rename(config.with_name("gone"))
        config.touch()
    assert first != secret.of_job(load_settings({})) == secret.of_job(load_settings({}))


def test_the_setting_comes_first_and_keeps_its_case(config):
    assert secret.of_job(load_settings({}, env={"COMMLAYER_SECRET": " Open Sesame\n"})) == b"Open Sesame"
    assert not config.exists()


@pytest.mark.parametrize("text", ["secret: Sesame\n", "secret: [Sesame]\n", 'secret: "Sesame\n', "secret: *Sesame\n"])
def test_neither_settings_nor_errors_show_it(tmp_path, text):
    (path := tmp_path / "s.yaml").write_text(text)
    try:
        shown = repr(load_settings({}, path))
    except commlayer.ConfigError as error:
        shown = str(error)
    assert "Sesame" not in shown


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_doctor_hides_it(flags):
    out = succeeds(*COMMLAYER, "doctor", *flags, env={"COMMLAYER_SECRET": "Sesame"}).stdout
    assert "hidden" in out
    assert "Sesame" not in out


PLAIN = [
    {"a": [1, 2.5, None, b"x", (True, 1j)], 2: {3}, 4: frozenset([5]), 6: range(3), 7: Path("a")},
    collections.OrderedDict(a=collections.Counter("aab"), b=collections.defaultdict(list, c=[1])),
    [torch.float16, torch.device("cpu"), torch.Size([2])],
    torch.arange(6).view(2, 3).T,
    [torch.empty(0, 2), torch.ones(2, dtype=torch.uint16), torch.ones(2, dtype=torch.float8_e5m2)],
    torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
    np.arange(6).reshape(2, 3).T,
    np.arange(9.0)[::2],
    [np.float32(1.5), np.bool_(True), np.array(3), np.empty((0, 2)), np.array(["ab"]), np.str_(""), np.ones(2, ">i2")],
]


@pytest.mark.parametrize("key", [OURS, THEIRS])
@pytest.mark.parametrize("value", PLAIN, ids=lambda value: type(value).__name__)
def test_plain_data_needs_no_secret(value, key):
    arrived = pickles.loads(pickles.dumps(value, key), OURS, 1)
    assert (type(arrived), repr(arrived)) == (type(value), repr(value))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class InAStorage(Touches):
    def __reduce__(self):
        return torch.storage._load_from_bytes, (pickle.dumps(Touches(self.path), 2),)


class InOurStorage(Touches):
    def __reduce__(self):
        torch.save(Touches(self.path), file := io.BytesIO())
        return vars(pickles)["_storage"], (file.getvalue(),)


@pytest.mark.parametrize("wrap", [Touches, InAStorage, InOurStorage, lambda path: np.array([Touches(path)])])
def test_anything_else_needs_it(tmp_path, wrap):
    with pytest.raises(commlayer.ConfigError, match=r"Rank 1 has sent more than .* COMMLAYER_SECRET"):
        pickles.loads(pickles.dumps(wrap(tmp_path / "ran"), THEIRS), OURS, 1)
    assert not (tmp_path / "ran").exists()
    pickles.loads(pickles.dumps(Touches(tmp_path / "ran"), OURS), OURS, 1)
    assert (tmp_path / "ran").exists()


def test_a_stranger_cannot_change_a_class():
    sets_an_attribute = b"\x80\x02ccollections\nCounter\nN}X\x06\x00\x00\x00markerK\x01s\x86b."
    with pytest.raises(commlayer.ConfigError, match="attributes of a type"):
        pickles.loads(sets_an_attribute + bytes(32), OURS, 1)
    assert not hasattr(collections.Counter, "marker")


def test_true_is_no_secret():
    with pytest.raises(commlayer.ConfigError, match="expected text"):
        load_settings({"secret": True})


@pytest.mark.slow
def test_a_report_leaves_no_stack_in_the_store(script):
    program = script("""
        comm = commlayer.init("gloo", timeout=3)
        time.sleep(6 * comm.rank)
        try:
            comm.rank or comm.barrier()
        except commlayer.CommTimeoutError as error:
            shared = str(comm.context.monitor.snapshot())
            print("time.sleep" in str(error), "never arrived" in shared, "time.sleep" in shared)
    """)
    assert run(*COMMLAYER, "run", "-n", 2, program).stdout == "True True False\n"


@pytest.fixture
def hosts(tmp_path):
    with clusters.two_hosts(tmp_path) as hosts:
        yield hosts


def on_both(hosts, program, folder, **env):
    """Run one rank on each host. Each host has a config folder of its own."""
    place = ("run", "--nnodes", 2, "--master-addr", hosts.addresses[0], "--node-rank")
    first, second = (
        started(
            *hosts.on(i), *COMMLAYER, *place, i, program, env=env | {"XDG_CONFIG_HOME": f"{folder}/{i}"}, cwd=folder
        )
        for i in range(2)
    )
    with first as first, second as second:
        return finished(first), finished(second)


TRAINS_THEN_HANGS = """
    import fractions
    import commlayer.horovod as hvd
    from commlayer import checkpoint, nn

    comm = commlayer.init(timeout=8)
    hvd.init()
    model, head = nn.DistributedDataParallel(torch.nn.Linear(4, 4)), nn.PartialFC(4, 6, nn.AdaFace())
    optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()])
    head(model(torch.randn(2, 4)), torch.arange(2)).backward()
    optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, 0)
    head.save("head", optimizer), head.load("head", optimizer)
    checkpoint.save("run", state := {"model": model, "head": head}), checkpoint.load("run", state)
    for gather in (comm.split(0).all_gather_object, hvd.allgather_object):
        try:
            print(gather(fractions.Fraction(comm.rank)))
        except commlayer.ConfigError as error:
            print(error)
    time.sleep(12 * comm.rank)  # The stack's line.
    comm.barrier()
"""


@pytest.mark.root
def test_hosts_with_different_files_train_and_are_told_of_the_setting(hosts, script, tmp_path):
    done, _ = on_both(hosts, script(TRAINS_THEN_HANGS), tmp_path)
    assert len(re.findall(r"Rank 1 .*\(fractions.Fraction\).* the same secret setting", done.stdout)) == 2, done.stderr
    assert re.search(r"rank 1 never arrived(.*\n)+.*Its secret differs.* the same secret setting", done.stderr)
    assert "The stack's line" not in done.stderr


@pytest.mark.root
def test_the_setting_lifts_those_limits(hosts, script, tmp_path):
    done, _ = on_both(hosts, script(TRAINS_THEN_HANGS), tmp_path, COMMLAYER_SECRET="Sesame")
    assert done.stdout.splitlines() == ["[Fraction(0, 1), Fraction(1, 1)]"] * 2, done.stderr
    assert "The stack's line" in done.stderr


WAITS = """
    import json, psutil
    comm = commlayer.init()
    store, parents = comm.context.group.store, [psutil.Process(), *psutil.Process().parents()[:2]]
    bound = {each.laddr.ip for parent in parents for each in parent.net_connections() if not each.raddr}
    comm.barrier()
    token, address = store.get("token").decode(), json.loads(store.get("answers-at/0"))[:2]
    print(json.dumps([sorted(bound), token, address]), flush=True)
    time.sleep(60)
"""
ASKS = """import socket, sys
host, port, question = sys.argv[1:]
connection = socket.create_connection((host, port), 10)
connection.sendall(question.encode() + b"\\n")
print(connection.makefile().read())
"""


@pytest.mark.root
@pytest.mark.parametrize("backend", ["gloo", pytest.param("horovod", marks=pytest.mark.horovod)])
def test_ranks_listen_on_the_jobs_interface_and_the_stores_keys_open_no_stack(hosts, script, backend):
    with hosts.launchers(backend, "--max-restarts", 1, script(WAITS)) as launchers:
        (first, token, address), (second, *_) = (json.loads(each.stdout.readline()) for each in launchers)
        answer = run(*hosts.on(1), sys.executable, "-c", ASKS, *address, f"{token} stack {token}").stdout
    assert ({*first} - {"127.0.0.1"}, {*second} - {"127.0.0.1"}) == tuple({each} for each in hosts.addresses)
    assert json.loads(answer)["process"] == "withheld"


@pytest.mark.root
def test_a_hostfile_job_keeps_the_secret_off_command_lines(hosts, script):
    program = script("""
        commlayer.init().barrier()
        print(os.environ["COMMLAYER_SECRET"], flush=True)
        time.sleep(60)
    """)
    with hosts.launchers("mpi", program, env={"COMMLAYER_SECRET": "Sesame"}) as (launcher,):
        assert [launcher.stdout.readline() for _ in range(2)] == ["Sesame\n"] * 2
        assert not any("Sesame" in line for line in hosts.processes())
