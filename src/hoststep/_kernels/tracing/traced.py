"""The stand-in that a rule computes with, and what one run of a rule has recorded."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from numbers import Real
from typing import Any, NoReturn, TypeVar

import torch

from hoststep._ir import BOOL, F64, Type, Value, constant, scalar, select
from hoststep._kernels.state import all_dims
from hoststep._kernels.tracing.aliases import Memory, Pair
from hoststep._kernels.tracing.sites import Site, current_site

Dims = frozenset[int]
"""The weight's dimensions along which a tensor varies."""

ANY_SHAPE = ("opaque", "torch_call", "result")
"""The values that need not have the weight's shape, as long as no arithmetic uses them."""

OPERATIONS: dict[str, Callable[..., Any]] = {}
"""By torch's name. Each is a function and a method, and with an underscore works in place."""

_SPELLINGS = {
    "absolute": "abs",
    "negative": "neg",
    "sgn": "sign",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "true_divide": "div",
    "power": "pow",
    "arctan": "atan",
    "arctan2": "atan2",
    "rint": "round",
    "fix": "trunc",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
}
"""Other names that torch or NumPy has for them."""

_REAL_TENSOR = (
    "a real tensor cannot be used in a rule; write a plain number, or declare the tensor as a "
    "hoststep.State"
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def named(*names: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OPERATIONS.update(dict.fromkeys(names, function))
        return function

    return register


class RuleError(TypeError):
    """A rule does something that cannot become a kernel."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if run := CURRENT_RUN.get():
            run.refusals.append(self)


def as_float(value: Value, type: Type) -> Value:
    if value.op == "opaque":
        raise RuleError(
            f"state.{value.attr} is opaque, so a rule can only pass it to a torch_call; do the "
            "arithmetic inside the call"
        )
    return select(value, constant(1, type), 0.0) if value.type is BOOL else value.to(type)


@dataclass
class Findings:
    """What the runs of one trace have noticed, on any path."""

    apart: set[Pair] = field(default_factory=set)
    """The tensors of torch calls that must not share memory."""
    results: dict[Hashable, bool] = field(default_factory=dict)
    """For each call's site and place, whether the rule computes with that result."""
    shrunk: dict[str, Dims] = field(default_factory=dict)
    """The states that end a step with fewer dimensions than they are declared with."""
    shapes: list[Dims] = field(default_factory=list)
    """Each shape that the rule has asked for, or that a sum, a call or a draw has met."""


@dataclass(frozen=True)
class Setting:
    """What all the runs of one trace share."""

    type: Type
    """That of the arithmetic."""
    ndim: int
    tests_flags: bool = False
    """The rule has `is True` somewhere, so a comparison of numbers must give a real bool."""
    attributes: set[str] = field(default_factory=set)
    """Collects the names that the rule gives to getattr()."""
    replaced: Mapping[Hashable, Any] = field(default_factory=dict)
    """For a trial of whether the rule minds: what an opaque state or a call's result is."""
    shrunk: Mapping[str, Dims] = field(default_factory=dict)
    """For a trial too: the dimensions with which these states begin the step."""
    found: Findings = field(default_factory=Findings)


@dataclass
class Run:
    """One way through a rule."""

    setting: Setting
    decide: Callable[[Value], bool]
    """Answers an `if` on numbers."""
    maxima: dict[Value, tuple[Value, ...]] = field(default_factory=dict)
    reads_shape: bool = False
    arguments: dict[Value, tuple[Value, ...]] = field(default_factory=dict)
    """Those of each torch call and total, by its placeholder."""
    results: dict[Hashable, Value] = field(default_factory=dict)
    """Those of its torch calls, by site and place."""
    measured: set[Value] = field(default_factory=set)
    """The results of torch calls whose shape the rule has asked for."""
    refusals: list[RuleError] = field(default_factory=list)
    """So that a `try` in the rule cannot hide one."""
    draws: Iterator[int] = field(default_factory=count)
    """Numbers the calls that draw random numbers."""
    _last_call: tuple[int, Site] = (0, ())
    _totals: Counter[Site] = field(default_factory=Counter)

    def next_call(self) -> tuple[int, Site]:
        """Names a torch call. Names grow along every path, so merged paths have no cycle."""
        (lap, last), site = self._last_call, current_site()
        self._last_call = lap + (site <= last), site
        return self._last_call

    def next_total(self) -> tuple[Site, int]:
        """Names a total by where it stands, and by how often a loop has reached it."""
        self._totals[site := current_site()] += 1
        return site, self._totals[site]

    @property
    def type(self) -> Type:
        return self.setting.type

    @property
    def ndim(self) -> int:
        return self.setting.ndim

    @property
    def all_dims(self) -> Dims:
        return all_dims(self.ndim)

    def given(self, name: str) -> Value:
        """The placeholder for a tensor that a rule is given."""
        return Value("input", self.type, attr=name)

    def number(self, name: str) -> Traced:
        return Traced(self, scalar(name, F64), None, is_immutable=True)

    def take(self, operand: Any) -> Traced:
        if isinstance(operand, Traced):
            return operand
        if getattr(operand, "ndim", None) == 0:  # As `torch.tensor(1.0)` or NumPy gives it.
            operand = operand.item()
        if isinstance(operand, bool):
            return Traced(self, constant(operand, BOOL), None, is_immutable=True)
        if isinstance(operand, Real):
            return Traced(self, constant(float(operand), F64), None, is_immutable=True)
        if isinstance(operand, torch.Tensor):
            raise RuleError(_REAL_TENSOR)
        raise RuleError(f"expected a tensor or a number, not {operand!r}")

    def apply(self, function: Callable[..., Value], *operands: Any, conditions: int = 0) -> Traced:
        """The first `conditions` operands are taken as truth values, and the rest as floats."""
        taken = list(map(self.take, operands))
        tensors = [operand.dims for operand in taken if operand.dims is not None]
        dims = Dims().union(*tensors) if tensors else None
        values = [
            operand.read(
                BOOL if place < conditions else self.type if dims else F64, dims is not None
            )
            for place, operand in enumerate(taken)
        ]
        immutable = all(operand.is_immutable for operand in taken)
        return Traced(self, function(*values), dims, immutable)


CURRENT_RUN: ContextVar[Run | None] = ContextVar("the run being traced", default=None)


def run_of(*operands: Any) -> Run:
    return next(operand.run for operand in operands if isinstance(operand, Traced))


def _operator(name: str, reflected: bool = False) -> Any:
    def method(*operands: Any) -> Any:
        return OPERATIONS[name](*(operands[::-1] if reflected else operands))

    return method


def _augmented(name: str) -> Any:
    def method(self: Traced, other: Any) -> Any:
        outgrows = self.dims is None and getattr(other, "dims", None)
        return getattr(self, name if self.is_immutable or outgrows else f"{name}_")(other)

    return method


def _comparison(name: str) -> Any:
    def method(self: Traced, other: Any) -> Any:
        comparable = isinstance(other, Traced | Real) or hasattr(type(other), "ndim")
        return OPERATIONS[name](self, other).settled() if comparable else NotImplemented

    return method


def _refusal(advice: str) -> Any:
    def method(*_: Any) -> NoReturn:
        raise RuleError(advice)

    return method


def _operation(name: str, spelt: str) -> Callable[..., Any]:
    name = _SPELLINGS.get(name, name)
    if name not in OPERATIONS:
        raise RuleError(
            f"{spelt} is not supported in a rule; write it with those in docs/rules.md, or move "
            "it into a function decorated with hoststep.torch_call"
        )
    return OPERATIONS[name]


class Traced:
    """A tensor, or with `dims` None a number. A number's value is a formula."""

    device = torch.device("cpu")
    is_sparse = False

    def __init__(
        self, run: Run, value: Value, dims: Dims | None, is_immutable: bool = False
    ) -> None:
        self.run, self._value, self.dims = run, value, dims
        self.is_immutable = is_immutable
        """`x += 1` then leaves other names for `x` alone, as with Python's numbers."""
        self.memory = Memory([self])

    @property
    def value(self) -> Value:
        self.run.setting.found.apart |= self.memory.doubts
        return self._value

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """isinstance() asks for it too, so only a rule's own question is refused."""
        asker = sys._getframe(1)
        package = asker.f_globals.get("__name__", "").partition(".")[0]
        is_library = package in sys.stdlib_module_names or package in ("torch", "numpy")
        if "__class__" in asker.f_code.co_names and not is_library:
            raise RuleError("__class__ cannot see through a traced value; write type(x)")
        return Traced

    def counted_dims(self) -> Dims:
        """Its dimensions, for an operation whose result depends on which it has."""
        self.run.setting.found.shapes.append(dims := self.dims or Dims())
        return dims

    def viewed_as(self, shown: Traced) -> Traced:
        """Makes `shown`, which is new, follow its writes in place, and the reverse."""
        if not self.is_immutable:
            shown.memory = self.memory
            self.memory.views.append(shown)
        return shown

    def settled(self) -> Any:
        """A condition on numbers as a real bool, if the rule may test it with `is`."""
        is_flag = self.is_immutable and self.value.type is BOOL
        return bool(self) if is_flag and self.run.setting.tests_flags else self

    def read(self, type: Type, in_kernel: bool) -> Value:
        value = self.value
        if type is BOOL and value.type is not BOOL:
            raise RuleError("expected a condition; write a comparison, such as x != 0")
        if self.dims is not None or not in_kernel:
            return value if type is BOOL else as_float(value, type)
        if value.op == "constant":
            return constant(value.attr, type)
        if type is BOOL:
            return scalar(as_float(value, F64), self.run.type).equals(1.0)
        return scalar(as_float(value, F64), type)

    @staticmethod
    def call(name: str, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """Does what torch's function of that name does."""
        run = run_of(*args, *kwargs.values(), out)
        args = tuple(run.take(x) if isinstance(x, torch.Tensor) else x for x in args)
        result = OPERATIONS[name](*args, **kwargs)
        if isinstance(out, torch.Tensor):
            raise RuleError(_REAL_TENSOR)
        return result if out is None else out.copy_(result)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = "Tensor.where" if function is torch.Tensor.where else function.__name__
        name = name.strip("_") if name.startswith("__") else name
        if name.endswith("_") and isinstance(args[0], torch.Tensor):
            raise RuleError(_REAL_TENSOR)
        _operation(name, f"torch.{name.replace('linalg_', 'linalg.')}")  # It may refuse.
        return cls.call(_SPELLINGS.get(name, name), *args, **kwargs or {})

    def __array_ufunc__(self, ufunc: Any, how: str, *args: Any, **kwargs: Any) -> Any:
        name = "eq" if ufunc.__name__ == "equal" else ufunc.__name__
        return _operation(name, f"numpy.{name}")(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        plain = name.removesuffix("_")
        operation = OPERATIONS.get(f"Tensor.{plain}") or _operation(plain, f"Tensor.{name}")

        def method(*args: Any, **kwargs: Any) -> Any:
            result = operation(self, *args, **kwargs)
            return self.copy_(result) if name.endswith("_") else result

        return method

    def copy_(self, source: Any) -> Traced:
        new = self.run.take(source).clone()
        for view in self.memory.views:
            view._write(new)
        self.memory.note_write()
        return self

    def _write(self, new: Traced) -> None:
        if (new.dims or Dims()) - (self.dims or Dims()):
            raise RuleError(
                "the result does not fit the tensor that it is written to; reduce it first, "
                "as in x.mean(-1, keepdim=True)"
            )
        dims = new.dims if self.dims is None else self.dims
        if self._value.type is BOOL:
            self._value = new.bool().read(BOOL, dims is not None)
        else:
            self._value = new.read(self.run.type if dims else F64, dims is not None)
        self.dims = dims

    fill_ = copy_

    def zero_(self) -> Traced:
        return self.copy_(0.0)

    @property
    def data(self) -> Traced:
        return self

    @property
    def dtype(self) -> torch.dtype:
        """That of the arithmetic, whatever the weight is stored in."""
        wide = self.run.type is F64
        return torch.bool if self._value.type is BOOL else torch.float64 if wide else torch.float32

    def assume_shape(self) -> None:
        """A call's result is known to have the weight's shape only if arithmetic uses it."""
        if as_float(self.value, self.run.type).op in ANY_SHAPE:  # It refuses opaque state.
            self.run.measured.add(self.value)

    @property
    def shape(self) -> tuple[Any, ...]:
        self.run.reads_shape = True
        self.assume_shape()
        if not (dims := self.counted_dims()):
            return ()
        sizes = range(self.run.ndim)
        return tuple(self.run.number(f"weight.size{d}") if d in dims else 1 for d in sizes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> bool:
        if self.dims is not None:
            raise RuleError(
                "an `if` cannot depend on a tensor's value; write torch.where(condition, a, b), "
                "with & and | in place of `and` and `or`"
            )
        return self.run.decide(self.value if self.value.type is BOOL else self.ne(0).value)

    def __invert__(self) -> Any:
        if self.is_immutable:  # To Python, ~True is -2.
            raise RuleError("~ is for a tensor's conditions; write `not` for those on numbers")
        return self.logical_not()

    def __copy__(self) -> Traced:
        return self.viewed_as(self.clone())

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __repr__(self) -> str:
        return "<traced number>" if self.dims is None else "<traced tensor>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add", True), _augmented("add")
    __sub__, __rsub__, __isub__ = _operator("sub"), _operator("sub", True), _augmented("sub")
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul", True), _augmented("mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __itruediv__, __ipow__ = _augmented("div"), _augmented("pow")
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __xor__ = __rxor__ = _operator("logical_xor")
    __imod__, __ifloordiv__ = _augmented("remainder"), _augmented("floor_divide")
    __iand__, __ior__ = _augmented("logical_and"), _augmented("logical_or")
    __ixor__ = _augmented("logical_xor")
    __neg__, __pos__ = _operator("neg"), _operator("positive")
    __abs__, __floor__, __ceil__ = _operator("abs"), _operator("floor"), _operator("ceil")
    __round__, __trunc__ = _operator("round"), _operator("trunc")
    __lt__, __le__, __gt__ = _comparison("lt"), _comparison("le"), _comparison("gt")
    __ge__, __eq__, __ne__ = _comparison("ge"), _comparison("eq"), _comparison("ne")
    __float__ = __int__ = __index__ = __hash__ = _refusal(
        "this would fix a value that can change from step to step; write it with operators and "
        "comparisons, as in x ** 0.5 or `if state.step <= 2:`, and give range() a literal"
    )
    __getitem__ = __setitem__ = __iter__ = __len__ = _refusal(
        "a tensor cannot be indexed in a rule; write torch.where(mask, a, b)"
    )
    __matmul__ = __rmatmul__ = _refusal(
        "@ is not supported in a rule; write row * column for an outer product, or move the "
        "product into a function decorated with hoststep.torch_call"
    )
