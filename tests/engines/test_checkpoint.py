"""torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import hoststep
from tests.backends.gpu.machines import CUDA_MACHINES, machine_called
from tests.engines.training import (
    BF16,
    INT8,
    OPTIMIZERS,
    assert_close,
    assert_equal,
    make_model,
    mesh,
    shard,
    snapshot,
    spread,
    train,
    usual_options,
    whole,
)
from tests.optim.released import sharded

F32 = torch.float32
REFUSAL = ValueError, TypeError, dcp.CheckpointException


def save(model, optimizer, path, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=path / "checkpoint")


def load(model, optimizer, path, partial=False, options=None):
    weights, state = get_state_dict(model, optimizer, options=options)
    dcp.load(
        {"model": weights, "optimizer": state},
        checkpoint_id=path / "checkpoint",
        planner=dcp.DefaultLoadPlanner(allow_partial_load=partial),
    )
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )


def _build(kind, dtype, options):
    model = make_model(dtype)
    model = shard(model) if dist.get_world_size() > 1 else model
    return model, kind(model.parameters(), **options)


def _take_steps(model, optimizer, steps):
    """With gradients that do not depend on the number of ranks."""
    for step in steps:
        torch.manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape).to(param.dtype)
            sharded = hasattr(param, "placements")
            param.grad = spread(grad, param.device_mesh, param.placements) if sharded else grad
        optimizer.step()
        optimizer.zero_grad()


def _save_and_go_on(path, kind, dtype, options):
    model, optimizer = _build(kind, dtype, usual_options(kind.__name__) | options)
    _take_steps(model, optimizer, range(3))
    save(model, optimizer, path)
    _take_steps(model, optimizer, range(3, 5))
    final = snapshot(optimizer)
    if dist.get_rank() == 0:
        torch.save(final, path / "final.pt")


def _resume(path, kind, dtype, options, compare, partial=False):
    model, optimizer = _build(kind, dtype, options)  # lr and decay come from the checkpoint.
    load(model, optimizer, path, partial)
    _take_steps(model, optimizer, range(3, 5))
    compare(snapshot(optimizer), torch.load(path / "final.pt"))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        *((name, F32, {"momentum": 0.9} if name == "SGD" else {}) for name in OPTIMIZERS),
        ("AdamW", BF16, {}),
        ("AdamW", BF16, {"rounding": "stochastic", "state_dtype": BF16}),
    ],
)
def test_saved_on_two_ranks_resumes_on_one_and_three(ranks, tmp_path, name, dtype, options):
    run = tmp_path, getattr(hoststep, name), dtype, options
    ranks.run(2, _save_and_go_on, *run)
    for size in (1, 3):
        ranks.run(size, _resume, *run, assert_close if name == "Lamb" else assert_equal)


@pytest.mark.parametrize("size", [1, 3])
def test_resumes_from_torchs_adamw(ranks, tmp_path, size):
    ranks.run(2, _save_and_go_on, tmp_path, torch.optim.AdamW, F32, {})
    ranks.run(size, _resume, tmp_path, hoststep.AdamW, F32, {}, assert_close, True)


def test_torchs_adamw_resumes_from_ours(ranks, tmp_path):
    ranks.run(2, _save_and_go_on, tmp_path, hoststep.AdamW, F32, {})
    ranks.run(3, _resume, tmp_path, torch.optim.AdamW, F32, {}, assert_close)


def _assert_weights_near(actual, expected):
    """Two steps move a weight by about 0.006. Without its moments it ends 0.015 away."""
    for key in filter(lambda key: key.endswith("weight"), expected):
        assert (actual[key] - expected[key]).abs().mean() < 5e-4, key


def test_torchs_moments_load_into_bf16_state(ranks, tmp_path):
    ranks.run(2, _save_and_go_on, tmp_path, torch.optim.AdamW, F32, {})
    narrow = {"state_dtype": BF16}
    ranks.run(3, _resume, tmp_path, hoststep.AdamW, F32, narrow, _assert_weights_near, True)


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_int8_state_resumes_bitwise_on_the_same_sharding(ranks, tmp_path, name):
    run = tmp_path, getattr(hoststep, name), BF16, {"state_dtype": INT8}
    ranks.run(2, _save_and_go_on, *run)
    ranks.run(2, _resume, *run, assert_equal)


def _is_refused(path, options, partial):
    model, optimizer = _build(hoststep.AdamW, F32, options)
    with pytest.raises(REFUSAL, match=r"exp_avg|int8"):
        load(model, optimizer, path, partial)


@pytest.mark.parametrize(("size", "partial"), [(1, True), (3, False)])
def test_int8_state_resumes_on_another_number_of_ranks(ranks, tmp_path, size, partial):
    run = tmp_path, hoststep.AdamW, F32, {"state_dtype": INT8, "offload": not partial}
    ranks.run(2, _save_and_go_on, *run)
    ranks.run(size, _resume, *run, _assert_weights_near, partial)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(
    ("saver", "saved", "wanted"),
    [
        (torch.optim.AdamW, {}, {"state_dtype": INT8}),
        (hoststep.AdamW, {}, {"state_dtype": INT8}),
        (hoststep.AdamW, {"state_dtype": INT8}, {}),
    ],
    ids=["torch-to-int8", "fp32-to-int8", "int8-to-fp32"],
)
def test_a_load_never_leaves_the_moments_out(ranks, tmp_path, saver, saved, wanted, partial):
    ranks.run(2, _save_and_go_on, tmp_path, saver, F32, saved)
    ranks.run(2, _is_refused, tmp_path, wanted, partial)


def _one_tensor(shape, mesh_shape, placements, kind=hoststep.AdamW, **options):
    values = torch.randn(shape)
    if len(shape) == 4:
        values = values.contiguous(memory_format=torch.channels_last)
    model = nn.Module()
    over = mesh(*mesh_shape) if placements else None
    model.weight = nn.Parameter(spread(values, over, placements) if placements else values)
    return model, kind(model.parameters(), **{"state_dtype": INT8} | options)


def _moments(optimizer):
    state = optimizer.state_dict(portable=True)["state"][0]
    return {key: whole(value) for key, value in state.items()}


def _save_one_tensor(path, layout, options, form):
    """Magnitudes differ from place to place, so a code read with another block's scale shows."""
    model, optimizer = _one_tensor(*layout, **options)
    shape, weight = layout[0], model.weight
    sizes = 1.5 ** (torch.arange(weight.numel()) // 50 % 7)
    grad = (torch.rand(weight.numel()) / 2 + 0.5).mul(sizes).view(shape)
    weight.grad = spread(grad, weight.device_mesh, weight.placements) if layout[2] else grad
    optimizer.step()
    moments, options = _moments(optimizer), StateDictOptions(**form)
    gathered = get_optimizer_state_dict(model, optimizer, options=options)
    if not options.full_state_dict:
        save(model, optimizer, path, options)
    if dist.get_rank() == 0:
        torch.save((moments, options.full_state_dict and gathered), path / "expected.pt")


def _load_one_tensor(path, layout, options, form):
    expected, gathered = torch.load(path / "expected.pt", weights_only=True)
    model, optimizer = _one_tensor(*layout, **options)
    form = StateDictOptions(**form)
    if gathered:
        given = {} if form.broadcast_from_rank0 and dist.get_rank() else gathered
        set_optimizer_state_dict(model, optimizer, given, options=form)
    else:
        load(model, optimizer, path, options=form)
    actual = _moments(optimizer)
    assert actual.keys() == expected.keys()
    for key, values in expected.items():  # One code's step; another scale is 50% off.
        torch.testing.assert_close(actual[key], values, rtol=0.15, atol=0)
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()


ROWS, COLUMNS = Shard(0), Shard(1)
STRIDED = _StridedShard(0, split_factor=2)


@pytest.mark.parametrize(
    ("shape", "saved", "wanted"),
    [
        ((6, 42), (2, (2,), [ROWS]), (1, (), [])),
        ((300, 5), (1, (), []), (3, (3,), [ROWS])),
        ((2, 200), (3, (3,), [ROWS]), (2, (2,), [COLUMNS])),
        ((16, 16), (2, (2,), [ROWS]), (2, (2,), [COLUMNS])),
        ((16, 32), (4, (2, 2), [ROWS, COLUMNS]), (4, (2, 2), [COLUMNS, ROWS])),
        ((5, 100), (4, (2, 2), [ROWS, ROWS]), (4, (4,), [ROWS])),
        ((8, 70), (4, (2, 2), [STRIDED, ROWS]), (4, (2, 2), [Replicate(), ROWS])),
        ((4, 3, 5, 7), (1, (), []), (2, (2,), [ROWS])),
    ],
    ids=["fewer", "more", "empty", "dimension", "swapped", "nested", "strided", "channels-last"],
)
def test_int8_state_moves_to_another_sharding(ranks, tmp_path, shape, saved, wanted):
    options = {"amsgrad": len(shape) == 4}
    ranks.run(saved[0], _save_one_tensor, tmp_path, (shape, *saved[1:]), options, {})
    ranks.run(wanted[0], _load_one_tensor, tmp_path, (shape, *wanted[1:]), options, {})


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "form",
    [
        {"flatten_optimizer_state_dict": True, "cpu_offload": True},
        {"full_state_dict": True},
        {"full_state_dict": True, "broadcast_from_rank0": True},
    ],
    ids=["flattened", "gathered", "from-rank-0"],
)
def test_int8_state_moves_in_other_forms(ranks, tmp_path, form):
    options = {"kind": hoststep.Adagrad, "initial_accumulator_value": 0.1}
    ranks.run(2, _save_one_tensor, tmp_path, ((7, 90), (2,), [ROWS]), options, form)
    ranks.run(3, _load_one_tensor, tmp_path, ((7, 90), (3,), [ROWS]), options, form)


def _without_set_state_dict(path):
    model, optimizer = _one_tensor((16, 16), (2,), [COLUMNS])
    dcp.load({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=path)
    with pytest.raises(ValueError, match="another sharding"):
        _take_steps(model, optimizer, [2])


def test_int8_state_of_another_sharding_takes_no_step_until_it_is_set(ranks, tmp_path):
    ranks.run(2, _save_one_tensor, tmp_path, ((16, 16), (2,), [ROWS]), {}, {})
    ranks.run(2, _without_set_state_dict, tmp_path / "checkpoint")


def _saved_before_the_first_step(path):
    options = {"kind": hoststep.Adagrad, "initial_accumulator_value": 0.1}
    (model, optimizer), *others = (_one_tensor((1, 300), (2,), [ROWS], **options) for _ in "abc")
    early = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.save(early, checkpoint_id=path / "early")
    assert_close(_moments(optimizer)["sum"], torch.full((1, 300), 0.1))
    for name, (other, resumed) in zip(("early", "late"), others, strict=True):
        wanted = {"optimizer": get_optimizer_state_dict(other, resumed)}
        dcp.load(wanted, checkpoint_id=path / name)
        set_optimizer_state_dict(other, resumed, wanted["optimizer"])
        assert_equal(_moments(resumed), _moments(optimizer))
        _take_steps(model, optimizer, [0])
        dcp.save(early, checkpoint_id=path / "late")  # It still refers to the live state.


def test_a_state_dict_from_before_the_first_step_saves_what_is_live(ranks, tmp_path):
    ranks.run(2, _saved_before_the_first_step, tmp_path)


def _saved_in_the_background(path):
    options = {"kind": hoststep.Adagrad, "initial_accumulator_value": 0.1}
    (model, optimizer), (other, resumed) = (
        _one_tensor((5, 90), (2,), [ROWS], **options) for _ in "ab"
    )
    weights, state = get_state_dict(model, optimizer)
    saving = dcp.async_save(
        {"model": weights, "optimizer": state}, checkpoint_id=path / "checkpoint"
    )
    saving.result()
    load(other, resumed, path)
    for each in ((model, optimizer), (other, resumed)):
        _take_steps(*each, [0])
    assert_equal(_moments(resumed), _moments(optimizer))
    assert_equal(whole(other.weight), whole(model.weight))


def test_shards_save_in_the_background_before_the_first_step(ranks, tmp_path):
    ranks.run(2, _saved_in_the_background, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize("machine", CUDA_MACHINES)
@pytest.mark.parametrize("form", ["cpu_offload", "full_state_dict"])
def test_int8_state_on_a_gpu(tmp_path, machine, form):
    options = StateDictOptions(**{form: True})
    with machine_called(machine)() as device:
        models = [nn.ParameterList([torch.ones(2, 70, device=device)]) for _ in "ab"]
        source, resumed = (hoststep.AdamW(m.parameters(), state_dtype=INT8) for m in models)
        models[0][0].grad = torch.randn(2, 70).to(device)
        source.step()
        state = get_optimizer_state_dict(models[0], source, options=options)
        if form == "cpu_offload":
            dcp.save(state, checkpoint_id=tmp_path)
            state = get_optimizer_state_dict(models[1], resumed, options=options)
            dcp.load(state, checkpoint_id=tmp_path)
        set_optimizer_state_dict(models[1], resumed, state, options=options)
        assert_equal(*({k: v.cpu() for k, v in _moments(o).items()} for o in (resumed, source)))


def _resume_from_the_release(exact):
    record, (model, optimizer) = torch.load(sharded.RECORD, weights_only=True), sharded.build()
    load(model, optimizer, sharded.FOLDER)
    moments = sharded.moments(optimizer)
    for key, expected in record["moments"].items():
        error = 0 if exact else expected.abs().max().item() / 32
        torch.testing.assert_close(moments[key], expected, rtol=0, atol=error)
    error = 0 if exact else 2e-3
    torch.testing.assert_close(sharded.step(optimizer, 3), record["next"], rtol=0, atol=error)


@pytest.mark.parametrize("size", [2, 3])
def test_the_last_releases_int8_shards_load(ranks, size):
    ranks.run(size, _resume_from_the_release, size == 2)


@hoststep.torch_call(results=2)
def _whiten(grad, gram):
    rows = torch.atleast_2d(grad).double()
    gram = rows.T @ rows + (torch.eye(rows.shape[1]) if gram is None else gram)
    return (rows @ gram.inverse()).view(grad.shape).float(), gram


@hoststep.optimizer(
    gram=hoststep.State(opaque=True),
    peak=hoststep.State(per="column"),
    travel=hoststep.State(per="optimizer", init=1.0),
)
def Whitened(weight, grad, state, *, lr=0.1, weight_decay=0.0):
    direction, state.gram = _whiten(grad, state.gram)
    peak = grad.abs().amax(-2, keepdim=True) if weight.dim() > 1 else grad.abs()
    state.peak = torch.maximum(state.peak, peak)
    state.travel = state.travel + hoststep.total(grad.square()) / 1000
    return weight - lr * direction * state.peak / state.travel


def _by_row(params, weight_decay=None, **options):
    return hoststep.RowwiseAdagrad(params, **options)


def _matrices_only(params, **options):
    return hoststep.Muon([param for param in params if param.dim() == 2], **options)


@pytest.mark.parametrize("kind", [hoststep.Adafactor, _by_row, _matrices_only, Whitened])
def test_rules_of_several_passes_resume_on_any_number_of_ranks(ranks, tmp_path, kind):
    ranks.run(2, _save_and_go_on, tmp_path, kind, F32, {})
    for size in (2, 3):
        ranks.run(
            size, _resume, tmp_path, kind, F32, {}, assert_equal if size == 2 else assert_close
        )


def _two_rules(params, rule=hoststep.AdamW, **options):
    first, *rest = params
    return hoststep.SGD([{"params": [first], "rule": rule}, {"params": rest}], **options)


def _under_another_rule(path):
    with pytest.raises(ValueError, match="saved by AdamW"):
        load(*_build(_two_rules, F32, {"rule": "RAdam"}), path)


def test_a_groups_rule_resumes_only_under_its_own_name(ranks, tmp_path):
    ranks.run(2, _save_and_go_on, tmp_path, _two_rules, F32, {})
    ranks.run(1, _resume, tmp_path, _two_rules, F32, {}, assert_equal)
    ranks.run(1, _under_another_rule, tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_an_optimizer_goes_back_as_a_stateful_object(tmp_path):
    model = make_model()
    optimizer = hoststep.AdamW(model.parameters(), state_dtype=INT8)
    _take_steps(model, optimizer, [0])
    before, run = snapshot(optimizer), {"model": model, "optimizer": optimizer}
    dcp.save(run, checkpoint_id=tmp_path)
    _take_steps(model, optimizer, [1])
    dcp.load(run, checkpoint_id=tmp_path)
    assert_equal(snapshot(optimizer), before)


def _with_other_names(path):
    model, optimizer = _build(torch.optim.SGD, F32, {"momentum": 0.9})
    _take_steps(model, optimizer, [0])
    for state in optimizer.state.values():
        state["step"] = torch.tensor(1.0)
    save(model, optimizer, path)
    model, optimizer = _build(hoststep.Lion, F32, {})
    with pytest.raises(ValueError, match="left out its 'exp_avg'"):
        load(model, optimizer, path, partial=True)


def test_a_partial_load_is_no_fresh_start(ranks, tmp_path):
    ranks.run(1, _with_other_names, tmp_path)


def _other_forms(path, form, options):
    form = StateDictOptions(**form)
    model, optimizer = _build(hoststep.AdamW, BF16, usual_options("AdamW") | options)
    resumed_model, resumed = _build(hoststep.AdamW, BF16, options)
    train(model, optimizer, range(2))
    if form.full_state_dict:
        weights, state = get_state_dict(model, optimizer, options=form)
        torch.save((weights, state), path / f"{dist.get_rank()}.pt")
        weights, state = torch.load(path / f"{dist.get_rank()}.pt", weights_only=True)
        # `set_state_dict` would do nothing on a rank whose dicts are empty.
        set_model_state_dict(resumed_model, weights, options=form)
        set_optimizer_state_dict(resumed_model, resumed, state, options=form)
    else:
        save(model, optimizer, path, form)
        load(resumed_model, resumed, path, options=form)
    train(model, optimizer, range(2, 4))
    train(resumed_model, resumed, range(2, 4))
    assert_equal(snapshot(resumed), snapshot(optimizer))
    assert not torch.equal(whole(model[0].weight), make_model(BF16)[0].weight)


@pytest.mark.parametrize("state_dtype", [None, INT8])
@pytest.mark.parametrize(
    "form",
    [
        {"flatten_optimizer_state_dict": True},
        {"full_state_dict": True},
        {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
    ],
    ids=["flattened", "gathered", "from-rank-0"],
)
def test_other_forms_of_state_dict(ranks, tmp_path, form, state_dtype):
    ranks.run(2, _other_forms, tmp_path, form, {"state_dtype": state_dtype})


def _gathered_float_into_int8():
    form = StateDictOptions(full_state_dict=True)
    model, optimizer = _build(torch.optim.AdamW, F32, {})
    train(model, optimizer, range(2))
    _, state = get_state_dict(model, optimizer, options=form)
    narrow = hoststep.AdamW(model.parameters(), state_dtype=INT8)
    with pytest.raises(ValueError, match="int8"):
        set_optimizer_state_dict(model, narrow, state, options=form)


def test_gathered_float_moments_are_not_dropped_for_fresh_int8_ones(ranks):
    ranks.run(2, _gathered_float_into_int8)


def test_live_int8_state_is_not_taken_for_a_partial_load_after_a_rollback():
    model = make_model()
    optimizer = hoststep.AdamW(model.parameters(), state_dtype=INT8, undo=True)
    _take_steps(model, optimizer, range(2))
    optimizer.rollback()
    before = snapshot(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_equal(snapshot(optimizer), before)


def _another_rules_state(path, saver, loader):
    model, optimizer = _build(saver, F32, {})
    _take_steps(model, optimizer, [0])
    save(model, optimizer, path)
    model, optimizer = _build(loader, F32, {})
    with pytest.raises(dcp.CheckpointException, match="another optimizer's"):
        load(model, optimizer, path, partial=saver is not hoststep.AdamW)
    assert not any(whole(state["exp_avg"]).any() for state in optimizer.state.values())


@pytest.mark.parametrize(
    ("size", "saver", "loader"),
    [(2, hoststep.AdamW, hoststep.Lion), (1, torch.optim.NAdam, hoststep.Adam)],
)
def test_a_part_of_another_optimizers_state_is_refused(ranks, tmp_path, size, saver, loader):
    ranks.run(size, _another_rules_state, tmp_path, saver, loader)


def _a_large_count(path):
    model, optimizer = _build(hoststep.AdamW, F32, {})
    _take_steps(model, optimizer, [0])
    for state in optimizer.state.values():
        state["step"].fill_(2**24)
    _take_steps(model, optimizer, [1])
    save(model, optimizer, path)
    model, optimizer = _build(hoststep.AdamW, F32, {})
    load(model, optimizer, path)
    _take_steps(model, optimizer, [2])
    assert {state["step"].item() for state in optimizer.state.values()} == {2**24 + 2}


def test_a_count_that_fp32_cannot_hold_resumes_exactly(ranks, tmp_path):
    ranks.run(1, _a_large_count, tmp_path)
