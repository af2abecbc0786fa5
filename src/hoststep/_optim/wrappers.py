"""What Lightning, Accelerate and DeepSpeed do to an optimizer, and how it stays right."""

import contextlib
import functools
import inspect
import sys
from collections import UserDict, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import Optimizer

from hoststep._optim.checkpoints import Checkpointing
from hoststep._step.engines import calling, calling_zero

_SET_FROM_OUTSIDE = "state", "param_groups", "defaults", "grad_scale", "found_inf"
"""GradScaler sets the last two for the length of a step."""


def _forwarded_attribute(name: str) -> property:
    return property(
        lambda self: getattr(self.optimizer, name),
        lambda self, value: setattr(self.optimizer, name, value),
        lambda self: delattr(self.optimizer, name),
    )


def _forwarded_method(name: str, member: Any) -> Any:
    @functools.wraps(member)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.optimizer, name)(*args, **kwargs)

    return method


def _gradient_hooks(strategy: Any) -> Iterator[str]:
    """The names of the overrides of `on_before_optimizer_step`. Fabric has no such hook."""
    if module := getattr(strategy, "lightning_module", None):
        for owner in (module, *module.trainer.callbacks):
            defined = getattr(owner.on_before_optimizer_step, "__qualname__", "")
            if defined.rpartition(".")[0] not in ("ModelHooks", "Callback"):
                yield f"{type(owner).__name__}.on_before_optimizer_step"


@contextlib.contextmanager
def _step_in_backward(wrapper: Any, **options: Any) -> Iterator[None]:
    """The block, with what the wrapper's own `step()` does around a step."""
    own, strategy = vars(wrapper), wrapper._strategy
    precision = getattr(strategy, "precision_plugin", None) or strategy.precision
    plainly = "call backward and then step()"
    if getattr(precision, "scaler", None) is not None:
        raise RuntimeError(
            "Lightning's GradScaler needs every gradient before the first update, and "
            f"step_in_backward() would have freed them; use bf16, or {plainly}"
        )
    for hook in _gradient_hooks(strategy):
        raise RuntimeError(
            f"{hook} expects every gradient, and under step_in_backward() they never "
            f"exist together; remove it, or {plainly}"
        )
    if "_on_before_step" in own:  # These two count Lightning's global_step.
        wrapper._on_before_step()
    with wrapper.optimizer.step_in_backward(**options):
        yield
    if "_on_after_step" in own:
        wrapper._on_after_step()
    for callback in own.get("_callbacks", ()):  # Fabric's.
        if hasattr(callback, "on_after_optimizer_step"):
            callback.on_after_optimizer_step(strategy=strategy, optimizer=wrapper.optimizer)


class _PlacedStates(defaultdict[Any, Any]):
    """After a load Lightning moves all state to the GPU, where offloaded state may not fit.

    The load has already put each tensor where it belongs, so Lightning is shown none.
    """

    def items(self) -> Any:
        caller = sys._getframe(1)
        moves = caller.f_code.co_name == "_optimizer_to_device"
        if moves and torch.device(caller.f_locals.get("device", "cpu")).type != "cpu":
            return ()
        return super().items()

    def __reduce__(self) -> Any:
        return defaultdict, *super().__reduce__()[1:]


class Wrappable(Checkpointing):
    def __init_subclass__(cls, **options: Any) -> None:
        """Lightning's and Fabric's wrappers derive from the class of what they wrap. A method that
        ran on one would set its attributes there, where the optimizer's step never sees them.
        """
        super().__init_subclass__(**options)
        wrapper = cls.__bases__[0]
        if issubclass(wrapper, Optimizer) or not (
            hasattr(wrapper, "__getattr__") and hasattr(wrapper, "optimizer")
        ):
            return
        for name in {*dir(cls), *_SET_FROM_OUTSIDE} - {*dir(wrapper), *vars(cls)}:
            member = inspect.getattr_static(cls, name, None)
            if name in _SET_FROM_OUTSIDE or isinstance(member, property):
                setattr(cls, name, _forwarded_attribute(name))
            elif inspect.isfunction(member) and not name.startswith("_"):
                setattr(cls, name, _forwarded_method(name, member))
        if "lightning" in wrapper.__module__:
            cls.step_in_backward = _step_in_backward  # type: ignore[attr-defined]

    def state_dict(self, *, portable: bool = False) -> dict[str, Any]:
        saved = super().state_dict(portable=portable)
        if calling("accelerate.optimizer", "AcceleratedOptimizer", "__init__") is not None:
            # prepare() moves whatever it finds in dicts to the GPU, and then loads that.
            saved["state"] = UserDict(saved["state"])
        elif calling_zero() is not None:
            # From a universal checkpoint ZeRO-3 gives one count to all weights. If that were a
            # tensor, each of their steps would advance it.
            saved["state"] = {
                key: state | {"step": int(state["step"])} if "step" in state else state
                for key, state in saved["state"].items()
            }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if not sys.modules.keys().isdisjoint(("lightning", "pytorch_lightning")):
            self.state = _PlacedStates(dict, self.state)
