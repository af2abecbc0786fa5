"""The graphs of totals, optimizer-wide state, opaque state and torch calls."""

from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

import hoststep
from hoststep import State, torch_call, total
from hoststep._ir import F32, F64, constant, reachable
from hoststep._ir.interpreter import work_out
from hoststep._kernels import Rule
from hoststep._kernels.tracing.paths import is_branch
from tests.optim.catalogue import assert_near, over


def traced(function, states=(), ndim=2, **options):
    rule = Rule(function, dict(states))
    defaults = {name: parameter.default for name, parameter in rule.parameters.items()}
    return rule.trace(defaults | options, ndim, F32)[0]


def on_path(roots, numbers):
    """The values that are needed with these numbers."""
    seen, left = set(), list(roots)
    while left:
        if (value := left.pop()) not in seen:
            seen.add(value)
            if is_branch(value):
                taken = work_out(value.args[0].args[0].attr, numbers) == 1
                left.append(value.args[1 if taken else 2])
            else:
                left += value.args
    return seen


def calls_on_path(trace, numbers):
    calls = (value for value in on_path(trace.roots, numbers) if value.op == "torch_call")
    return sorted(value.attr.function.__name__ for value in calls)


@torch_call
def first(values):
    return values


@torch_call
def second(values):
    return values


@torch_call(results=2)
def remembering(values, memory):
    return values if memory is None else values + memory.sum(), values.flatten()[:1].clone()


class TestTotal:
    def test_a_call_has_one_key_in_every_trace_and_two_calls_have_two(self):
        def size(values):
            return total(values.square())

        def rule(weight, grad, state, *, flag=False):
            early = size(weight) if flag else 1.0
            return weight - grad / size(grad) * early / sum(size(grad) for _ in range(2))

        keys = [
            [value.attr for value in traced(rule, ndim=ndim, flag=flag).totals]
            for ndim, flag in [(1, False), (2, False), (2, True)]
        ]
        assert keys[0] == keys[1] == keys[2][1:] and len(set(keys[2])) == 4

    def test_a_weight_that_does_not_read_it_still_adds_to_it(self):
        def rule(weight, grad, state):
            size = total(grad.abs())
            return weight - grad / size if weight.dim() == 2 else weight - grad

        assert len(traced(rule, ndim=1).totals) == 1

    def test_a_path_that_skips_it_adds_zero_and_it_stays_one_value(self):
        def rule(weight, grad, state, *, lr=0.1):
            if lr > 1:
                return weight
            size = total(grad * 2 if state.step > 3 else grad)
            return weight - grad / size if state.step > 3 else weight * size

        trace = traced(rule)
        (value,) = trace.totals
        assert reachable([trace.weight], "total") == (value,)
        needed = on_path(value.args, {"lr": 2.0, "state.step": 0.0})
        assert constant(0, F64) in needed and not any(x.op == "tensor_sum" for x in needed)

    def test_totals_nest_and_count(self):
        def rule(weight, grad, state):
            return weight - total((grad - total(grad) / total(weight.numel())).abs()) / total(1)

        *inner, outer, count = traced(rule).totals
        assert reachable(outer.args, "total") == tuple(inner)
        assert count.args == (constant(1, F64),)
        assert_near(rule(torch.zeros(2), torch.tensor([1.0, 4.0]), None), [-3, -3])


def test_state_for_the_optimizer_is_not_rounded_to_fp32():
    def rule(weight, grad, state):
        state.all = state.own = total(grad)
        return weight

    trace = traced(rule, {"all": State(per="optimizer"), "own": State(per="tensor")})
    assert trace.states == {"all": trace.totals[0], "own": trace.totals[0].to(F32).to(F64)}


class TestCalls:
    def test_two_with_equal_arguments_are_two_values(self):
        trace = traced(lambda w, g, s: w + first(g) * first(g) + sum(first(g) for _ in range(2)))
        assert len(reachable(trace.roots, "torch_call")) == 4

    @over("step", 0.0, 1.0, 2.0, 3.0)
    def test_each_runs_once_and_only_on_its_path(self, step):
        def rule(weight, grad, state):
            made = state.kept = first(grad * 2 if state.step > 2 else grad)
            if state.step > 2:
                return second(made) * 2 if state.step > 3 else made * 2
            return torch.where(weight == 1.0, weight, made) * 2

        found = calls_on_path(traced(rule, {"kept": State()}), {"state.step": step})
        assert found == ["first", "second"][: 1 + (step == 3)]

    @over("step", 0.0, 1.0, 2.0)
    def test_a_loop_may_reach_them_in_either_order(self, step):
        def rule(weight, grad, state):
            for turn in (1, 2):
                grad = second(first(grad) if state.step == turn else grad)
            return grad

        found = calls_on_path(traced(rule), {"state.step": step})
        assert found == ["first"] * (step < 2) + ["second"] * 2

    def test_opaque_state_is_its_old_value_or_a_result(self):
        def rule(weight, grad, state):
            if state.step % 2:
                grad, state.memory = remembering(grad, state.memory)
            return weight - grad

        trace = traced(rule, {"memory": State(opaque=True)})
        _, new, old = trace.states["memory"].args
        assert (new.op, new.attr, old.op, old.attr) == ("result", 1, "opaque", "memory")
        assert new.args[0].args[1] is old and new.args[0].attr.results == 2
        state = SimpleNamespace(step=1, memory=torch.tensor([5.0]))
        assert_near(rule(torch.zeros(2), torch.ones(2), state), [-6, -6])

    @pytest.mark.parametrize(
        "rule",
        [
            lambda w, g, s: w - s.memory,
            lambda w, g, s: w - s.memory.sum(),
            lambda w, g, s: w * s.memory.shape[0],
            lambda w, g, s: s.memory,
            lambda w, g, s: setattr(s, "memory", g) or w,
            lambda w, g, s: setattr(s, "memory", first(g)) or s.memory.mul_(2),
        ],
    )
    def test_opaque_state_takes_no_arithmetic(self, rule):
        with pytest.raises(TypeError, match=r"state\.memory is opaque.*inside the call"):
            traced(rule, {"memory": State(opaque=True)})

    def test_masks_and_named_tuples_arrive_as_themselves(self):
        Pair = namedtuple("Pair", "mask values")
        pick = torch_call(lambda pair: pair.values.masked_fill(pair.mask, 0))
        (call,) = reachable(traced(lambda w, g, s: pick(Pair(g > 0, w))).roots, "torch_call")
        assert call.attr([torch.tensor([1.0, 0.0]), torch.ones(2)]).tolist() == [0, 1]

    def test_a_batched_call_gets_a_batch_of_one_on_plain_tensors(self):
        @torch_call(batched=True, results=2)
        def gram(matrices, scale, memory):
            assert matrices.shape == (1, 2, 3) and scale == 2
            return torch.bmm(matrices, matrices.mT) * scale, memory

        product, memory = gram(torch.ones(2, 3), 2, memory=None)
        assert product.tolist() == [[6, 6], [6, 6]] and memory is None


def test_declarations_that_make_no_sense():
    for arguments in {"per": "row"}, {"init": 1.0}, {"nonnegative": True}:
        with pytest.raises(ValueError, match="opaque state starts as None"):
            State(opaque=True, **arguments)
    with pytest.raises(ValueError, match="results=0"):
        hoststep.torch_call(results=0)
    with pytest.raises(TypeError, match="by name"):
        hoststep.torch_call(2)
