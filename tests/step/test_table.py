"""Tensors that share memory: finding them, and updating them in turn."""

from itertools import combinations, pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hoststep._backends import Work, launch
from hoststep._ir import Buffer, Kernel
from hoststep._placement.binding import bind
from hoststep._probe.records import Role, Verdict
from hoststep._probe.table import Table
from tests.step.slots import slot_for

pytestmark = pytest.mark.usefixtures("either_probe")

OUT, IN = Buffer("out", torch.int32), Buffer("in", torch.int32)
MIX = Kernel("mix", [OUT, IN], {OUT: OUT.load() * 3 + IN.load()})  # Its order matters.


def _is_tangled(spans, roles):
    return any(
        {one_role, other_role} != {Role.READ} and set(range(*one)) & set(range(*other))
        for (one, one_role), (other, other_role) in combinations(zip(spans, roles, strict=True), 2)
    )


@settings(max_examples=60)
@given(st.integers(1, 20), st.randoms(use_true_random=True))
def test_overlap_is_found_as_by_comparing_every_pair(length, random):
    """The tensors touch each other, in any order, until some move. The probe remembers the last."""
    ends = sorted(random.choices(range(20, 280), k=3 * length + 1))
    apart = random.sample(list(pairwise(ends)), 3 * length)
    roles = random.choices([Role.READ, Role.READ, Role.WRITTEN, Role.COUNTED], k=3 * length)
    memory, parts = (
        torch.empty(300, dtype=torch.uint8),
        [range(3 * i, 3 * i + 3) for i in range(length)],
    )

    def tensors(spans, part):
        return tuple(memory[slice(*spans[place])] for place in part)

    table = Table([slot_for(tensors(apart, part), [roles[p] for p in part]) for part in parts])
    for _ in range(5):
        spans, absent = list(apart), random.choices(parts, k=random.choice([0, 0, 1, 3]))
        for place in random.choices(range(len(spans)), k=random.randrange(3)):
            distance = random.choice([1, -1, 20, -20])
            spans[place] = apart[place][0] + distance, apart[place][1] + distance
        given = [None if part in absent else tensors(spans, part) for part in parts]
        present = [place for part in parts if part not in absent for place in part]
        tangled = _is_tangled([spans[p] for p in present], [roles[p] for p in present])
        for _ in range(2):
            assert table.probe(None, None, given, [], []) == (Verdict.TANGLED if tangled else 0)


def test_a_slots_outputs_must_not_overlap():
    memory = torch.zeros(9)
    given = [(memory[:5], torch.ones(5), memory[4:])]
    table = Table([slot_for(given[0], [Role.WRITTEN, Role.READ, Role.WRITTEN])])
    assert table.probe(None, None, given, [], []) == Verdict.TANGLED
    with pytest.raises(ValueError, match=r"layer.*overlap"):
        table.untangle(given)


@settings(max_examples=30)
@given(st.lists(st.tuples(*[st.integers(0, 20)] * 3, st.integers(1, 2)), max_size=5))
def test_shared_memory_is_updated_in_turn_from_inputs_as_they_were(monkeypatch, views):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "3")
    unit = 1501
    memory = torch.randint(100, (60 * unit,), dtype=torch.int32)
    before, expected, given = memory.clone(), memory.clone(), []
    for *numbers, step in views:
        written, read, length = (number * unit for number in numbers)
        out, source = (slice(start, start + length * step, step) for start in (written, read))
        given.append((memory[out], memory[source]))
        expected[out] = expected[out] * 3 + before[source]
    table = Table([slot_for(pair, [Role.WRITTEN, Role.READ], bind(MIX, pair)) for pair in given])
    tangled = table.probe(None, None, given, [], [])
    for wave in table.untangle(given) if tangled else [table.active()]:
        launch([table.slots[index].row for index in wave], Work.KERNELS)
    assert torch.equal(memory, expected)
