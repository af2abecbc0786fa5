from itertools import combinations

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hoststep._ir import Buffer, Kernel
from hoststep._launch import Launch, Task
from hoststep._placement.overlap import Spans, waves

thorough = settings(max_examples=200)
OUT, IN = Buffer("out", torch.int32), Buffer("in", torch.int32)
MIX = Kernel("mix", [OUT, IN], {OUT: OUT.load() * 3 + IN.load()})  # Its order matters.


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
def test_a_task_runs_as_soon_as_the_earlier_ones_that_it_overlaps_have(tasks):
    numbers = waves(tasks)
    for index, task in enumerate(tasks):
        overlapped = [
            number
            for number, other in zip(numbers, tasks[:index], strict=False)
            if any(_share(ours, theirs) for ours in task for theirs in other)
        ]
        assert numbers[index] == max(overlapped, default=-1) + 1


@settings(max_examples=50)
@given(st.lists(st.tuples(*[st.integers(0, 20)] * 3, st.integers(1, 2)), max_size=5))
def test_shared_memory_is_updated_in_turn_from_inputs_as_they_were(monkeypatch, views):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "3")
    unit = 1501
    memory = torch.randint(100, (60 * unit,), dtype=torch.int32)
    before, expected, tasks = memory.clone(), memory.clone(), []
    for *numbers, step in views:
        written, read, length = (number * unit for number in numbers)
        out, source = (slice(start, start + length * step, step) for start in (written, read))
        tasks.append(Task("view", MIX, [memory[out], memory[source]]))
        expected[out] = expected[out] * 3 + before[source]
    Launch(tasks).run([{}])
    assert torch.equal(memory, expected)
