"""What scripts and frameworks expect of any torch.optim.Optimizer."""

import copy
import gc
import pickle
import weakref

import llvmlite.binding
import pytest
import torch
from torch.optim import lr_scheduler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tests.optim.catalogue import (
    ADAGRAD,
    ADAM,
    ADAMW,
    BF16,
    C64,
    F16,
    F32,
    INT8,
    LAMB,
    LION,
    SGD,
    assert_follows,
    assert_near,
    bits,
    copies,
    every_format,
    every_kind,
    every_narrow_state,
    every_torch_kind,
    give_gradients,
    moments_of,
    over,
    parameters,
    random_weights,
    set_grad,
    snapshot,
    through_a_file,
    train,
    weight,
)
from tests.optim.formulas import Model


def step_both(optimizer, models, seed):
    train(optimizer, [seed])
    for model, param in zip(models, parameters(optimizer), strict=True):
        model.step(param.grad)


def warmed_up(kind, dtype=F32, shapes=((6, 40), (3,)), **options):
    """An optimizer that has settled on its tensors, and its models."""
    params = random_weights(dtype, shapes)
    optimizer, models = kind(params, **options), [Model(kind, p, **options) for p in params]
    for seed in range(3):
        step_both(optimizer, models, seed)
    return optimizer, models


class TestConstruction:
    @every_kind
    def test_defaults(self, kind):
        optimizer = kind.ours([weight([1.0])])
        shared = {"maximize": False, "state_dtype": None, "rounding": "compensated", "seed": 0}
        shared |= {"max_grad_norm": None, "skip_nonfinite": False, "undo": False, "offload": False}
        assert isinstance(optimizer, torch.optim.Optimizer) and not optimizer.state
        assert (kind.defaults | shared).items() <= optimizer.param_groups[0].items()
        assert "lr: " in repr(optimizer)

    @every_kind
    def test_groups_added_later_and_keys_of_the_users_own(self, kind):
        optimizer, models = warmed_up(kind)
        (late,) = random_weights(shapes=[(9,)])
        optimizer.add_param_group({"params": late, "lr": 0.01, "name": "head"})
        models.append(Model(kind, late, lr=0.01))
        step_both(optimizer, models, 5)
        assert_follows(optimizer, models)
        assert optimizer.state_dict()["param_groups"][1]["name"] == "head"

    def test_named_parameters(self):
        layer = torch.nn.Linear(2, 2)
        optimizer = train(ADAMW(layer.named_parameters()), [0])
        resumed = ADAMW(layer.parameters())
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        assert resumed.param_groups[0]["param_names"] == ["weight", "bias"]

    def test_a_group_built_by_hand_takes_the_defaults(self):
        param = weight([1.0], 1, BF16)
        optimizer = ADAM([weight([1.0])])
        optimizer.param_groups = [{"params": []}, {"params": [param], "lr": 0.25}]
        optimizer.step()
        assert_near(optimizer.master_weights()[0], 0.75)

    def test_a_subclass_with_a_step_of_its_own(self):
        class Twice(ADAMW.ours):
            def __init__(self, params, rate):
                super().__init__(params, lr=rate, weight_decay=0)

            def step(self):
                super().step()
                super().step()

        param = weight([1.0], 1)
        Twice([param], 0.1).step()
        assert_near(param, 0.8)


class TestStep:
    @every_kind
    def test_a_closure_runs_once_with_autograd_on(self, kind):
        param, losses = weight([1.0]), []

        def closure():
            losses.append(param.sum())
            losses[-1].backward()
            return losses[-1]

        optimizer = kind([param])
        with torch.no_grad():
            returned = optimizer.step(closure)
        assert len(losses) == 1 and returned is losses[0]
        assert_near(param, 0.9)
        assert optimizer.step() is None

    @every_kind
    def test_step_hooks(self, kind):
        param, seen = weight([1.0], 1), []
        optimizer = kind([param], lr=0.25, **dict.fromkeys(kind.extra, 0))
        registers = [
            register_optimizer_step_pre_hook,
            optimizer.register_step_pre_hook,
            optimizer.register_step_post_hook,
            register_optimizer_step_post_hook,
        ]
        for register, after in zip(registers, [False, False, True, True], strict=True):
            before = param.item()
            with register(lambda *_: seen.append(param.item())):
                optimizer.step()
            assert seen == [param.item() if after else before] and param.item() != before
            seen.clear()
        optimizer.step()
        assert not seen

    def test_a_pre_hook_can_replace_the_arguments(self):
        param = weight([1.0], 8)
        optimizer = SGD([param])
        optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"loss_scale": 8}))
        optimizer.step()
        assert_near(param, 0.9)

    def test_the_profiler_sees_it(self):
        optimizer = ADAMW([weight([1.0], 1)])
        with torch.autograd.profiler.profile() as profile:
            optimizer.step()
        assert "Optimizer.step#AdamW.step" in [event.name for event in profile.function_events]

    @every_kind
    @over("dtype", F32, BF16, C64)
    def test_autograd_notices_each_write(self, kind, dtype):
        param, frozen = weight([1.0], 1, dtype), weight([1.0], None, dtype)
        optimizer = kind([param, frozen], undo=True)
        for write in (optimizer.step, optimizer.step, optimizer.step, optimizer.rollback):
            stale = (param * param).abs().sum()
            write()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                stale.backward()
        assert frozen._version == 0 and param.grad._version == 0

    def test_autograd_notices_a_sparse_write(self):
        param = weight([1.0, 1.0])
        param.grad = torch.tensor([1.0, 0.0]).to_sparse()
        before = param._version
        ADAGRAD([param]).step()
        assert param._version > before

    @every_format
    def test_modes_that_a_step_may_be_called_in(self, dtype, options):
        plain = train(ADAM(random_weights(dtype), undo=True, **options), range(5))
        optimizer = ADAM(random_weights(dtype), undo=True, **options)
        modes = [torch.inference_mode(), torch.enable_grad(), torch.device("meta")]
        for seed, mode in enumerate([*modes, torch.autocast("cpu"), torch.no_grad()]):
            give_gradients(parameters(optimizer), seed)
            with mode:
                optimizer.step()
            optimizer.rollback()
            with mode:
                optimizer.step()
        assert snapshot(optimizer) == snapshot(plain)

    def test_the_default_dtype_changes_nothing(self):
        plain = train(ADAM(random_weights(BF16), state_dtype=INT8), range(2))
        torch.set_default_dtype(torch.float64)
        try:
            optimizer = train(ADAM(random_weights(BF16), state_dtype=INT8), range(2))
        finally:
            torch.set_default_dtype(F32)
        assert snapshot(optimizer) == snapshot(plain)

    def test_under_torch_compile(self):
        param = weight([1.0], 1)
        step = torch.compile(ADAM([param]).step, backend="eager")
        for _ in range(3):
            step()
        assert_near(param, 0.7)

    def test_one_optimizer_for_each_weight_inside_backward(self):
        layer = torch.nn.Linear(3, 3)
        twin = copy.deepcopy(layer)
        inner, outer = {p: ADAMW([p]) for p in layer.parameters()}, ADAMW(twin.parameters())

        def step(param):
            inner[param].step()
            inner[param].zero_grad()

        for param in inner:
            param.register_post_accumulate_grad_hook(step)
        for inputs in torch.randn(3, 4, 3):
            outer.zero_grad()
            for network in (layer, twin):
                network(inputs).square().sum().backward()
            outer.step()
        assert bits(layer.state_dict()) == bits(twin.state_dict())

    @over("options", {}, {"max_grad_norm": 1.0, "undo": True})
    @over("dtype", F32, C64)
    def test_it_keeps_no_gradient_alive(self, dtype, options):
        (param,) = random_weights(dtype, [(100,)])
        optimizer = ADAM([param], **options)
        for seed in range(3):
            memory = weakref.ref(train(optimizer, [seed]) and param.grad.untyped_storage())
            assert memory() is not None
            optimizer.zero_grad()
            assert memory() is None

    def test_dropping_the_optimizer_frees_its_state_at_once(self):
        optimizer, _ = warmed_up(ADAM, undo=True)
        moment = weakref.ref(optimizer.state[parameters(optimizer)[0]]["exp_avg"])
        gc.disable()
        try:
            del optimizer
            assert moment() is None
        finally:
            gc.enable()


SCHEDULES = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
    "from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 8),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(
        optimizer, 0.1, 12, cycle_momentum=bool({"betas", "momentum"} & optimizer.defaults.keys())
    ),
}


class TestSchedules:
    @every_kind
    @over("schedule", *SCHEDULES)
    @pytest.mark.filterwarnings("error")
    def test_a_scheduler_is_followed_and_never_compiles(self, kind, schedule, monkeypatch):
        (param,) = random_weights(shapes=[(50,)])
        optimizer, model = kind([param]), Model(kind, param)
        scheduler, group = SCHEDULES[schedule](optimizer), optimizer.param_groups[0]
        for seed in range(8):
            group["weight_decay"] = 0.01 * seed
            model.options |= {name: group[name] for name in kind.defaults}
            step_both(optimizer, [model], seed)
            scheduler.step()
            monkeypatch.setattr(llvmlite.binding, "parse_assembly", None)
        assert_follows(optimizer, [model], 1e-5)

    def test_compiling_does_go_through_parse_assembly(self, monkeypatch):
        """Or the test above could not fail. No other test needs this kernel."""
        monkeypatch.setattr(llvmlite.binding, "parse_assembly", None)
        param = weight([1.0], 1, torch.float64)
        param.grad.data = param.grad.half()
        with pytest.raises(TypeError, match="not callable"):
            LION([param], undo=True, max_grad_norm=1.0).step()

    @over("kind", ADAM, LION, LAMB)
    def test_tensor_and_list_options_are_read_at_each_step(self, kind):
        (param,) = random_weights(shapes=[(50,)])
        lr, betas = torch.tensor(0.5), [torch.tensor(0.5), 0.75]
        optimizer, model = kind([param], lr=lr, betas=betas), Model(kind, param)
        for seed in range(4):
            model.options |= {"lr": lr.item(), "betas": (betas[0].item(), betas[1])}
            step_both(optimizer, [model], seed)
            lr /= 2
            betas[0] += 0.0625
            betas[1] += 0.03125
        assert_follows(optimizer, [model], 1e-5)

    def test_sgds_momentum_can_be_switched_on_and_off(self):
        ours, theirs = (make(random_weights(), dampening=0.5) for make in (SGD, SGD.in_torch))
        for seed, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.5, 0]):
            for optimizer in (ours, theirs):
                optimizer.param_groups[0]["momentum"] = momentum
                optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
                train(optimizer, [seed])
        for mine, other in zip(parameters(ours), parameters(theirs), strict=True):
            assert_near(mine, other)


@every_format
@over("how", "deepcopy", "pickle")
def test_a_copy_carries_on_alone_with_the_same_bits(dtype, options, how):
    optimizer = train(ADAMW(random_weights(dtype), undo=True, max_grad_norm=1, **options), range(2))
    twin = copy.deepcopy(optimizer) if how == "deepcopy" else pickle.loads(pickle.dumps(optimizer))
    before = snapshot(optimizer)
    train(twin, range(2, 4))
    assert snapshot(optimizer) == before
    assert snapshot(train(optimizer, range(2, 4))) == snapshot(twin)


@every_kind
def test_pickles_name_only_the_public_class(kind):
    pickled = pickle.dumps(train(kind(random_weights()), [0]))
    assert b"hoststep._" not in pickled
    assert type(pickle.loads(pickled)) is kind.ours


class TestSharedMemory:
    @every_torch_kind
    @pytest.mark.filterwarnings("ignore:.*duplicate parameters")
    def test_a_parameter_listed_twice_steps_twice_as_in_torch(self, kind):
        ours, theirs = (random_weights(shapes=[(70_001,), (3,)]) for _ in range(2))
        options = dict.fromkeys(kind.extra, 0)  # torch's SGD would start its momentum twice.
        optimizer = train(kind([*ours, ours[0]], undo=True, **options), range(3))
        train(kind.in_torch([*theirs, theirs[0]], **options), range(3))
        assert_near(ours[0], theirs[0], 2e-6)
        before = snapshot(optimizer)
        train(optimizer, [3]).rollback()
        assert snapshot(optimizer) == before

    @every_kind
    @over("views", "same", "shifted", "interleaved", "columns")
    def test_weights_in_one_buffer_are_updated_in_turn(self, kind, views):
        def split(flat):
            return {
                "same": [flat, flat],
                "shifted": [flat[:-7], flat[7:]],
                "interleaved": [flat[::2], flat[1::2]],
                "columns": list(flat.view(-1, 100).split(50, 1)),
            }[views]

        flat = torch.randn(100_000)
        expected = flat.clone()
        optimizer = kind([torch.nn.Parameter(view) for view in split(flat)], undo=True)
        singles = [kind([torch.nn.Parameter(view)], undo=True) for view in split(expected)]
        for seed in range(2):
            train(optimizer, [seed])
            for single, param in zip(singles, parameters(optimizer), strict=True):
                parameters(single)[0].grad = param.grad
                single.step()
        assert_near(flat, expected)
        before = bits(flat)
        train(optimizer, [2]).rollback()
        assert bits(flat) == before

    @over("first", "sparse", "dense")
    def test_a_tied_weight_with_one_sparse_gradient_loses_no_update(self, first):
        memory = torch.ones(3)
        sparse, dense = torch.nn.Parameter(memory), torch.nn.Parameter(memory)
        sparse.grad, dense.grad = torch.tensor([0.0, 1.0, 0.0]).to_sparse(), torch.ones(3)
        ADAGRAD([sparse, dense] if first == "sparse" else [dense, sparse]).step()
        assert_near(memory, [0.9, 0.8, 0.9])

    @every_kind
    def test_a_gradient_that_is_a_view_of_the_weight(self, kind):
        (param,) = random_weights(shapes=[(200, 200)])
        optimizer, model = kind([param]), Model(kind, param)
        step_both(optimizer, [model], 0)
        for _ in range(2):
            param.grad = param.detach().T
            model.step(param.grad)
            optimizer.step()
        assert_follows(optimizer, [model], 1e-4)

    def test_adagrads_share_memory(self):
        param = weight([1.0], 1)
        optimizer = ADAGRAD([param], initial_accumulator_value=3.0)
        optimizer.share_memory()
        optimizer.step()
        assert optimizer.state[param]["sum"].is_shared()
        assert_near(param, 0.95)


def transposed(tensor):
    return tensor.detach().T.contiguous().T


def with_gaps(tensor):
    return tensor.detach().repeat_interleave(2, -1)[..., ::2]


MOVES = {"clone": lambda t: t.detach().clone(), "transpose": transposed, "gaps": with_gaps}


class TestSwapsBetweenSteps:
    @every_kind
    @over("what", "weight", "gradient", "moment")
    @over("move", *MOVES)
    @over("undo", False, True)
    def test_new_storage_is_used_and_the_old_is_left_alone(self, kind, what, move, undo):
        # With undo, the state of a large tensor trades memory with its backup at each step.
        shapes = [(260, 256) if undo and kind is ADAM else (6, 40), (3,)]
        optimizer, models = warmed_up(kind, shapes=shapes, undo=undo)
        param = parameters(optimizer)[0]
        moment = optimizer.state[param][kind.moments[-1]]
        tensor = {"weight": param, "gradient": param.grad, "moment": moment}[what]
        old, tensor.data = tensor.data, MOVES[move](tensor)
        old.fill_(123)
        for _ in range(2):
            optimizer.step()
            for model, each in zip(models, parameters(optimizer), strict=True):
                model.step(each.grad)
        assert_follows(optimizer, models, 1e-5)
        assert (old == 123).all()

    @every_kind
    def test_a_square_weight_transposed_in_its_own_memory(self, kind):
        optimizer, (model,) = warmed_up(kind, shapes=[(8, 8)])
        param = parameters(optimizer)[0]
        param.data, model.weight = param.data.T, model.weight.T
        step_both(optimizer, [model], 7)
        assert_follows(optimizer, [model])

    @every_narrow_state
    def test_narrow_state_follows_its_weight_into_another_layout(self, state_dtype):
        optimizer, _ = warmed_up(ADAM, state_dtype=state_dtype, undo=True, shapes=[(30, 40)])
        param = parameters(optimizer)[0]
        param.data = transposed(param)
        before, model = snapshot(optimizer), Model(ADAM, param)
        model.count, model.moments = 3, {k: v.double() for k, v in moments_of(optimizer).items()}
        step_both(optimizer, [model], 7)
        assert_near(param, model.weight, 0.01)
        optimizer.rollback()
        assert snapshot(optimizer) == before

    @every_kind
    @over("how", "tensors", "dicts", "mapping")
    def test_replaced_state(self, kind, how):
        optimizer, models = warmed_up(kind)
        old = {param: dict(state) for param, state in optimizer.state.items()}
        new = {param: copy.deepcopy(state) for param, state in old.items()}
        for param, state in new.items():
            if how == "tensors":
                optimizer.state[param].update(state)
            elif how == "dicts":
                optimizer.state[param] = state
        if how == "mapping":
            optimizer.state = new
        before = bits(list(old.values()))
        step_both(optimizer, models, 7)
        assert_follows(optimizer, models)
        assert bits(list(old.values())) == before

    @every_kind
    @over("how", "del", "clear")
    def test_dropped_state_starts_afresh(self, kind, how):
        optimizer, models = warmed_up(kind)
        param = parameters(optimizer)[0]
        (optimizer.state.pop if how == "del" else lambda p: optimizer.state[p].clear())(param)
        models[0] = Model(kind, param)
        step_both(optimizer, models, 7)
        assert_follows(optimizer, models)

    @over("count", "in place", 9, 9.0, torch.tensor(9), torch.tensor([9.0], dtype=torch.float64))
    @over("index", 0, 1)
    def test_a_step_count_set_by_hand(self, count, index):
        optimizer, models = warmed_up(ADAM)
        state = optimizer.state[parameters(optimizer)[index]]
        state["step"] = state["step"].fill_(9) if isinstance(count, str) else count
        models[index].count = 9
        for seed in (7, 8):
            step_both(optimizer, models, seed)
        assert_follows(optimizer, models)

    def test_parameters_that_are_replaced_reordered_or_change_group(self):
        optimizer, models = warmed_up(ADAM, shapes=[(5,)] * 3)
        optimizer.add_param_group({"params": [], "lr": 0.01})
        first, second = (group["params"] for group in optimizer.param_groups)
        step_both(optimizer, models, 6)
        second.append(first.pop())
        models[2].options["lr"] = 0.01
        step_both(optimizer, models, 7)
        first.reverse()
        models[:2] = models[1::-1]
        step_both(optimizer, models, 8)
        old, (first[0],) = first[0], copies(first[:1])
        optimizer.state[first[0]] = optimizer.state.pop(old)
        step_both(optimizer, models, 9)
        assert_follows(optimizer, models)

    def test_a_model_cast_to_another_dtype(self):
        optimizer, (model,) = warmed_up(ADAM, shapes=[(100,)])
        param = parameters(optimizer)[0]
        for seed, dtype in enumerate([BF16, F16, F32, BF16]):
            param.grad, param.data = None, param.data.to(dtype)
            model.weight = param.detach().double()
            step_both(optimizer, [model], seed)
            assert_near(param, model.weight, max(torch.finfo(dtype).eps, 1e-6))

    def test_storage_that_is_freed_and_allocated_again(self):
        optimizer, models = warmed_up(ADAM)
        param = parameters(optimizer)[0]
        values, storage = param.detach().clone(), param.untyped_storage()
        size = storage.nbytes()
        storage.resize_(0)
        squatter = torch.full_like(values, 123)
        storage.resize_(size)
        param.data.copy_(values)
        set_grad(param, 1)
        step_both(optimizer, models, 7)
        assert_follows(optimizer, models)
        assert (squatter == 123).all()
