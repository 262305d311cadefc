"""pytest's ``--turn=N``: a slow test that has a case for each backend runs one, and the next turn runs the next."""

from collections import defaultdict

import pytest

SLOW = ("slow", "matrix", "root")


def pytest_addoption(parser):
    parser.addoption("--turn", type=int, metavar="N", help="run a slow test on one of its backends, which N chooses")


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
    waiting = set()
    for place, cases in enumerate(differ_only_in_backend(items)):
        waiting |= set(cases) - {cases[(turn + place) % len(cases)]}
    config.hook.pytest_deselected(items=list(waiting))
    items[:] = [item for item in items if item not in waiting]
