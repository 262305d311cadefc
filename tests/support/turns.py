"""pytest's ``--turn=N``: a slow test that has a case for each backend runs one, and the next turn runs the next.

An adapter that has changed never waits for its turn. ``.ci/tested-adapters`` has git's hash of each adapter's package
as it was when all its slow tests last passed, so this holds however many commits arrive at once.
"""

import subprocess
from collections import defaultdict
from importlib.metadata import entry_points

import pytest

SLOW = ("slow", "matrix", "root")


def pytest_addoption(parser):
    parser.addoption("--turn", type=int, metavar="N", help="run a slow test on one of its backends, which N chooses")


def changed_backends(root):
    """Name the backends whose package differs from the tested one, in a commit or in the working tree."""

    def git(*words):
        return subprocess.check_output(["git", *words, "backends/"], cwd=root, text=True).splitlines()

    tested = (root / ".ci" / "tested-adapters").read_text().splitlines()
    lines = [*set(git("ls-tree", "HEAD")).difference(tested), *git("status", "--porcelain")]
    packages = {line.split("/")[1] for line in lines}
    return {each.name for each in entry_points(group="commlayer.backends") if each.module.split(".")[0] in packages}


def differ_only_in_backend(items):
    groups = defaultdict(list)
    for item in items:
        parameters = getattr(getattr(item, "callspec", None), "params", {})
        if "backend" in parameters and any(map(item.get_closest_marker, SLOW)):
            others = {name: value for name, value in parameters.items() if name != "backend"}
            groups[item.parent.nodeid, item.originalname, repr(others)].append(item)
    return groups.values()


@pytest.hookimpl(tryfirst=True)  # Before -m, so that the turn is the same in Bagua's environment.
def pytest_collection_modifyitems(config, items):
    if (turn := config.getoption("--turn")) is None:
        return
    changed, waiting = changed_backends(config.rootpath), set()
    for place, cases in enumerate(differ_only_in_backend(items)):
        chosen = [case for case in cases if changed.intersection(str(case.callspec.params["backend"]).split("+"))]
        waiting |= set(cases) - set(chosen or [cases[(turn + place) % len(cases)]])
    config.hook.pytest_deselected(items=list(waiting))
    items[:] = [item for item in items if item not in waiting]
