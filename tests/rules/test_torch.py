"""Every optimizer that torch.optim has too, against it."""

import inspect
from pathlib import Path

import pytest
import torch

import hoststep
from tests.optim.catalogue import (
    BF16,
    C64,
    F32,
    F64,
    INT8,
    assert_near,
    copies,
    give_gradients,
    over,
    parameters,
    random_weights,
    refused,
    through_a_file,
    weight,
)
from tests.tools import python

NAMES = sorted(set(torch.optim.__all__) & set(hoststep.__all__))
every_name = over("name", *NAMES)

BEYOND_THE_TABLE = {
    "Adadelta": [{"eps": 0.1, "rho": 0.0}],
    "Adafactor": [{"lr": 0.6, "eps": (0.9, 2.0)}, {"beta2_decay": 0.0, "lr": 0.1}],
    "Adamax": [{"lr": 0.1, "betas": (0.2, 0.6), "eps": 0.3}],
    "ASGD": [{"lr": 0.1, "t0": 2, "lambd": 0.5, "alpha": 0.3}],
    "Muon": [
        {"lr": 0.1, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"},
        {"lr": 0.1, "adjust_lr_fn": "original", "eps": 100.0, "ns_steps": 1},
    ],
    "NAdam": [{"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.2, "momentum_decay": 3.0}],
    "RAdam": [{"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.2}, {"lr": 0.1, "betas": (0.5, 0.6)}],
    "RMSprop": [{"alpha": 0.5, "eps": 0.2, "momentum": 0.9}],
    "Rprop": [{"lr": 0.1, "etas": (0.2, 3.0), "step_sizes": (0.01, 0.5)}],
    "SparseAdam": [{"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.2}],
}
"""Options that torch's table leaves alone, and thresholds that it does not reach."""


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "table.pt"
    python(Path(__file__).with_name("torchs_table.py"), path)
    return torch.load(path, weights_only=True)


def pair(name, params, **options):
    theirs = getattr(torch.optim, name)(copies(params), **options)
    return getattr(hoststep, name)(params, **options), theirs


def some_weights(name, dtype=F32):
    shapes = [(7, 19), (12, 5)] if name == "Muon" else [(7, 19), (5,)]
    return random_weights(dtype, shapes)


def run(optimizer, seeds):
    """The last parameter misses a step, so that the counts differ."""
    params = parameters(optimizer)
    for seed in seeds:
        give_gradients(params, seed)
        for param in params if type(optimizer).__name__ == "SparseAdam" else ():
            param.grad[seed % len(param)] = 0
            param.grad = param.grad.to_sparse(1)
        if seed == 1:
            params[-1].grad = None
        optimizer.step()


def assert_agree(ours, theirs, start, tolerance):
    for param, other, first in zip(parameters(ours), parameters(theirs), start, strict=True):
        if isinstance(ours, hoststep.Muon):  # In bf16, a last bit of the momentum can grow.
            assert (param - other).norm() <= 0.02 * (other - first).norm()
        else:
            assert_near(param, other, tolerance)
        state, wanted = ours.state[param], theirs.state[other]
        wanted = {key: value for key, value in wanted.items() if value is not None}
        if isinstance(ours, hoststep.SGD | hoststep.Muon):  # torch keeps no count of its own.
            wanted.pop("step", None)
        assert state.keys() == wanted.keys() | {"step"}
        for key, value in wanted.items():
            if isinstance(value, torch.Tensor):
                assert (state[key].dtype, state[key].shape) == (value.dtype, value.shape), key
            assert_near(state[key], value, tolerance)


def test_only_lbfgs_is_missing(table):
    assert table.keys() - set(NAMES) == {"LBFGS"}


@every_name
def test_arguments_keep_their_places_and_defaults(name):
    def arguments(module):
        every = inspect.signature(getattr(module, name)).parameters.values()
        positional = [a.name for a in every if a.kind is a.POSITIONAL_OR_KEYWORD]
        return positional, {argument.name: argument.default for argument in every}

    (places, defaults), (torchs_places, torchs_defaults) = map(arguments, (hoststep, torch.optim))
    assert places == torchs_places
    assert torchs_defaults.items() <= defaults.items()
    ours, theirs = pair(name, some_weights(name))
    assert theirs.defaults.items() <= ours.defaults.items()
    assert not isinstance(ours, type(theirs))


@every_name
def test_results_and_state(table, name):
    for dtype in (F32, F64, C64) if table[name]["complex"] else (F32, F64):
        for options in table[name]["good"] + BEYOND_THE_TABLE.get(name, []):
            print(dtype, options)
            start = some_weights(name, dtype)
            ours, theirs = pair(name, copies(start), **options)
            run(ours, range(8))
            run(theirs, range(8))
            # torch works with a tensor lr, and with NAdam's product, in fp32.
            exact = dtype is F64 and name != "NAdam" and not torch.is_tensor(options.get("lr"))
            assert_agree(ours, theirs, start, 1e-12 if exact else 5e-6)


@every_name
def test_checkpoints_cross_both_ways(table, name):
    for dtype in (F32, C64) if table[name]["complex"] else (F32,):
        for options in table[name]["good"][-2:] + BEYOND_THE_TABLE.get(name, []):
            print(dtype, options)
            start = some_weights(name, dtype)
            ours, theirs = pair(name, copies(start), **options)
            run(ours, range(4))
            run(theirs, range(4))
            in_ours, _ = pair(name, copies(parameters(theirs)))
            _, in_theirs = pair(name, parameters(ours))
            in_ours.load_state_dict(through_a_file(theirs.state_dict()))
            in_theirs.load_state_dict(through_a_file(ours.state_dict()))
            for optimizer in (ours, theirs, in_ours, in_theirs):
                run(optimizer, range(4, 8))
            assert_agree(in_ours, theirs, start, 5e-6)
            assert_agree(ours, in_theirs, start, 5e-6)


@every_name
def test_options_that_torch_finds_out_of_range(table, name):
    for options in table[name]["bad"]:
        betas = options.get("betas", ())
        only_torchs_limit = options.get("foreach") or any(map(torch.is_tensor, betas))
        if options and not only_torchs_limit:
            with pytest.raises(ValueError, match="|".join(options)):
                getattr(hoststep, name)(some_weights(name), **options)


SEVERAL_SLABS = [(1031, 517), (3, 200_003)]


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        *((shape, order) for shape in SEVERAL_SLABS for order in [(0, 1), (1, 0)]),
        *(((37, 129, 131), order) for order in [(0, 1, 2), (1, 2, 0), (2, 0, 1)]),
        ((1, 600, 1000), (0, 1, 2)),
        ((4, 3, 5, 6), (0, 2, 3, 1)),
        ((1, 9), (0, 1)),
        ((9, 1), (0, 1)),
        ((300_000,), (0,)),
        ((), ()),
    ],
    ids=str,
)
def test_adafactor_in_any_shape_and_layout(shape, order):
    stored = torch.randn([shape[dim] for dim in order])
    start = [stored.permute([order.index(dim) for dim in range(len(order))])]
    ours = hoststep.Adafactor(copies(start), lr=0.1)
    theirs = torch.optim.Adafactor(copies([start[0].double()]), lr=0.1, eps=(2**-23, 1e-3))
    (param,), (other,) = parameters(ours), parameters(theirs)
    assert param.stride() == start[0].stride()
    for step in range(3):
        param.grad = (torch.randn_like(param) if step else torch.randn(shape)) * (1 + step)
        other.grad = param.grad.double()
        ours.step()
        theirs.step()
    assert_near(param, other, 3e-6)
    for key, value in theirs.state[other].items():
        assert_near(ours.state[param][key], value, 3e-6)


@over("shape", (40, 7001), (7001, 40), (1, 9), (9, 1))
@over("transposed", False, True)
def test_muon_in_any_shape_and_layout(shape, transposed):
    start = [torch.randn(shape[::-1]).T if transposed else torch.randn(shape)]
    ours, theirs = pair("Muon", copies(start), lr=0.1)
    run(ours, [0, 2])
    run(theirs, [0, 2])
    assert_agree(ours, theirs, start, 5e-6)


@over("name", "Adafactor", "Muon", "RowwiseAdagrad")
@over("shape", (0, 4), (4, 0), (0, 0))
def test_an_empty_weight_steps_and_its_state_stays_finite(name, shape):
    empty, param = weight(torch.ones(shape), 1), weight([[1.0]], 1)
    optimizer = getattr(hoststep, name)([empty, param], lr=0.1)
    optimizer.step()
    assert optimizer.state[empty]["step"] == 1 and param < 1
    assert all(value.isfinite().all() for value in optimizer.state[empty].values())


@over("shape", (), (3,), (2, 3, 4))
def test_muon_takes_only_matrices(shape):
    with pytest.raises(ValueError, match=r"only 2D.*AdamW"):
        hoststep.Muon([weight(torch.ones(shape))])


@over("name", "Adafactor", "Muon")
def test_complex_weights_are_refused_where_torch_refuses_them(name):
    optimizer = getattr(hoststep, name)([weight([[1.0]], 1), weight([[1j]], 1, C64)])
    with refused(optimizer, f"{name} does not support complex"):
        optimizer.step()


@over("state_dtype", BF16, INT8)
def test_centered_rmsprop_refuses_narrow_state(state_dtype):
    with pytest.raises(ValueError, match=r"centered=True.*state_dtype"):
        hoststep.RMSprop([weight([1.0])], centered=True, state_dtype=state_dtype)
