import importlib.util
import os
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.backends import BACKENDS, close_busy_pools, device_of, pool

pytest_plugins = ["tests.support.selection"]

PLUGINS = Path(__file__).parent / "support" / "plugin"

IMPORTS = "import gc, os, signal, subprocess, sys, time\nimport torch\nimport commlayer\n"

# Puts the test plug-ins' entry points in sight of this process and of the ranks that it spawns.
sys.path.append(str(PLUGINS))
for variable in [name for name in os.environ if name.startswith("COMMLAYER_")]:
    del os.environ[variable]
os.environ["OMP_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of a thousand processes compiles commlayer again.
# torch looks up a name for each connection to its store, and the resolver waits 5 s for an answer that gets lost.
os.environ.setdefault("RES_OPTIONS", "timeout:1")
# A shell's background job ignores Ctrl-C, and the programs that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail where a test would be skipped")
    parser.addoption("--programs", type=int, default=25, metavar="N", help="random programs for each set of ranks")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Put the tests that share Horovod ranks last, by size: only one such pool can be open at a time."""

    def size_of_shared_horovod_pool(item):
        if not item.get_closest_marker("horovod") or not shares_ranks(item):
            return 0
        return getattr(getattr(item, "callspec", None), "params", {}).get(
            "ranks", 3 + ("on_gloo_controller" in item.fixturenames)
        )

    items.sort(key=size_of_shared_horovod_pool)


def shares_ranks(item):
    return item.cls is None and not {"ranks", "three_ranks", "on_gloo_controller"}.isdisjoint(item.fixturenames)


def pytest_runtest_setup(item):
    if not shares_ranks(item):
        close_busy_pools()
    if item.get_closest_marker("horovod") and importlib.util.find_spec("horovod") is None:
        pytest.skip("Horovod is not built. To add it: make horovod")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"Skipped under --no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setenv("COMMLAYER_DEVICE", device_of(request.param))
    return request.param


@pytest.fixture(params=[1, 2, 3])
def ranks(request, backend):
    return pool(request.param, backend)


@pytest.fixture
def three_ranks(backend):
    return pool(3, backend)


@pytest.fixture
def faulty(tmp_path):
    """The environment in which the faulty plug-ins are installed."""
    (info := tmp_path / "faulty-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 0\n")
    names = ("Wrong", "Crashes", "Hangs", "Incomplete", "Forgetful")
    points = (f"{name.lower()} = faulty_adapters:{name}" for name in names)
    (info / "entry_points.txt").write_text("\n".join(["[commlayer.backends]", *points]))
    return {"PYTHONPATH": f"{tmp_path}:{PLUGINS}"}


@pytest.fixture
def script(tmp_path):
    """Write a program that has the usual imports, and return its path."""

    def write(body):
        path = tmp_path / "program.py"
        path.write_text(IMPORTS + textwrap.dedent(body))
        return path

    return write
