from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from hoststep._placement.overlap import Spans, waves

thorough = settings(max_examples=200)


def spans(shortest):
    pairs = st.tuples(st.integers(0, 40), st.integers(shortest, 8))
    return pairs.map(lambda pair: (pair[0], sum(pair)))


def _share(first, second):
    return bool(set(range(*first)) & set(range(*second)))


@thorough
@given(st.lists(spans(0), max_size=6), spans(0))
def test_spans(members, probe):
    assert Spans(members).disjoint != any(_share(*pair) for pair in combinations(members, 2))
    assert Spans(members).meets(*probe) == any(_share(member, probe) for member in members)


@thorough
@given(st.lists(st.lists(spans(1), max_size=3), max_size=6))
def test_a_slot_runs_once_and_after_the_earlier_ones_that_it_overlaps(slots):
    found = waves(slots)
    assert sorted(slot for wave in found for slot in wave) == list(range(len(slots)))
    numbers = {slot: number for number, wave in enumerate(found) for slot in wave}
    sharing = [
        (first, second)
        for first, second in combinations(range(len(slots)), 2)
        if any(_share(ours, theirs) for ours in slots[first] for theirs in slots[second])
    ]
    assert all(numbers[first] < numbers[second] for first, second in sharing)
    assert sharing or len(found) <= 1
