"""DistributedDataParallel and ZeroRedundancyOptimizer."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import hoststep
from tests.engines.training import (
    BF16,
    INT8,
    OPTIMIZERS,
    assert_close,
    assert_equal,
    assert_same_on_all_ranks,
    build,
    loss_on,
    make_model,
    snapshot,
    train,
    usual_options,
    whole,
)

NOISY = {"rounding": "stochastic", "state_dtype": INT8}


def _build(name, zero, dtype, options):
    model = DistributedDataParallel(make_model(dtype), gradient_as_bucket_view=True)
    torch.manual_seed(dist.get_rank())  # Rounding must not draw on torch's generator.
    if zero:
        kind, options = getattr(hoststep, name), usual_options(name) | options
        return model, ZeroRedundancyOptimizer(model.parameters(), kind, **options)
    return model, build(name, model.parameters(), **options)


def _weights(model):
    return list(map(whole, model.parameters()))


def _trains_as_one_process(name, zero):
    model, optimizer = _build(name, zero, torch.float32, {})
    reference = make_model()
    single = build(name, reference.parameters(), torch.optim)
    schedulers = [torch.optim.lr_scheduler.StepLR(o, 1, 0.5) for o in (optimizer, single)]
    for step in range(4):
        train(model, optimizer, [step])
        ((loss_on(reference, step, 0) + loss_on(reference, step, 1)) / 2).backward()
        single.step()
        single.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
    assert_close(_weights(model), _weights(reference))


@pytest.mark.parametrize("zero", [False, True], ids=["ddp", "zero"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_matches_one_process(ranks, name, zero):
    ranks.run(2, _trains_as_one_process, name, zero)


def _replicas_agree(name, zero):
    outcomes = []
    for seed in (0, 1):
        clipping = {} if zero else {"max_grad_norm": 0.5}
        model, optimizer = _build(name, zero, BF16, NOISY | clipping | {"seed": seed})
        train(model, optimizer, range(6))
        assert_same_on_all_ranks(_weights(model) if zero else snapshot(optimizer))
        outcomes.append(_weights(model)[0])
    assert not torch.equal(*outcomes)


@pytest.mark.parametrize("zero", [False, True], ids=["ddp", "zero"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_replicas_stay_identical_under_stochastic_rounding(ranks, name, zero):
    ranks.run(2, _replicas_agree, name, zero)


def _zero_resumes(options):
    model, optimizer = _build("AdamW", True, BF16, options)
    train(model, optimizer, range(3))
    for rank in range(2):
        optimizer.consolidate_state_dict(to=rank)
        if rank == dist.get_rank():
            saved = copy.deepcopy(optimizer.state_dict())
    resumed_model, resumed = _build("AdamW", True, BF16, options)
    resumed_model.load_state_dict(model.state_dict())
    resumed.load_state_dict(saved)
    train(model, optimizer, range(3, 5))
    train(resumed_model, resumed, range(3, 5))
    assert_equal(_weights(resumed_model), _weights(model))


@pytest.mark.parametrize("options", [{}, NOISY], ids=["compensated", "stochastic-int8"])
def test_zero_resumes_bitwise(ranks, options):
    ranks.run(2, _zero_resumes, options)


@hoststep.optimizer()
def Normalized(weight, grad, state, *, lr=0.1):
    return weight - lr * grad / hoststep.total(grad.square()).sqrt()


@hoststep.optimizer()
def Langevin(weight, grad, state, *, lr=0.1):
    return weight - lr * (grad + torch.randn_like(grad))


def _zero_refuses_rules():
    for kind, reason in (
        (Normalized, "take its sums over a part"),
        (Langevin, "draw the same"),
        (hoststep.AdamWScheduleFree, "change weights in train"),
    ):
        model = DistributedDataParallel(make_model())
        with pytest.raises(ValueError, match=f"{kind.__name__} would {reason}"):
            train(model, ZeroRedundancyOptimizer(model.parameters(), kind), [0])


def test_zero_refuses_a_rule_that_needs_all_weights(ranks):
    ranks.run(2, _zero_refuses_rules)


def _zero_refuses(option, value):
    with pytest.raises(ValueError, match=f"ZeroRedundancyOptimizer.*{option}"):
        train(*_build("AdamW", True, torch.float32, {option: value}), [0])


@pytest.mark.parametrize(
    ("option", "value"),
    [("max_grad_norm", 1.0), ("skip_nonfinite", True), ("undo", True), ("ema_decay", 0.5)],
)
def test_zero_refuses_what_would_see_only_one_ranks_parameters(ranks, option, value):
    ranks.run(2, _zero_refuses, option, value)
