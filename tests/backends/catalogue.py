"""The kernels that the back ends' tests go through, and inputs for them."""

import math
import random
from itertools import cycle, product

import torch

import hoststep
from hoststep import _ir
from hoststep._formats import (
    FLOAT_DTYPES,
    ROUNDINGS,
    Flushed,
    Nearest,
    moment_format,
    weight_format,
)
from hoststep._ir.interpreter import work_out
from hoststep._kernels import (
    Rule,
    Update,
    conversion_kernel,
    formula_for,
    noise_scalars,
    numbers_of,
    square_sum_kernel,
    update_kernel,
)
from hoststep._kernels.allreduce import allreduce_kernel, staging_kernel
from hoststep._kernels.feedback import needs_fine_format
from hoststep.deepspeed import _rules as deepspeed_rules

F32, BF16, F16, F64, INT8 = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8

OPTIONS = {
    "lr": 0.01,
    "betas": (0.9, 0.999),
    "eps": 1e-8,
    "weight_decay": 0.1,
    "lr_decay": 0.01,
    "momentum": 0.9,
    "momentum_decay": 4e-3,
    "dampening": 0.0,
    "rho": 0.9,
    "alpha": 0.75,
    "lambd": 1e-4,
    "t0": 1.0,
    "etas": (0.5, 1.2),
    "step_sizes": (1e-6, 50.0),
    "coefficients": (0.01, 10.0),
    "ema_decay": 0.99,
}
GRAD_FACTOR = 0.3
UNIFORM = 0.7
"""What every uniform buffer holds: a clip factor, and a gate that is open."""
_CELLS = {"state.eta": 0.01, "state.mu": 0.5, "state.mu_product": 0.2}

_UNCORRECTED_LAMB = Rule(deepspeed_rules.UncorrectedLamb, hoststep.Lamb._rule.states)
_FIRST_RULES = {
    "adam": (hoststep.Adam._rule, {}),
    "amsgrad": (hoststep.Adam._rule, {"amsgrad": True}),
    "adamw": (hoststep.AdamW._rule, {}),
    "amsgradw": (hoststep.AdamW._rule, {"amsgrad": True}),
    "adagrad": (hoststep.Adagrad._rule, {}),
    "lion": (hoststep.Lion._rule, {}),
    "sgd": (hoststep.SGD._rule, {"momentum": 0.0}),
    "momentum": (hoststep.SGD._rule, {}),
    "nesterov": (hoststep.SGD._rule, {"nesterov": True}),
    "lamb": (hoststep.Lamb._rule, {}),
    "uncorrected lamb": (_UNCORRECTED_LAMB, {"bias_correction": True, "eps_inside_sqrt": True}),
}
_OTHER_RULES = {
    "adadelta": (hoststep.Adadelta._rule, {}),
    "adamax": (hoststep.Adamax._rule, {}),
    "asgd": (hoststep.ASGD._rule, {}),
    "nadam": (hoststep.NAdam._rule, {}),
    "radam": (hoststep.RAdam._rule, {}),
    "rmsprop": (hoststep.RMSprop._rule, {"centered": True}),
    "rprop": (hoststep.Rprop._rule, {}),
    "sparseadam": (hoststep.SparseAdam._rule, {}),
}
RULES = _FIRST_RULES | _OTHER_RULES
"""Each rule that is one kernel, with the options that select its branches."""
WEIGHTS = {weight_format(d, r): (d, r) for d in FLOAT_DTYPES for r in ROUNDINGS}
STATE_DTYPES = (F32, BF16, INT8)


def update(name, dtype=F32, rounding="nearest", state=F32, grad_dtype=None, **options):
    rule, flags = RULES[name]
    defaults = {option: parameter.default for option, parameter in rule.parameters.items()}
    trace, _ = rule.trace(defaults | OPTIONS | flags, 1, _ir.F64 if dtype is F64 else _ir.F32)

    def format_of(key, kind):
        dtype = state if kind.narrow else F32
        fine = needs_fine_format(key, dtype, trace, rule.states)
        return moment_format(dtype, not kind.nonnegative, fine)

    moments = tuple(
        (key, format_of(key, kind))
        for key, kind in rule.states.items()
        if kind.per == "element" and key in trace.states
    )
    return Update(trace, weight_format(dtype, rounding), grad_dtype or dtype, moments, **options)


def _drawn(name, dtype, rounding, state, draw):
    """With the options that only add a load, a factor or a store drawn at random."""
    flags = {
        flag: draw([False, True]) for flag in ("clipped", "gated", "averaged", "undo", "trade")
    }
    return update(
        name,
        dtype,
        rounding,
        state,
        grad_dtype=draw([dtype, dtype, *FLOAT_DTYPES]),
        copy_dtype=draw([None, None, *FLOAT_DTYPES]),
        masked=draw([False, False, True]),
        **flags,
    )


def every_kernel():
    """Each rule with each weight and state format, the norms, and each format's conversions.

    Weight and state formats meet in every pair, though not under every rule.
    """
    generator = random.Random(0)
    for name in RULES:
        states = cycle(generator.sample(STATE_DTYPES, len(STATE_DTYPES)))
        for dtype, rounding in WEIGHTS.values():
            state = F64 if dtype is F64 and generator.random() < 0.5 else next(states)
            yield update_kernel(_drawn(name, dtype, rounding, state, generator.choice))
    yield from map(square_sum_kernel, FLOAT_DTYPES)
    moments = [
        moment_format(*arguments)
        for arguments in product((*STATE_DTYPES, F64), (False, True), (False, True))
    ]
    for format in dict.fromkeys([*WEIGHTS, *moments]):
        yield conversion_kernel(format, Nearest(F32))
        yield conversion_kernel(Nearest(F32), format)
    # DeepSpeed's fused classes keep 16-bit moments as they keep weights.
    for name, dtype in product(["adamw", "lion", "uncorrected lamb"], (BF16, F16)):
        plain = update(name)
        moments = tuple((key, Flushed(Nearest(dtype))) for key, _ in plain.states)
        yield update_kernel(Update(plain.trace, Nearest(dtype), dtype, moments))
    # These run on the host, and so meet SYCL only under HOSTSTEP_TARGET.
    for decoupled, half_moments in product((False, True), repeat=2):
        variant = deepspeed_rules.inverse_adam(decoupled, True, half_moments)
        moments = tuple((key, Flushed(Nearest(F32))) for key in variant.moments)
        yield update_kernel(Update(variant.trace, Nearest(F32), F32, moments))
    yield from (allreduce_kernel(dtype, 2, average=True) for dtype in FLOAT_DTYPES)
    yield staging_kernel(streaming=True)


SAMPLES = {
    "adamw": update("adamw"),
    "amsgrad-bf16-int8": update(
        "amsgrad", BF16, "compensated", INT8, undo=True, clipped=True, gated=True
    ),
    "adam-fp16-bf16": update("adam", F16, "compensated", BF16, grad_dtype=F32),
    "adam-fp64": update("adam", F64, state=F64, clipped=True, averaged=True),
    "adagrad-fp16-int8": update("adagrad", F16, "stochastic", INT8, copy_dtype=BF16),
    "adagrad-bf16": update("adagrad", BF16, grad_dtype=F64, masked=True),
    "lion-bf16-bf16": update("lion", BF16, "stochastic", BF16, copy_dtype=F16),
    "lion-fp16": update("lion", F16, undo=True),
    "sgd-bf16": update("nesterov", BF16, "compensated", undo=True, trade=True),
    "lamb": update("lamb"),
    "lamb-bf16-int8": update("uncorrected lamb", BF16, "compensated", INT8),
}
"""Every format and option at least once."""

_draw = random.Random(1).choice
OTHER_SAMPLES = {
    name: update(name, *_draw(list(WEIGHTS.values())), _draw(STATE_DTYPES)) for name in _OTHER_RULES
}
"""The other rules, each in formats drawn at random. They meet only the tests of arithmetic."""


def named_numbers(step, lr=OPTIONS["lr"]):
    """All that a formula can read, but for the gradient's factor."""
    numbers = numbers_of(OPTIONS)
    numbers |= noise_scalars(2**63 + 2**31 + 5, step) | _CELLS
    return numbers | {"lr": lr, "state.step": step - 1.0}


def scalars(kernel, step, lr=OPTIONS["lr"]):
    """As the interpreter works them out."""
    numbers = named_numbers(step, lr) | {"grad.factor": GRAD_FACTOR}
    return {source: work_out(formula_for(source), numbers) for source in kernel.scalars}


def set_scalars(row, numbers):
    for place, source in enumerate(row.kernel.scalars):
        row.scalars[place] = numbers[source]
    return row


def shape_of(kernel, buffer, shape):
    if buffer in kernel.results:
        return (1,)
    return (buffer.length(math.prod(shape)),) if buffer.per_block or buffer.uniform else shape


def fresh_tensors(kernel, shape):
    """Random weights and gradients, and zeros for the rest."""
    tensors = [torch.zeros(shape_of(kernel, b, shape), dtype=b.dtype) for b in kernel.buffers]
    tensors[0].normal_()
    tensors[1].normal_()
    for buffer, tensor in zip(kernel.buffers, tensors, strict=True):
        if buffer.dtype is torch.bool:
            tensor.bernoulli_()
        elif buffer.uniform:
            tensor.fill_(UNIFORM)
    return tensors


def assert_same_bits(actual, expected, name=""):
    """NaN payloads aside."""
    actual, expected = actual.cpu().flatten(), expected.cpu().flatten()
    if expected.is_floating_point():
        assert torch.equal(actual.isnan(), expected.isnan()), name
        kept = ~expected.isnan()
        actual, expected = actual[kept].view(torch.uint8), expected[kept].view(torch.uint8)
    assert torch.equal(actual, expected), name
