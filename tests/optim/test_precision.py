"""16-bit weights, narrow state, clipping, loss scaling and rollback."""

import math

import pytest
import torch

import hoststep
from tests.formats.codec import every_value, spacing
from tests.optim.catalogue import (
    ADAGRAD,
    ADAM,
    ADAMW,
    BF16,
    C64,
    F16,
    F32,
    F64,
    INT8,
    LAMB,
    LION,
    SGD,
    assert_follows,
    assert_near,
    bits,
    copies,
    every_dtype,
    every_format,
    every_half,
    every_kind,
    every_narrow_state,
    give_gradients,
    master,
    moments_of,
    over,
    parameters,
    random_weights,
    refused,
    set_grad,
    snapshot,
    through_a_file,
    train,
    weight,
)
from tests.optim.formulas import Model


def repeat(optimizer, steps):
    for _ in range(steps):
        optimizer.step()
    return optimizer


class TestSixteenBitWeights:
    @every_kind
    @every_half
    @over("rounding", "compensated", "stochastic")
    def test_small_updates_add_up(self, kind, dtype, rounding):
        param = weight(torch.ones(4096), 0.1 if kind is SGD else 1, dtype)
        lr = 1e-3 if kind is ADAGRAD else 1e-4
        model = Model(kind, param[:1], lr=lr)
        for _ in range(1000):
            model.step(param.grad[:1])
        repeat(kind([param], lr=lr, rounding=rounding), 1000)
        assert abs(param.double().mean() - model.weight) < 0.004
        if kind in (ADAM, ADAMW, LION):
            assert abs(param.double().mean() - 0.9) < 0.004

    @every_half
    def test_with_nearest_rounding_they_vanish(self, dtype):
        param = weight(torch.ones(64), 1, dtype)
        repeat(ADAM([param], lr=1e-4, rounding="nearest"), 50)
        assert (param == 1).all()

    @every_kind
    def test_bf16_and_its_residual_are_an_exact_fp32_master(self, kind):
        narrow = random_weights(BF16)
        wide = [weight(param.detach().float()) for param in narrow]
        ours, full = kind(narrow, weight_decay=0.1), kind(wide, weight_decay=0.1)
        for seed in range(10):
            train(ours, [seed])
            for param, other in zip(wide, narrow, strict=True):
                param.grad = other.grad.float()
            full.step()
        assert bits(ours.master_weights()) == bits(wide)
        for param, exact in zip(narrow, wide, strict=True):
            assert ((param - exact).abs() <= (exact.bfloat16() - exact).abs()).all()

    @every_kind
    def test_fp16_and_its_residual_follow_an_fp32_master(self, kind):
        (narrow,) = random_weights(F16, [(1000,)])
        wide = weight(narrow.detach().float())
        ours, full = kind([narrow], lr=1e-3), kind([wide], lr=1e-3)
        for seed in range(10):
            train(ours, [seed])
            wide.grad = narrow.grad.float()
            full.step()
        torch.testing.assert_close(master(ours), wide.detach(), rtol=2e-7, atol=1e-10)
        assert bits(narrow) == bits(master(ours).half())

    @pytest.mark.parametrize(
        ("dtype", "rounding", "gaps"),
        [(BF16, "compensated", [1, 2]), (BF16, "nearest", [0, 2]), (F16, "nearest", [0, 2])],
    )
    def test_ties(self, dtype, rounding, gaps):
        gap = torch.finfo(dtype).eps
        param = weight([1, 1 + gap, -1, -1 - gap], [-1, -1, 1, 1], dtype)
        SGD([param], lr=gap / 2, rounding=rounding).step()
        assert param.tolist() == [sign * (1 + n * gap) for sign in (1, -1) for n in gaps]

    @every_half
    @pytest.mark.parametrize(
        ("rounding", "extra"), [("compensated", 2), ("stochastic", 0), ("nearest", 0)]
    )
    def test_bytes_kept_for_a_weight(self, dtype, rounding, extra):
        param = weight(torch.ones(1000), 1, dtype)
        state = repeat(ADAM([param], rounding=rounding), 1).state[param]
        assert state["exp_avg"].dtype is state["exp_avg_sq"].dtype is F32
        assert sum(v.nbytes for v in state.values() if torch.is_tensor(v)) == 4 + 1000 * (8 + extra)

    @every_kind
    @every_half
    @over("rounding", "compensated", "nearest")
    def test_weights_changed_from_outside(self, kind, dtype, rounding):
        # Unequal weights leave residuals of both signs.
        param = weight(torch.linspace(1, 2, 200), 1, dtype)
        model, optimizer = Model(kind, param), kind([param], rounding=rounding)
        optimizer.step()
        model.step(param.grad)
        for value in (5.0, 0.0, -0.0):
            param.data.fill_(value)
            model.weight.fill_(value)
            optimizer.step()
            assert_near(param, model.step(param.grad).weight, torch.finfo(dtype).eps)
            if kind is ADAM:
                assert_near(param, value - 0.1, torch.finfo(dtype).eps)

    @every_half
    def test_a_stale_residual_moves_any_weight_by_half_a_unit_at_most(self, dtype):
        every = every_value(dtype)
        finite = every[every.isfinite()]
        param = weight(finite, 0, dtype)
        optimizer = repeat(LION([param]), 1)
        for residual in (-32768, -32767, -16385, -1, 1, 16385, 32767):
            optimizer.state[param]["weight_residual"].fill_(residual)
            moved = (master(optimizer).double() - finite.double()).abs()
            assert master(optimizer).isfinite().all() and moved.any()
            assert (moved <= spacing(finite) / 2).all()
            optimizer.step()
            assert torch.equal(param, finite)

    @every_format
    def test_master_weights_are_copies_in_parameter_order(self, dtype, options):
        first, second = weight([1.0], 1, dtype), weight([[2.0, 3.0]], None, dtype)
        optimizer = ADAM([{"params": [second]}, {"params": [first]}], lr=0.25, **options)
        assert bits(optimizer.master_weights()) == bits([second.float(), first.float()])
        assert not optimizer.state
        before = snapshot(repeat(optimizer, 1))
        for full, expected in zip(optimizer.master_weights(), ([[2, 3]], 0.75), strict=True):
            assert_near(full, expected)
            assert full.dtype is F32 and not full.requires_grad
            full.zero_()
        assert snapshot(optimizer) == before

    @every_kind
    @pytest.mark.parametrize(("dtype", "grad_dtype"), [(BF16, F32), (F32, F16), (F32, F64)])
    def test_a_gradient_of_another_dtype(self, kind, dtype, grad_dtype):
        (param,) = random_weights(dtype, [(100,)])
        model, optimizer = Model(kind, param), kind([param])
        for step in range(3):
            param.grad = torch.randn(100).to(dtype)
            if step != 1:
                param.grad.data = torch.randn(100).to(grad_dtype)
            optimizer.step()
            model.step(param.grad)
        assert_follows(optimizer, [model])

    @every_kind
    @every_half
    def test_loading_keeps_the_dtypes_and_bits_of_state(self, kind, dtype):
        param = weight(torch.ones(5), 1, dtype)
        optimizer = repeat(kind([param]), 1)
        optimizer.state[param][kind.moments[0]].fill_(1.001)
        optimizer.state[param]["weight_residual"].fill_(12345)
        resumed = kind(copies([param]))
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        assert snapshot(resumed) == snapshot(optimizer)


def round_ones(dtype=BF16, count=1, size=50_000, steps=1, fraction=0.5, **options):
    """Which weights fell, for each tensor and step, when all were a `fraction` of a gap below 2."""
    params = [weight(torch.ones(size), 1, dtype) for _ in range(count)]
    optimizer = LION(params, lr=fraction * torch.finfo(dtype).eps, rounding="stochastic", **options)
    fell = []
    for _ in range(steps):
        for param in params:
            param.data.fill_(2)
        optimizer.step()
        for param in params:
            assert ((param == 2) | (param == 2 - torch.finfo(dtype).eps)).all()
            fell.append((param < 2).double())
    return fell


def assert_independent(samples):
    correlations = torch.stack(samples).corrcoef() - torch.eye(len(samples))
    assert correlations.abs().max() < 5 / len(samples[0]) ** 0.5


class TestStochasticRounding:
    @every_half
    @over("fraction", 1 / 512, 0.25, 0.5, 0.875)
    def test_it_is_unbiased(self, dtype, fraction):
        fell = torch.cat(round_ones(dtype, steps=8, fraction=fraction))
        assert abs(fell.mean() - fraction) < 5 * math.sqrt(fraction * (1 - fraction) / len(fell))

    def test_each_element_is_unbiased_over_time(self):
        share = torch.stack(round_ones(size=256, steps=1000, fraction=0.25)).mean(0)
        assert (share - 0.25).abs().max() < 5 * math.sqrt(0.25 * 0.75 / 1000)

    def test_tensors_steps_seeds_and_neighbours_get_different_noise(self):
        samples = round_ones(count=3, steps=3)
        samples += [round_ones(seed=seed)[0] for seed in (1, 2**32, -1)]
        samples += [samples[0].roll(shift) for shift in (1, 2, 16, 128, 4096)]
        assert_independent(samples)

    def test_a_weight_and_its_moments_get_different_noise(self):
        param = weight(torch.ones(50_000), 1, BF16)

        @hoststep.optimizer(a=hoststep.State(), b=hoststep.State(), c=hoststep.State())
        def Triplets(weight, grad, state):
            state.a = state.b = state.c = 0.1 * grad
            return weight - 0.1 * grad

        state = repeat(Triplets([param], rounding="stochastic", state_dtype=BF16), 1).state[param]
        stored = [param.detach(), state["a"], state["b"], state["c"]]
        assert_independent([(values == values.max()).double() for values in stored])

    def test_tensors_that_join_later_get_noise_of_their_own(self):
        params = [weight(torch.ones(50_000), 1, BF16) for _ in range(3)]
        optimizer = repeat(LION(params[:1], rounding="stochastic"), 1)
        optimizer.param_groups[0]["params"].insert(0, params[1])
        optimizer.add_param_group({"params": params[2:]})
        params[0].grad = None
        optimizer.step()
        assert_independent([param.detach().double() for param in params])

    @every_kind
    @every_narrow_state
    def test_replicas_agree_whatever_else_differs(self, kind, state_dtype, monkeypatch):
        shapes, options = (
            [(300, 200), (77,)],
            {"rounding": "stochastic", "state_dtype": state_dtype},
        )
        first = train(kind(random_weights(BF16, shapes), **options), range(3))
        monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "3")
        torch.manual_seed(99)
        params = random_weights(BF16, shapes)
        params[1].data = torch.cat([params[1][:3], params[1]]).detach()[3:]
        second = kind(params, **options)
        for seed in range(3):
            give_gradients(params, seed)
            params[0].grad = params[0].grad.T.contiguous().T
            second.step()
            second.param_groups[0]["params"].reverse()
        second.param_groups[0]["params"].reverse()
        assert snapshot(second) == snapshot(first)

    def test_torchs_generator_is_left_alone(self):
        before = torch.get_rng_state()
        round_ones(state_dtype=INT8)
        assert torch.equal(torch.get_rng_state(), before)

    @every_half
    def test_a_weight_that_does_not_move_is_not_jittered(self, dtype):
        (param,) = random_weights(dtype, [(5000,)])
        set_grad(param, 0)
        before = bits(param)
        repeat(LION([param], rounding="stochastic"), 50)
        assert bits(param) == before


class TestNarrowState:
    @every_kind
    @every_narrow_state
    def test_it_follows_the_formula_at_any_length(self, kind, state_dtype):
        params = random_weights(F32, [(n,) for n in (0, 1, 7, 127, 128, 129, 1025, 70_001)] + [()])
        starts = copies(params)
        models = [Model(kind, param, lr=0.01) for param in params]
        optimizer = kind(params, lr=0.01, state_dtype=state_dtype)
        for seed in range(8):
            train(optimizer, [seed])
            for model, param in zip(models, params, strict=True):
                model.step(param.grad)
        bound = {BF16: 0.02, INT8: 0.1}[state_dtype] * (2 if kind is LION else 1)
        for index, (param, start, model) in enumerate(zip(params, starts, models, strict=True)):
            # A lone weight may end where it began, and a sign that flips costs Lion two steps.
            slack = 0.04 if kind is LION else 1e-4
            assert (param - model.weight).norm() <= bound * (model.weight - start).norm() + slack
            for name, moment in moments_of(optimizer, index).items():
                assert (moment - model.moments[name]).norm() <= bound * model.moments[name].norm()

    @every_kind
    @every_narrow_state
    def test_a_step_is_the_formula_on_the_decoded_state(self, kind, state_dtype):
        (param,) = random_weights(F32, [(1000,)])
        optimizer = train(kind([param], state_dtype=state_dtype), range(3))
        model = Model(kind, param)
        model.count, model.moments = 3, {k: v.double() for k, v in moments_of(optimizer).items()}
        train(optimizer, [3])
        assert_near(param, model.step(param.grad).weight)

    @over("kind", ADAMW, LAMB, ADAGRAD)
    @every_narrow_state
    def test_a_slow_second_moment_does_not_freeze(self, kind, state_dtype):
        """One element of each block keeps its scale steady, so the others' codes must move."""
        param = weight(torch.ones(16, 128), 0.5)
        param.grad[:, 0] = 1
        optimizer, name = kind([param], lr=0.0, state_dtype=state_dtype), kind.moments[-1]
        model = Model(kind, param[0, 0], lr=0.0)
        for size in (0.5, 0.125, 0.75):
            param.grad[:, 1:] = size
            for _ in range(1500):
                optimizer.step()
                model.step(param.grad[0, 1])
            ratio = moments_of(optimizer)[name][:, 1:].mean() / model.moments[name]
            assert abs(ratio - 1) < 0.03

    @over("kind", ADAMW, ADAGRAD)
    @every_narrow_state
    @over("outlier", 1e2, 1e3, 1e4, 1e5, 1e8, 1e15)
    def test_an_outlier_does_not_make_its_neighbours_explode(self, kind, state_dtype, outlier):
        param = weight(torch.zeros(64, 128), 1)
        param.grad[:, 5] = outlier
        optimizer = kind([param], lr=1.0, state_dtype=state_dtype)
        for step in range(60):
            before = param.detach().clone()
            optimizer.step()
            # With fp32 state no update here is above 1.
            assert (param - before).abs().max() < 3
            if step == 20:
                param.grad.fill_(1e-6)

    @every_narrow_state
    def test_an_outlier_leaves_the_rest_of_the_tensor_learning(self, state_dtype):
        param = weight(torch.zeros(1024), 1)
        param.grad[0] = 1e6
        repeat(ADAMW([param], state_dtype=state_dtype), 10)
        assert_near(param[128:], -1.0, 0.02)
        assert (param[:128] < 0).all()

    @every_narrow_state
    @over("bad", math.inf, math.nan)
    def test_a_gradient_that_is_not_finite_spoils_its_own_weight_alone(self, state_dtype, bad):
        param = weight(torch.ones(300), 1)
        param.grad[7] = bad
        optimizer = repeat(ADAMW([param], state_dtype=state_dtype), 1)
        param.grad.fill_(1)
        optimizer.step()
        assert param[7].isnan()
        assert_near(param[torch.arange(300) != 7], 0.8, 0.002)

    @every_kind
    @every_narrow_state
    def test_it_fits_a_regression_as_well_as_fp32_state(self, kind, state_dtype):
        inputs = torch.randn(256, 200) * torch.logspace(-1, 0, 200)
        wanted = inputs @ torch.randn(200) + torch.randn(256)

        def fit(state_dtype):
            # One step's loss swings by 8% under Lamb, so this averages over steps and over noise.
            params, losses = [weight(torch.zeros(200)) for _ in range(8)], []
            optimizer = kind(params, lr=0.3 if kind is ADAGRAD else 0.03, state_dtype=state_dtype)
            for _ in range(200):
                errors = torch.stack(params).detach() @ inputs.T - wanted
                for param, grad in zip(params, errors @ inputs / 256, strict=True):
                    param.grad = grad
                optimizer.step()
                losses.append(errors.square().mean())
            return sum(losses[-20:]) / 20

        assert fit(state_dtype) < 1.1 * fit(F32) < 0.2 * wanted.square().mean()

    @pytest.mark.parametrize(("state_dtype", "most"), [(INT8, 2.25), (BF16, 4.01)])
    def test_bytes_of_adamw_state(self, state_dtype, most):
        param = weight(torch.ones(33, 129), 1)
        state = repeat(ADAMW([param], state_dtype=state_dtype), 1).state[param]
        stored = [v.untyped_storage().nbytes() for v in state.values() if torch.is_tensor(v)]
        assert 2 <= sum(stored) / param.numel() <= most

    @every_narrow_state
    def test_adagrads_initial_value_is_encoded(self, state_dtype):
        param = weight(torch.ones(200), 1)
        repeat(ADAGRAD([param], initial_accumulator_value=3.0, state_dtype=state_dtype), 1)
        assert_near(param, 0.95)

    def test_each_group_has_its_own_format(self):
        params = [weight(torch.ones(9), 1, BF16) for _ in range(3)]
        choices = [{}, {"state_dtype": INT8}, {"rounding": "nearest", "maximize": True}]
        groups = [{"params": [p], **choice} for p, choice in zip(params, choices, strict=True)]
        optimizer = repeat(ADAM(groups), 1)
        assert ["exp_avg" in optimizer.state[p] for p in params] == [True, False, True]
        assert ["weight_residual" in optimizer.state[p] for p in params] == [True, True, False]
        assert_near(torch.stack(optimizer.master_weights()), [[0.9], [0.9], [1.1015625]])


def three_and_four(kind, dtype=F32, scale=1.0, **options):
    """Gradients of norm 5 times `scale`, in two groups."""
    params = [weight([1.0], size * scale, dtype) for size in (3, 4)]
    return kind([{"params": [param]} for param in params], **options)


def after_one_step(kind, *grads):
    return [Model(kind, torch.ones(1)).step(torch.tensor([grad], dtype=F64)) for grad in grads]


class TestClipping:
    @every_kind
    @every_dtype
    def test_one_norm_over_all_groups(self, kind, dtype):
        optimizer = three_and_four(kind, dtype, max_grad_norm=1)
        assert optimizer.grad_norm is None
        optimizer.step()
        assert bits(optimizer.grad_norm) == bits(torch.tensor(5.0))
        assert_follows(optimizer, after_one_step(kind, 0.6, 0.8))
        assert [param.grad.item() for param in parameters(optimizer)] == [3, 4]
        if kind is ADAM:
            assert_near(torch.cat([s["exp_avg"] for s in optimizer.state.values()]), [0.06, 0.08])

    @every_kind
    @over("limit", 0.5, 1e3, math.inf)
    def test_it_is_clip_grad_norm(self, kind, limit):
        params = random_weights(F32, [(), (0,), (70_001,), (9, 9)]) + random_weights(C64, [(5,)])
        frozen, others = weight([1.0]), copies(params)
        ours = kind([*params, frozen], max_grad_norm=limit, weight_decay=0.1)
        models = [Model(kind, param, weight_decay=0.1) for param in (*params, frozen)]
        for seed in range(3):
            give_gradients(params, seed)
            give_gradients(others, seed)
            ours.step()
            assert_near(ours.grad_norm, torch.nn.utils.clip_grad_norm_(others, limit))
            for model, other in zip(models, others, strict=False):
                model.step(other.grad)
        assert_follows(ours, models, 1e-3)  # Where decay cancels a gradient, errors grow.

    @every_kind
    def test_below_the_limit_it_changes_no_bit(self, kind):
        clipped = train(kind(random_weights(), max_grad_norm=1e3, skip_nonfinite=True), range(3))
        plain = train(kind(random_weights()), range(3))
        assert snapshot(clipped) == snapshot(plain)
        assert plain.grad_norm is None and plain.step_skipped is False

    @pytest.mark.parametrize(
        ("dtype", "size"), [(F16, 6e4), (BF16, 3e38), (F32, 1e20), (F32, 3e38), (F64, 1e300)]
    )
    @over("limit", 1.0, 1e-4)
    def test_the_norm_of_finite_gradients_does_not_overflow(self, dtype, size, limit):
        param = weight(torch.ones(10_000), size, dtype)
        optimizer = repeat(ADAM([param], max_grad_norm=limit, skip_nonfinite=True), 1)
        assert not optimizer.step_skipped
        assert_near(optimizer.grad_norm.double() / param.grad[0].item(), 100.0)
        assert_near(optimizer.state[param]["exp_avg"] * 1000 / limit, 1.0, 1e-5)

    @pytest.mark.parametrize(("dtype", "size"), [(F16, 6e-8), (F32, 1e-30)])
    def test_the_norm_of_tiny_gradients_does_not_vanish(self, dtype, size):
        param = weight(torch.ones(100), size, dtype)
        optimizer = repeat(ADAM([param], max_grad_norm=1), 1)
        assert_near(optimizer.grad_norm.double() / param.grad[0].item(), 10.0)

    def test_a_sparse_gradient_is_summed_before_its_norm(self):
        table = weight(torch.ones(3, 1))
        rows, values = [[1, 1, 2]], [[1.0], [2.0], [4.0]]
        table.grad = torch.sparse_coo_tensor(rows, values, (3, 1), check_invariants=True)
        optimizer = repeat(ADAGRAD([table], max_grad_norm=1), 1)
        assert optimizer.grad_norm == 5
        assert_near(optimizer.state[table]["sum"], [[0], [0.36], [0.64]])

    def test_the_limit_can_be_changed_between_steps(self):
        param = weight([1.0], 5)
        optimizer = SGD([param], lr=1.0, momentum=0)
        for limit, expected in [(None, -4), (2, -6), (1, -7), (None, -12)]:
            optimizer.param_groups[0]["max_grad_norm"] = limit
            optimizer.step()
            assert_near(param, expected)
            assert optimizer.grad_norm == (limit and 5)

    @over("bad", math.inf, math.nan)
    def test_without_skipping_a_bad_norm_spreads_as_in_torch(self, bad):
        ours, theirs = weight([1.0, 1.0], [bad, 1]), weight([1.0, 1.0], [bad, 1])
        optimizer = repeat(ADAM([ours], max_grad_norm=1), 1)
        torch.nn.utils.clip_grad_norm_([theirs], 1)
        ADAM.in_torch([theirs]).step()
        torch.testing.assert_close(ours, theirs, equal_nan=True)
        assert not optimizer.step_skipped

    @every_kind
    @every_dtype
    def test_a_gradient_that_is_not_finite_skips_the_whole_step(self, kind, dtype):
        def build():
            small, large = random_weights(dtype, [(3,), (70_001,)])
            return kind([{"params": [small]}, {"params": [large]}], skip_nonfinite=True)

        optimizer = build()
        for seed, (bad, place) in enumerate([(math.inf, -1), (math.nan, 0), (-math.inf, 40_000)]):
            before = snapshot(optimizer)
            give_gradients(parameters(optimizer), seed)
            parameters(optimizer)[1].grad[place] = bad
            optimizer.step()
            assert optimizer.step_skipped is True and not optimizer.grad_norm.isfinite()
            assert snapshot(optimizer) == before
            assert train(optimizer, [seed]).step_skipped is False
        assert snapshot(optimizer) == snapshot(train(build(), range(3)))


def scaled_backward(scaler, param, grad):
    param.grad = None
    scaler.scale((param.float() * grad).sum()).backward()


class TestLossScaling:
    @every_kind
    @every_dtype
    @over("scale", 1024, torch.tensor(0.25))
    def test_gradients_are_unscaled_before_they_are_clipped(self, kind, dtype, scale):
        plain = three_and_four(kind, dtype, scale)
        clipped = three_and_four(kind, dtype, scale, max_grad_norm=1)
        plain.step(loss_scale=scale)
        clipped.step(loss_scale=scale)
        assert_follows(plain, after_one_step(kind, 3, 4))
        assert_follows(clipped, after_one_step(kind, 0.6, 0.8))
        assert clipped.grad_norm == 5

    def test_fp16_gradients_are_unscaled_in_fp32(self):
        param = weight([1.0], 2**-10, F16)
        optimizer = ADAM([param])
        optimizer.step(loss_scale=2.0**30)
        assert_near(optimizer.state[param]["exp_avg"] * 2.0**40, 0.1)

    @every_kind
    @pytest.mark.parametrize(
        ("dtype", "unscale", "options"),
        [
            (F32, False, {}),
            (F32, True, {}),
            (F16, False, {}),
            (F16, False, {"max_grad_norm": 2.0}),
            (F32, False, {"undo": True}),
            (F32, True, {"undo": True}),
        ],
        ids=str,
    )
    def test_grad_scaler(self, kind, dtype, unscale, options):
        param = weight([1.0], None, dtype)
        optimizer, scaler = kind([param], **options), torch.amp.GradScaler("cpu", init_scale=1024)

        def step(grad):
            scaled_backward(scaler, param, grad)
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

        step(1.0)
        (model,) = after_one_step(kind, 1)
        assert_follows(optimizer, [model])
        before = snapshot(optimizer)
        step(math.inf)
        assert snapshot(optimizer) == before and scaler.get_scale() == 512
        if options.get("undo"):
            optimizer.rollback()
            assert optimizer.step_skipped and snapshot(optimizer) == before
        step(0.5)
        assert_follows(optimizer, [model.step(torch.tensor([0.5]))])
        assert not optimizer.step_skipped

    def test_grad_scaler_backs_off_until_fp16_gradients_fit(self):
        param = weight([1.0], None, F16)
        optimizer, scaler = ADAM([param]), torch.amp.GradScaler("cpu", init_scale=2.0**18)
        skipped = []
        for _ in range(4):
            scaled_backward(scaler, param, 1.0)
            scaler.step(optimizer)
            scaler.update()
            skipped.append(optimizer.step_skipped)
        assert skipped == [True, True, True, False]
        assert_follows(optimizer, after_one_step(ADAM, 1))

    @every_kind
    def test_only_optimizers_that_need_it_take_torchs_fused_protocol(self, kind):
        """Lightning refuses to clip for one that does, and Accelerate misses its skipped steps."""
        takes = [kind([weight([1.0], 1, d)])._step_supports_amp_scaling for d in (F32, BF16, F16)]
        assert takes == [False, False, True]


class TestRollback:
    @every_kind
    @every_format
    def test_it_restores_every_bit(self, kind, dtype, options):
        params = random_weights(dtype, [(), (0,), (130,), (70, 131)])
        params[-1].data = params[-1].data.T.contiguous().T
        optimizer = kind(params, undo=True, **options)
        for seed, grad in enumerate([1.0, 1e4, math.inf, math.nan]):
            before = snapshot(optimizer)
            for param in params:
                set_grad(param, grad)
            optimizer.step()
            assert snapshot(optimizer) != before
            optimizer.zero_grad(set_to_none=seed % 2)
            optimizer.rollback()
            assert snapshot(optimizer) == before
            train(optimizer, [seed])

    @every_format
    def test_a_run_with_rollbacks_is_the_run_without_those_steps(self, dtype, options):
        plain = train(ADAMW(random_weights(dtype), **options), range(4))
        undone = ADAMW(random_weights(dtype), undo=True, **options)
        for seed in range(4):
            train(undone, [50 + seed]).rollback()
            train(undone, [seed])
        assert snapshot(undone) == snapshot(plain)

    @over("kind", ADAMW, LAMB)
    @pytest.mark.parametrize(("dtype", "options"), [(F32, {}), (BF16, {"state_dtype": INT8})])
    def test_large_tensors_whose_state_trades_memory_with_its_backup(self, kind, dtype, options):
        plain, undone = (
            train(kind(random_weights(dtype, [(70_001,), (5,)]), undo=undo, **options), [0])
            for undo in (False, True)
        )
        live = undone.state_dict()["state"]
        for seed, detour in enumerate([False, True, True, False, False, True], start=1):
            if detour:
                train(undone, [50]).rollback()
                assert snapshot(undone) == snapshot(plain)
            assert snapshot(train(undone, [seed])) == snapshot(train(plain, [seed]))
        assert bits(live) == bits(plain.state_dict()["state"])

    @over("dtype", F64, C64)
    def test_float64_and_complex(self, dtype):
        optimizer = train(ADAM(random_weights(dtype), undo=True, amsgrad=True), [0])
        before = snapshot(optimizer)
        train(optimizer, [1]).rollback()
        assert snapshot(optimizer) == before

    def test_only_the_last_steps_tensors_go_back(self):
        early, late = weight([1.0], 1), weight([1.0])
        optimizer = repeat(ADAM([early, late], undo=True), 1)
        before = snapshot(optimizer)
        early.grad, late.grad = None, early.grad
        repeat(optimizer, 1).rollback()
        assert snapshot(optimizer) == before and late not in optimizer.state

    @over("coalesced", False, True)
    def test_a_sparse_step_whose_gradient_has_since_been_reused(self, coalesced):
        def rows(*indices):
            sparse = torch.sparse_coo_tensor(
                [indices], torch.ones(2, 2), (6, 2), check_invariants=True
            )
            return sparse.coalesce() if coalesced else sparse

        table = weight(torch.randn(6, 2), None, F32)
        optimizer = train(ADAGRAD([table], undo=True), [0])
        before = snapshot(optimizer)
        table.grad = rows(1, 2)
        optimizer.step()
        table.grad._indices().add_(3)
        optimizer.rollback()
        assert snapshot(optimizer) == before

    @over("step", "skipped", "empty")
    def test_after_a_step_that_changed_nothing_it_changes_nothing(self, step):
        param = weight([1.0], 1)
        optimizer = repeat(ADAM([param], undo=True, skip_nonfinite=True), 1)
        before = snapshot(optimizer)
        param.grad = torch.tensor([math.inf]) if step == "skipped" else None
        repeat(optimizer, 1).rollback()
        assert snapshot(optimizer) == before

    @every_kind
    @over("when", "undo is off", "before any step", "twice", "after a load")
    def test_with_nothing_to_undo_it_raises(self, kind, when):
        optimizer = kind([weight([1.0], 1)], undo=when != "undo is off")
        repeat(optimizer, 0 if when == "before any step" else 2)
        if when == "twice":
            optimizer.rollback()
        if when == "after a load":
            optimizer.load_state_dict(optimizer.state_dict())
        with refused(optimizer, "no step to roll back", RuntimeError):
            optimizer.rollback()

    def test_backups_stay_out_of_checkpoints(self):
        runs = [train(ADAM(random_weights(), undo=undo), range(2)) for undo in (False, True)]
        assert bits(runs[0].state_dict()["state"]) == bits(runs[1].state_dict()["state"])


@every_kind
def test_everything_at_once_gives_the_same_bits_on_every_target(kind, target, monkeypatch):
    def run():
        options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "undo": True, "maximize": True}
        params = random_weights(BF16, [(7,), (129, 33)])
        optimizer = kind(params, state_dtype=INT8, weight_decay=0.1, **options)
        train(optimizer, range(3)).rollback()
        optimizer.step(loss_scale=3.0)
        return optimizer

    forced = run()
    monkeypatch.setenv("HOSTSTEP_TARGET", "generic")
    generic = run()
    if target == "sycl":  # Its sums are taken in another order.
        for actual, expected in zip(forced.master_weights(), generic.master_weights(), strict=True):
            assert_near(actual, expected, 1e-3)
    else:
        assert snapshot(forced) == snapshot(generic)
