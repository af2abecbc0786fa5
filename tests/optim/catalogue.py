"""The table of optimizers and storage formats that every contract runs over, and small helpers."""

import ctypes
import hashlib
import io
from collections.abc import Callable, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FunctionType

import pytest
import torch

import hoststep
from tests.optim import formulas

F64, F32, BF16, F16, INT8 = torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int8
C64, C128 = torch.complex64, torch.complex128


@dataclass(frozen=True, eq=False, repr=False)
class Kind:
    name: str
    formula: Callable
    moments: tuple[str, ...]
    defaults: dict
    """The documented defaults of the rule's own options."""
    others: dict
    """Another value for each of them, which changes the result."""
    extra: dict = field(default_factory=dict)

    def __repr__(self):
        return self.name

    @property
    def usual(self):
        """With these, one step takes a weight of 1 with a gradient of 1 to 0.9."""
        return {"lr": 0.1, "weight_decay": 0.0} | self.extra

    @property
    def ours(self):
        return getattr(hoststep, self.name)

    @property
    def torchs(self):
        return getattr(torch.optim, self.name, None)

    def __call__(self, params, **options):
        return self.ours(params, **self.usual | options)

    def in_torch(self, params, **options):
        return self.torchs(params, **self.usual | options)


_AVERAGES = ("exp_avg", "exp_avg_sq")
_ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "bias_correction": True}
_OTHER = {"lr": 0.03, "weight_decay": 0.1, "maximize": True}
_OTHER_AVERAGES = _OTHER | {"betas": (0.5, 0.6), "eps": 0.2, "bias_correction": False}

ADAM = Kind(
    "Adam",
    formulas.adam,
    _AVERAGES,
    _ADAM | {"weight_decay": 0, "decoupled_weight_decay": False},
    _OTHER_AVERAGES | {"amsgrad": True, "decoupled_weight_decay": True},
)
ADAMW = Kind(
    "AdamW",
    formulas.adam,
    _AVERAGES,
    _ADAM | {"weight_decay": 1e-2, "decoupled_weight_decay": True},
    _OTHER_AVERAGES | {"amsgrad": True},
)
ADAGRAD = Kind(
    "Adagrad",
    formulas.adagrad,
    ("sum",),
    {"lr": 1e-2, "lr_decay": 0, "weight_decay": 0, "initial_accumulator_value": 0, "eps": 1e-10},
    _OTHER | {"lr_decay": 0.5, "initial_accumulator_value": 0.75, "eps": 0.2},
)
LION = Kind(
    "Lion",
    formulas.lion,
    ("exp_avg",),
    {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0},
    _OTHER | {"betas": (0.5, 0.6)},
)
LAMB = Kind(
    "Lamb",
    formulas.lamb,
    _AVERAGES,
    {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0}
    | {"bias_correction": True, "trust_bounds": None},
    _OTHER_AVERAGES | {"trust_bounds": (0.1, 0.3)},
)
SGD = Kind(
    "SGD",
    formulas.sgd,
    ("momentum_buffer",),
    {"lr": 1e-3, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False},
    _OTHER | {"momentum": 0.0, "dampening": 0.3, "nesterov": True},
    extra={"momentum": 0.9},
)
KINDS = [ADAM, ADAMW, ADAGRAD, LION, LAMB, SGD]
PUBLIC = {
    name: kind
    for name in hoststep.__all__
    if isinstance(kind := getattr(hoststep, name), type) and issubclass(kind, torch.optim.Optimizer)
}
"""Every optimizer class."""
TORCH_KINDS = [ADAM, ADAMW, ADAGRAD, SGD]

FORMATS = {
    "fp32": (F32, {}),
    "bf16": (BF16, {}),
    "fp16": (F16, {}),
    "bf16-nearest": (BF16, {"rounding": "nearest"}),
    "fp16-stochastic-bf16state": (F16, {"rounding": "stochastic", "state_dtype": BF16}),
    "bf16-int8state": (BF16, {"state_dtype": INT8}),
}
"""Weight dtypes with options. Between them they have every way to store a weight or a moment."""


def _label(value):
    """The same in every process, as xdist demands."""
    return value.__name__ if isinstance(value, FunctionType) else str(value).removeprefix("torch.")


def over(name, *values):
    return pytest.mark.parametrize(name, values, ids=_label)


every_kind = over("kind", *KINDS)
every_torch_kind = over("kind", *TORCH_KINDS)
every_dtype = over("dtype", F32, BF16, F16)
every_half = over("dtype", BF16, F16)
every_narrow_state = over("state_dtype", BF16, INT8)
every_format = pytest.mark.parametrize(("dtype", "options"), FORMATS.values(), ids=FORMATS)


def weight(values, grad=None, dtype=F32):
    """A parameter. A number for `grad` fills the gradient."""
    param = torch.nn.Parameter(torch.as_tensor(values, dtype=dtype).clone())
    if grad is not None:
        set_grad(param, grad)
    return param


def set_grad(param, grad):
    param.grad = torch.as_tensor(grad, dtype=param.dtype).expand(param.shape).clone()


def random_weights(dtype=F32, shapes=((), (0,), (130,), (5, 3, 4, 6)), seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [weight(_random(shape, dtype, generator), dtype=dtype) for shape in shapes]


def _random(shape, dtype, generator):
    return torch.randn(shape, dtype=C128 if dtype.is_complex else F64, generator=generator)


def copies(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(params, seed, absent=()):
    """The same seed gives the same values, whatever the weights' layout."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for index, param in enumerate(params):
        grad = _random(param.shape, param.dtype, generator).to(param)
        param.grad = None if index in absent else grad


def train(optimizer, seeds):
    for seed in seeds:
        give_gradients(parameters(optimizer), seed)
        optimizer.step()
    return optimizer


def bits(value):
    """A value that equals another only if every tensor in them has the same dtype and bits."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().resolve_conj().resolve_neg().contiguous()
        digest = hashlib.sha1(ctypes.string_at(dense.data_ptr(), dense.nbytes)).hexdigest()
        return f"{value.dtype}{list(value.shape)} {digest}"
    if isinstance(value, Mapping):
        return {key: bits(item) for key, item in value.items()}
    return list(map(bits, value)) if isinstance(value, list | tuple) else value


def snapshot(optimizer):
    """The bits of every weight and of its state."""
    return bits([(param, optimizer.state.get(param, {})) for param in parameters(optimizer)])


@contextmanager
def refused(optimizer, match, error=(ValueError, TypeError, RuntimeError)):
    """The block must raise, and leave weights and state as they were."""
    before = snapshot(optimizer)
    with pytest.raises(error, match=match):
        yield
    assert snapshot(optimizer) == before


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resume(optimizer, make, portable=False, **options):
    """A new optimizer over copies of the weights, loaded through a file."""
    twins = {id(param): copies([param])[0] for param in parameters(optimizer)}
    groups = [{"params": [twins[id(p)] for p in g["params"]]} for g in optimizer.param_groups]
    resumed = make(groups, **options)
    saved = optimizer.state_dict(portable=True) if portable else optimizer.state_dict()
    resumed.load_state_dict(through_a_file(saved))
    return resumed


def master(optimizer):
    return optimizer.master_weights()[0]


def moments_of(optimizer, index=0):
    """A parameter's moments, decoded."""
    state = optimizer.state_dict(portable=True)["state"].get(index, {})
    return {key: value for key, value in state.items() if key != "step" and value is not None}


def assert_near(actual, expected, tolerance=1e-6):
    """Within `tolerance`, absolute plus relative. A number stands for a tensor full of it."""
    actual = formulas.real64(actual)
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=F64).expand(actual.shape)
    torch.testing.assert_close(actual, formulas.real64(expected), rtol=tolerance, atol=tolerance)


def assert_near_weights(first, second, tolerance=2e-6):
    for one, other in zip(parameters(first), parameters(second), strict=True):
        assert_near(one, other, tolerance)


def assert_follows(optimizer, models, tolerance=2e-6):
    """Master weights, moments and step counts are those of the float64 models."""
    for index, (param, master, model) in enumerate(
        zip(parameters(optimizer), optimizer.master_weights(), models, strict=True)
    ):
        assert_near(master, model.weight, tolerance)
        moments = moments_of(optimizer, index)
        assert moments.keys() == model.moments.keys()
        for name, expected in model.moments.items():
            scale = float(expected.abs().max()) if expected.numel() else 0.0
            actual = formulas.real64(moments[name])
            torch.testing.assert_close(actual, expected, rtol=0, atol=4 * tolerance * scale)
        assert optimizer.state.get(param, {}).get("step", 0) == model.count
