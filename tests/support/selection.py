"""pytest's ``--one-backend``: a slow test that has a case for each backend runs one, which git's history chooses."""

import subprocess
from collections import defaultdict
from importlib.metadata import entry_points

import pytest

SLOW = ("slow", "matrix", "root")
DAY = 24 * 3600


def pytest_addoption(parser):
    parser.addoption("--one-backend", action="store_true", help="run each slow test on one of its backends")


def git(root, *words):
    return subprocess.check_output(["git", *words], cwd=root, text=True)


def changed_alone(root):
    """Name the backends that the last day of commits has changed, unless it has changed what all of them run."""
    since = int(git(root, "log", "-1", "--format=%ct")) - DAY
    paths = git(root, "log", f"--max-age={since}", "--format=", "--name-only", "--", "backends", "commlayer").split()
    if any(path.startswith("commlayer/") for path in paths):
        return set()
    packages = {path.split("/")[1] for path in paths}
    return {each.name for each in entry_points(group="commlayer.backends") if each.module.split(".")[0] in packages}


def differ_only_in_backend(items):
    groups = defaultdict(list)
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        if "backend" in parameters and any(map(item.get_closest_marker, SLOW)):
            others = {name: value for name, value in parameters.items() if name != "backend"}
            groups[item.parent.nodeid, item.originalname, repr(others)].append(item)
    return groups.values()


@pytest.hookimpl(tryfirst=True)  # Before -m, so that the choice is the same in the run of Bagua's tests.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--one-backend"):
        return
    changed, commits = changed_alone(config.rootpath), int(git(config.rootpath, "rev-list", "--count", "HEAD"))
    left_out = set()
    for place, cases in enumerate(differ_only_in_backend(items)):
        preferred = [case for case in cases if changed.intersection(str(case.callspec.params["backend"]).split("+"))]
        candidates = preferred or cases
        left_out |= set(cases) - {candidates[(commits + place) % len(candidates)]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
