"""exp, log, pow and their kin in a rule, against NumPy in a wider type."""

import math

import numpy
import pytest
import torch

import hoststep
from tests.optim.catalogue import F32, F64, assert_near, over, weight

TOLERANCES = {F32: 1e-6, F64: 2e-15}
SPECIAL = [0.0, 1.0, 0.5, 2.0, 3.0, 2.5, math.inf, math.nan, 2.0**24 - 1, 2.0**24, 2.0**53 - 1]
NAMES = "exp exp2 expm1 log log2 log10 log1p tanh round floor ceil trunc"
ORACLES = {name: getattr(numpy, name) for name in NAMES.split()}
ORACLES |= {"atan": numpy.arctan, "sigmoid": lambda x: 1 / (1 + numpy.exp(-x))}

# NumPy warns of each overflow and NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def special_values(dtype):
    info = torch.finfo(dtype)
    ends = [info.max, info.tiny, info.tiny * info.eps, 1 + info.eps, 1 - info.eps / 2]
    values = torch.tensor(SPECIAL + ends, dtype=dtype)
    return torch.cat([values, -values])


def any_bits(count, dtype):
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def spread(count, dtype):
    """Every exponent, and more densely where the functions bend, overflow or cancel."""
    edge = math.log(torch.finfo(dtype).max)
    uniform = torch.rand(count, dtype=F64) * 2 - 1
    dense = [
        uniform * 3,
        uniform * 25,
        uniform * edge * 1.7,
        1 + uniform**9,
        uniform.abs() ** 9 - 1,
    ]
    return torch.cat([any_bits(count, dtype), *(part.to(dtype) for part in dense)])


def computed(rule, first, second=None, **options):
    param = torch.nn.Parameter(first.clone())
    param.grad = torch.zeros_like(first) if second is None else second.clone()
    hoststep.optimizer()(rule)([param], **options).step()
    return param.detach()


def assert_exact_enough(actual, oracle, *arguments, slack=1):
    info = torch.finfo(actual.dtype)
    actual = actual.numpy()
    exact = oracle(*(numpy.asarray(x).astype(numpy.longdouble) for x in arguments))
    rounded = exact.astype(actual.dtype)
    allowed = abs(exact) * TOLERANCES[getattr(torch, info.dtype)] * slack + info.tiny * info.eps
    finite = numpy.isfinite(exact) & (exact != 0)
    near = finite & (abs(actual.clip(-info.max, info.max) - exact) <= allowed)
    near &= numpy.isfinite(actual) | (abs(exact) + allowed > info.max)
    right = ((actual == rounded) | near) & (numpy.signbit(actual) == numpy.signbit(exact))
    wrong = ~(right | (numpy.isnan(actual) & numpy.isnan(exact)))
    examples = [numpy.broadcast_to(x, actual.shape)[wrong][:4] for x in (*arguments, actual, exact)]
    assert not wrong.any(), examples


@over("dtype", F32, F64)
@over("name", *ORACLES)
def test_a_function_of_one_tensor(name, dtype):
    values = torch.cat([special_values(dtype), spread(5000, dtype)])
    if name == "sigmoid" and numpy.finfo(numpy.longdouble).bits == 64:
        values = values.clamp(min=-700)  # The oracle would overflow.
    actual = computed(lambda w, g, s: getattr(torch, name)(w), values)
    assert_exact_enough(actual, ORACLES[name], values)


def pairs(dtype, count=5000):
    specials = torch.cartesian_prod(special_values(dtype), special_values(dtype)).T
    first = spread(count, dtype)
    return first, specials, first[torch.randperm(len(first))]


@over("dtype", F32, F64)
def test_atan2(dtype):
    first, specials, second = pairs(dtype)
    y, x = torch.cat([specials[0], first]), torch.cat([specials[1], second])
    assert_exact_enough(computed(lambda w, g, s: torch.atan2(w, g), y, x), numpy.arctan2, y, x)


@over("dtype", F32, F64)
def test_a_tensor_to_the_power_of_a_tensor(dtype):
    first, specials, second = pairs(dtype)
    # These exponents spread the results over the whole range, where errors are magnified most.
    logs = (torch.rand_like(first) * 2.4 - 1.3) * math.log(torch.finfo(dtype).max)
    reaching = logs / first.abs().log()
    x = torch.cat([specials[0], first, first.abs(), first])
    y = torch.cat([specials[1], second, reaching, reaching.round()])
    actual = computed(lambda w, g, s: w**g, x, y)
    assert_exact_enough(actual, numpy.power, x, y, slack=1 if dtype is F32 else 10)


@over("dtype", F32, F64)
def test_powers_with_an_option_or_a_literal_for_either_side(dtype):
    values = torch.cat([special_values(dtype), spread(1000, dtype)])
    slack = 1 if dtype is F32 else 10
    for number in 0.999, 1.1, -2.0, 3.0, 0.0, 1 / 3, -77.7, 2 + 1e-9:
        actual = computed(lambda w, g, s, *, p=1.0: w**p, values, p=number)
        assert_exact_enough(actual, numpy.power, values, number, slack=slack)
        actual = computed(lambda w, g, s, *, p=1.0: p**w, values, p=number)
        assert_exact_enough(actual, numpy.power, number, values, slack=slack)
    assert_exact_enough(computed(lambda w, g, s: w**1.1, values), numpy.power, values, 1.1)
    actual = computed(lambda w, g, s: w**101, values)
    assert_exact_enough(actual, numpy.power, values, 101, slack=slack)


def test_literal_powers_in_quarters_are_products_and_roots():
    values = torch.rand(1000)
    root = torch.from_numpy(numpy.sqrt(values.numpy()))
    assert torch.equal(computed(lambda w, g, s: w**2.5, values), values * values * root)


def test_functions_of_sums_of_lines_and_of_numbers():
    def rule(w, g, s, *, lr=0.3):
        whole = (g.norm() ** lr).log1p() + torch.sigmoid(g.mean()) ** g.amax()
        rows = g.sum(-1, keepdim=True).tanh() + g.abs().amax(-2, keepdim=True) ** lr
        return w * whole + rows + torch.sigmoid(torch.tensor(lr)) * round(lr * 15) + whole**g

    values, grad = torch.randn(5, 7), torch.randn(5, 7)
    assert_near(computed(rule, values, grad), rule(values.double(), grad.double(), None), 2e-6)


def test_branches_with_different_functions():
    @hoststep.optimizer()
    def Turns(w, g, state):
        return g.exp() if state.step == 1 else g.log() if state.step == 2 else (2 * g).log()

    optimizer = Turns([param := weight([0.0], 3)])
    for expected in math.exp(3), math.log(3), math.log(6):
        optimizer.step()
        assert_near(param, [expected])
