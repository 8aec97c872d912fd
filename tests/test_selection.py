"""`--one-in` must leave no case that CI never runs."""

import types

import conftest
import pytest


class Item:
    def __init__(self, nodeid):
        self.nodeid, self.markers = nodeid, set()

    def add_marker(self, name):
        self.markers.add(name)

    def get_closest_marker(self, name):
        return name in self.markers


def selected(nodeids, offset):
    items = list(map(Item, nodeids))
    for item in items:
        conftest.pytest_itemcollected(item)
    config = types.SimpleNamespace(getoption={"one_in": 3, "offset": offset}.get)
    conftest.pytest_collection_modifyitems(config, items)
    return [item.nodeid for item in items]


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_each_third_has_a_case_and_together_they_have_all(count):
    cases = [f"test_a.py::test_a[{i}]" for i in range(count)]
    thirds = [selected(cases, offset) for offset in (30, 31, 32)]
    assert all(0 < len(third) <= -(-count // 3) for third in thirds)
    assert set().union(*thirds) == set(cases)


def test_the_library_that_only_the_oldest_jax_imports_keeps_every_case():
    cases = [f"test_accelerate_nnx.py::test_state[{i}]" for i in range(3)]
    assert selected(cases, 1) == cases
