from types import SimpleNamespace

import pytest

from tests import grids


class Case:
    parent, originalname = "a file", "a test"

    def __init__(self, axes, **params):
        self.callspec, self._axes = SimpleNamespace(params=params), axes

    def iter_markers(self, name):
        return [pytest.mark.parametrize(names, []).mark for names in self._axes]

    def get_closest_marker(self, name):
        return None


@pytest.mark.parametrize(("axes", "kept"), [(["a", "b"], 5), (["a"], 5), (["a, b"], 15)])
def test_a_sample_has_every_value_and_every_listed_case(axes, kept):
    cases = [Case(axes, a=a, b=b) for a in range(5) for b in "xyz"]
    sample = [case.callspec.params for case in set(cases) - grids.redundant(cases)]
    assert len(sample) == kept
    assert ({p["a"] for p in sample}, {p["b"] for p in sample}) == ({*range(5)}, {*"xyz"})
