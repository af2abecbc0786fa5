import math

import pytest
import torch

from tests.engines.training import (
    BF16,
    INT8,
    assert_close,
    assert_equal,
    build,
    loss_on,
    make_model,
    snapshot,
)

accelerate = pytest.importorskip("accelerate")


def _prepare(library=None, dtype=torch.float32, precision="no", scaler=None, **options):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(
        cpu=True, gradient_accumulation_steps=2, mixed_precision=precision
    )
    if scaler:  # Accelerate makes one only for an accelerator.
        accelerator.scaler = scaler
    model = make_model(dtype)
    optimizer = build("AdamW", model.parameters(), library, **options)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=10)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


@pytest.fixture(autouse=True)
def _leave_no_state():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def _train(run, batches, factor=1.0, clip=True):
    accelerator, model, optimizer, scheduler = run
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(loss_on(model, batch, 0) * factor)
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return snapshot(optimizer)


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_matches_torch_with_schedule_accumulation_and_clipping(precision):
    ours, theirs = (
        _train(_prepare(library, precision=precision), range(8)) for library in (None, torch.optim)
    )
    assert ours["0.step"] == 4
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-6 if precision == "no" else 1e-3)


@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.float32, None), (BF16, INT8)])
def test_resumes_bitwise(tmp_path, dtype, state_dtype):
    straight = _prepare(dtype=dtype, state_dtype=state_dtype)
    _train(straight, range(4))
    straight[0].save_state(tmp_path)
    expected = _train(straight, range(4, 8))
    resumed = _prepare(dtype=dtype, state_dtype=state_dtype)
    resumed[0].load_state(tmp_path)
    assert_equal(_train(resumed, range(4, 8)), expected)


def test_sees_a_step_that_the_scaler_skipped():
    outcomes = []
    for library in (None, torch.optim):
        run = _prepare(library, scaler=torch.amp.GradScaler("cpu", init_scale=1024.0))
        accelerator, _, optimizer, scheduler = run
        before, rates = _train(run, range(2), clip=False), scheduler.get_last_lr()
        assert not optimizer.step_was_skipped
        assert_equal(_train(run, range(2), math.inf, clip=False), before)
        assert optimizer.step_was_skipped
        assert (scheduler.get_last_lr(), accelerator.scaler.get_scale()) == (rates, 512)
        outcomes.append(_train(run, range(2, 4), clip=False))
    assert_close(*outcomes)


def test_the_norm_and_the_master_weights_are_behind_the_wrapper():
    accelerator, model, wrapper, _ = _prepare(dtype=BF16, max_grad_norm=0.5)
    accelerator.backward(loss_on(model, 0, 0))
    norm = torch.cat([p.grad.flatten() for p in model.parameters()]).float().norm()
    wrapper.step()
    torch.testing.assert_close(wrapper.optimizer.grad_norm, norm)
    for master, weight in zip(wrapper.optimizer.master_weights(), model.parameters(), strict=True):
        torch.testing.assert_close(master, weight.detach().float(), rtol=2**-8, atol=0)
        assert not torch.equal(master, weight.float())


def test_preparing_a_resumed_optimizer_leaves_its_state_on_the_host():
    """The meta device stands for the GPU that Accelerate would move it to."""
    run = _prepare(offload=True, state_dtype=INT8)
    before, optimizer = _train(run, range(2)), run[2].optimizer
    accelerate.state.PartialState().device = run[0].state.device = torch.device("meta")
    assert_equal(snapshot(run[0].prepare_optimizer(optimizer)), before)
    assert type(accelerate.optimizer.AcceleratedOptimizer(optimizer).state_dict()["state"]) is dict
