"""Runs a part of a test's parameter sets that covers them, unless `--exhaustive` asks for all.

Under `@pytest.mark.covering` each value of each parameter still runs. `covering("dtype tp")` also keeps every
combination of those two. The device counts as part of every combination.
"""

import collections

import pytest

DEVICES = ("device", "gpu")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="Runs every parameter set of the tests marked covering.")
    parser.addoption("--each-value", action="store_true", help="Covers their values only, and no combinations.")


def pytest_configure(config):
    config.addinivalue_line("markers", "covering(*combinations): runs only enough parameter sets to cover these")


def cover(rows, combinations):
    """The places of some rows, which hold every value and combination that all do. Values take turns."""

    def held_by(row):
        groups = [*([name] for name in row), *(names.split() for names in combinations)]
        return {frozenset((name, repr(row[name])) for name in (*group, *row.keys() & DEVICES)) for group in groups}

    held, uses, chosen = [held_by(row) for row in rows], collections.Counter(), set()

    def worth(place):
        return sum(uses[each] == 0 for each in held[place]), -sum(uses[each] for each in held[place])

    while worth(best := max(range(len(rows)), key=worth))[0] > 0:
        chosen.add(best)
        uses.update(held[best])
    return chosen


@pytest.hookimpl(tryfirst=True)  # Before -k, which then picks among the same sets as a whole run has.
def pytest_collection_modifyitems(config, items):
    if config.getoption("exhaustive"):
        return
    tests, left_out = collections.defaultdict(list), set()
    for item in items:
        if item.get_closest_marker("covering"):
            tests[item.function].append(item)
    for sets in tests.values():
        combinations = () if config.getoption("each_value") else sets[0].get_closest_marker("covering").args
        chosen = cover([item.callspec.params for item in sets], combinations)
        left_out.update(item for place, item in enumerate(sets) if place not in chosen)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
