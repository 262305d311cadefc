"""pytest's ``--turn=N``: a slow test that has a case for each backend runs one, and the next turn runs the next.

With ``--since=REVISION``, the cases of every adapter that has changed since that revision run as well.
"""

import subprocess
from collections import defaultdict
from importlib.metadata import entry_points

import pytest

SLOW = ("slow", "matrix", "root")


def pytest_addoption(parser):
    parser.addoption("--turn", type=int, metavar="N", help="run a slow test on one of its backends, which N chooses")
    parser.addoption("--since", metavar="REVISION", help="with --turn, also run it on the adapters changed since then")


def changed_backends(root, revision):
    """Name the backends whose package differs from ``revision``, in commits or in the working tree."""
    commands = (("diff", "--name-only", revision), ("ls-files", "--others", "--exclude-standard"))
    listed = (subprocess.check_output(["git", *words, "--", "backends"], cwd=root, text=True) for words in commands)
    packages = {path.split("/")[1] for text in listed for path in text.splitlines()}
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
    turn, since = config.getoption("--turn"), config.getoption("--since")
    if turn is None:
        return
    changed, waiting = changed_backends(config.rootpath, since) if since else set(), set()
    for place, cases in enumerate(differ_only_in_backend(items)):
        chosen = [case for case in cases if changed.intersection(str(case.callspec.params["backend"]).split("+"))]
        waiting |= set(cases) - set(chosen or [cases[(turn + place) % len(cases)]])
    config.hook.pytest_deselected(items=list(waiting))
    items[:] = [item for item in items if item not in waiting]
