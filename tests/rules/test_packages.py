"""Prodigy, AdamWScheduleFree and CAME, against their own packages."""

import inspect

import pytest
import torch

import hoststep
from tests.optim.catalogue import (
    BF16,
    F32,
    F64,
    INT8,
    assert_near,
    copies,
    every_format,
    give_gradients,
    over,
    parameters,
    random_weights,
    resume,
    snapshot,
    through_a_file,
    train,
    weight,
)
from tests.rules.catalogue import BY_NAME, matrices, ready

PACKAGES = {"Prodigy": "prodigyopt", "AdamWScheduleFree": "schedulefree", "CAME": "came_pytorch"}
every_name = over("name", *PACKAGES)
SHAPES = (7, 19), (5,), (2, 3, 4), ()
RATES = {"Prodigy": 1.0, "AdamWScheduleFree": 0.02, "CAME": 0.003}
OTHER_OPTIONS = {
    "Prodigy": [
        {"weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True},
        {"weight_decay": 0.1, "decouple": False, "betas": (0.5, 0.9), "beta3": 0.8, "eps": 0.1},
        {"betas": (0.0, 0.9), "d0": 1e-3, "d_coef": 0.5, "growth_rate": 1.1, "lr": 0.5},
        {"slice_p": 3},
    ],
    "AdamWScheduleFree": [
        {"weight_decay": 0.1, "warmup_steps": 7, "r": 0.5, "foreach": False},
        {"betas": (0.5, 0.6), "eps": 0.1, "warmup_steps": 3, "weight_lr_power": 0.0},
    ],
    "CAME": [
        {"weight_decay": 0.1, "betas": (0.5, 0.6, 0.7), "eps": (0.1, 0.2), "clip_threshold": 0.3}
    ],
}
"""Between them, they change every argument."""


def packaged(name):
    return getattr(pytest.importorskip(PACKAGES[name]), name)


def in_two_groups(kind, params, second=(), **options):
    groups = [{"params": params[:2]}, {"params": params[2:], **dict(second)}]
    return ready(kind(groups, **{"lr": RATES[kind.__name__]} | options))


def pair(name, dtype=F32, **options):
    start = random_weights(dtype, SHAPES)
    kinds = getattr(hoststep, name), packaged(name)
    return [in_two_groups(kind, copies(start), **options) for kind in kinds]


def descend(optimizer, steps, absent=lambda step: ()):
    """Toward fixed targets, with noise."""
    params = parameters(optimizer)
    targets = random_weights(params[0].dtype, SHAPES, seed=99)
    for step in steps:
        noise = random_weights(params[0].dtype, SHAPES, seed=100 + step)
        for place, param in enumerate(params):
            grad = (param - targets[place] + 0.3 * noise[place]).detach()
            param.grad = None if place in absent(step) else grad
        optimizer.step()


def assert_agree(ours, theirs, tolerance):
    for param, other in zip(parameters(ours), parameters(theirs), strict=True):
        assert_near(param, other, tolerance)
    for group, other in zip(ours.param_groups, theirs.param_groups, strict=True):
        for key in other.keys() - {"params", "foreach"}:  # A load keeps the constructor's.
            wanted = other[key]
            near = pytest.approx(wanted, rel=tolerance / 2) if type(wanted) is float else wanted
            assert group[key] == near, key


@every_name
def test_arguments_keep_their_places_and_defaults(name):
    ours, theirs = (
        inspect.signature(k).parameters for k in (getattr(hoststep, name), packaged(name))
    )
    assert list(ours)[: len(theirs)] == list(theirs)
    changed = {key for options in OTHER_OPTIONS[name] for key in options}
    assert changed | {"params", "lr", "fsdp_in_use"} >= theirs.keys()
    for key, argument in theirs.items():
        assert ours[key].kind is argument.kind
        assert ours[key].default == argument.default or (name, key) == ("CAME", "lr")


@every_name
def test_sixty_steps_with_the_defaults(name):
    ours, theirs = pair(name)
    descend(ours, range(60))
    descend(theirs, range(60))
    assert_agree(ours, theirs, 2e-3 if name == "Prodigy" else 1e-4)
    start = random_weights(F32, SHAPES)
    for param, other, first in zip(parameters(ours), parameters(theirs), start, strict=True):
        assert (param - first).abs().max() > 0.01
        assert ours.state[param].keys() - {"step"} == theirs.state[other].keys() - {"step", "RMS"}


@pytest.mark.parametrize(
    ("name", "options"), [(n, o) for n, every in OTHER_OPTIONS.items() for o in every], ids=str
)
def test_every_argument_with_a_schedule_and_absent_gradients(name, options):
    ours, theirs = pair(name, F64, **options)
    for optimizer in (ours, theirs):
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda t: min(t / 3, 1, 20 / (t + 1))
        )
        for step in range(30):
            descend(optimizer, [step], lambda step: [1] if step < 4 or step % 5 == 0 else [])
            schedule.step()
    assert_agree(ours, theirs, 1e-9)


@every_name
def test_a_checkpoint_of_the_package_resumes(name):
    _, theirs = pair(name, F64, **OTHER_OPTIONS[name][0])
    parameters(theirs)[1].data.zero_()  # prodigyopt keeps a single zero for such a start.
    descend(theirs, range(12))
    getattr(theirs, "eval", int)()
    ours = in_two_groups(getattr(hoststep, name), copies(parameters(theirs)))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    for optimizer in (ours, theirs):
        descend(ready(optimizer), range(12, 20))
    assert_agree(ours, theirs, 1e-9)


def test_schedule_free_groups_have_their_own_rates_and_counts():
    ours, theirs = pair("AdamWScheduleFree", F64, second={"lr": 0.1, "warmup_steps": 4})
    for optimizer in (ours, theirs):
        late = optimizer.param_groups.pop()
        for step in range(3):
            for param in parameters(optimizer):
                param.grad = torch.cos(param.detach() + step)
            optimizer.step()
        optimizer.add_param_group({k: late[k] for k in ("params", "lr", "warmup_steps")})
        optimizer.train()
        descend(optimizer, range(9))
        optimizer.eval()
    assert_agree(ours, theirs, 1e-9)
    assert [group["k"] for group in ours.param_groups] == [12, 9]


def test_a_prodigy_group_at_no_rate_stays_out_of_the_estimate():
    ours, theirs = pair("Prodigy", F64, second={"lr": 0.0})
    descend(ours, range(20))
    descend(theirs, range(20))
    assert_agree(ours, theirs, 1e-9)
    resting = ours.param_groups[1]
    resting["weight_decay"], before = 0.5, copies(resting["params"])
    resting["params"][0].grad.fill_(torch.nan)
    ours.step()
    assert all(map(torch.equal, resting["params"], before))
    assert 0 < resting["d"] == ours.param_groups[0]["d"] < 10


def test_prodigy_waits_for_a_gradient_that_is_not_zero():
    param = weight([1.0], 0)
    optimizer = hoststep.Prodigy([param], weight_decay=0.5, d0=0.1)
    assert optimizer.param_groups[0]["d"] == 0.1
    optimizer.step()
    assert param == 1 and [optimizer.param_groups[0][key] for key in "dk"] == [0.1, 0]


def test_prodigys_groups_may_differ_in_rate():
    first, second = weight([1.0], 1), weight([1.0], 1)
    hoststep.Prodigy([{"params": [first]}, {"params": [second], "lr": 0.5}], d0=0.1).step()
    assert_near(torch.cat([first, second]), [1 - 0.1**0.5, 1 - 0.1**0.5 / 2], 1e-6)


def test_prodigys_slices_save_their_memory():
    param = weight(torch.ones(10, 11), 1)
    optimizer = hoststep.Prodigy([param], slice_p=11)
    optimizer.step()
    sizes = [value.untyped_storage().nbytes() // 4 for value in optimizer.state[param].values()]
    assert sorted(size for size in sizes if size > 2) == [10, 10, 110, 110]


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *(("Prodigy", option, 0) for option in ("d0", "eps", "growth_rate", "slice_p")),
        ("Prodigy", "slice_p", 1.5),
        ("Prodigy", "fsdp_in_use", True),
        ("AdamWScheduleFree", "betas", (0, 0.999)),
        ("AdamWScheduleFree", "warmup_steps", -1),
        ("CAME", "betas", (0.9, 0.999)),
        ("CAME", "betas", (-0.1, 0.9, 0.9)),
        ("CAME", "clip_threshold", 0),
    ],
)
def test_options_that_cannot_be_right(name, option, value):
    with pytest.raises(ValueError, match=f"Invalid {option}="):
        getattr(hoststep, name)([weight([1.0])], **{option: value})


def test_came_stays_finite_where_a_row_and_a_column_have_no_gradient():
    param = weight(torch.ones(2, 2), [[1e9, 0], [0, 0]])
    hoststep.CAME([param]).step()
    assert param[0, 0] < 1 and param.flatten()[1:].tolist() == [1, 1, 1]


@pytest.mark.exhaustive
@every_format
@every_name
def test_every_format_with_offload_rollback_and_a_resume(name, dtype, options):
    """The contracts of all optimizers deal each one a single format."""
    make, start = BY_NAME[name], matrices(dtype)
    plain = train(make(copies(start), **options), range(4))
    careful = train(make(copies(start), offload=True, undo=True, **options), range(2))
    train(careful, [99]).rollback()
    resumed = train(resume(careful, make, **options), range(2, 4))
    assert snapshot(resumed) == snapshot(train(careful, range(2, 4))) == snapshot(plain)

    doubles = [weight(param.detach(), dtype=F64) for param in start]
    wide = ready(packaged(name)(doubles, lr=0.02, **make.options))
    for seed in range(4):
        give_gradients(start, seed)
        for param, other in zip(start, parameters(wide), strict=True):
            other.grad = param.grad.double()
        wide.step()
    for master, other, first in zip(plain.master_weights(), parameters(wide), start, strict=True):
        allowed = (other - first).norm() * (0.15 if "state_dtype" in options else 1e-3)
        allowed += 2 * torch.finfo(dtype).eps * other.norm() if "rounding" in options else 0
        assert (master - other).norm() <= allowed


@pytest.mark.exhaustive
@every_name
def test_narrow_state_learns_as_fp32_does_beside_an_outlier(name):
    def final_loss(state_dtype):
        generator = torch.Generator().manual_seed(0)
        param, scale = weight(torch.ones(16, 128)), torch.ones(128)
        scale[0] = 100
        rate = RATES[name] if name == "Prodigy" else 1e-3
        optimizer = ready(getattr(hoststep, name)([param], lr=rate, state_dtype=state_dtype))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 2000)
        for _ in range(2000):
            param.grad = scale * (param.detach() + torch.randn(16, 128, generator=generator))
            optimizer.step()
            schedule.step()
        return param.detach()[:, 1:].square().mean().item()

    wanted = final_loss(F32)
    assert wanted < 0.5
    assert [final_loss(BF16), final_loss(INT8)] == pytest.approx([wanted] * 2, rel=0.15)
