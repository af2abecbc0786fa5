"""An optimizer's groups, its step, and rollback."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.optim.optimizer import Optimizer, ParamsT

from hoststep._kernels import Rule, numbers_of
from hoststep._options import (
    FORMAT_VERSION,
    VERSION_KEY,
    WHOLE,
    Options,
    check_agreement,
    in_group,
    parameter_name,
    read_loss_scale,
    without_unused,
)
from hoststep._placement.checks import Naming
from hoststep._placement.uncompiled import uncompiled
from hoststep._state import stored
from hoststep._state.conform import conformed
from hoststep._state.storage import storage_for
from hoststep._state.tensors import WEIGHT_DTYPES, StateDict, state_device
from hoststep._step.stepper import Stepper

_ORDINALS = "_hoststep_ordinals"
UNSCALED = 1.0


def _gets_fp16_gradient(param: Tensor) -> bool:
    if param.grad is None:
        return param.requires_grad and param.dtype is torch.float16
    return param.grad.dtype is torch.float16


def _split_off_names(group: dict[str, Any]) -> None:
    """torch does this itself only from 2.6 on."""
    if not isinstance(group["params"], Tensor | set):
        group["params"] = given = list(group["params"])
        if given and all(isinstance(pair, tuple) for pair in given):
            group["param_names"], group["params"] = map(list, zip(*given, strict=True))


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class BaseOptimizer(Optimizer):
    """What the other parts of `HostOptimizer` build on."""

    rule: ClassVar[Callable[..., Any]]
    """The function that it was made from, which also runs on real tensors."""
    _rule: ClassVar[Rule]
    _options: ClassVar[Options]
    _signature: ClassVar[inspect.Signature]
    _fixed: ClassVar[Mapping[str, Any]] = {}
    """Options that its name decides, so that neither the constructor nor a checkpoint does."""
    _holds_average = _in_backward = False

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        try:
            given = self._signature.bind(params, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}() {error}") from None
        defaults = self._options.parsed(
            {name: given.get(name, default) for name, default in self._options.defaults.items()}
        )
        self._options.read(defaults)
        self._lock = threading.RLock()
        super().__init__(params, self._options.held(defaults) | {VERSION_KEY: FORMAT_VERSION})
        self._stepper = Stepper(self._rule, self._own_options, {})
        self._stepper.route_gradients(
            self.param_groups
        )  # The first backward comes before any step.

    @property
    def _own_options(self) -> Options:
        return replace(self._options, defaults={**self._options.defaults, **self.defaults})

    def _class_of(self, group: Mapping[str, Any]) -> type["BaseOptimizer"]:
        """The class whose rule a param group follows."""
        return type(self)

    def _options_of(self, group: Mapping[str, Any]) -> Options:
        """The options that a param group has, with their defaults."""
        return self._own_options

    def _placed(self, param: Tensor, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A group's options, with "offload" as it is for this one of its weights."""
        return options

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {_ORDINALS: self._stepper.ordinals.known}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        ordinals = state.pop(_ORDINALS, {})
        super().__setstate__(state)
        vars(self).setdefault("_lock", threading.RLock())
        # A load comes through here too, and gradients may be waiting on the host.
        offload = self._stepper.offload if "_stepper" in vars(self) else None
        self._stepper = Stepper(self._rule, self._own_options, dict(ordinals), offload)
        self._stepper.route_gradients(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            where, spec = in_group(len(self.param_groups)), self._own_options
            param_group.update(self._options.parsed(param_group, where))
            # A checkpoint may have changed the whole optimizer's options since construction.
            first = self.param_groups[0] if self.param_groups else self.defaults
            whole = {name: first.get(name, spec.defaults[name]) for name in WHOLE}
            options = spec.read(whole | param_group, where)
            check_agreement(spec.read(whole), options, where)
            param_group.update(without_unused(whole))
            _split_off_names(param_group)
            self._try_rule(param_group, options)
        self._refuse_in_backward("add_param_group()")
        super().add_param_group(param_group)
        if "_stepper" in vars(self):
            self._stepper.route_gradients(self.param_groups)

    def _try_rule(self, group: dict[str, Any], options: Mapping[str, Any]) -> None:
        """So that a mistake in the rule, or options that it refuses, show before training."""
        params = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        numbers = numbers_of(options)
        trained = (
            p
            for p in params
            if isinstance(p, Tensor) and p.requires_grad and p.dtype in WEIGHT_DTYPES
        )
        for param in {param.dim(): param for param in trained}.values():
            trace = storage_for(param, self._rule, options).trace
            try:
                error = trace.error_for(numbers)
            except KeyError:  # It depends on the step or the weight, so the step will tell.
                continue
            if error:
                raise error

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch's wrapper costs as much as a small step, so it runs only when it has work."""
        observed = Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            watched = (
                self._optimizer_step_pre_hooks
                or self._optimizer_step_post_hooks
                or torch_optimizer._global_optimizer_pre_hooks
                or torch_optimizer._global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            return (observed if watched else func)(self, *args, **kwargs)

        return step

    @overload
    def step(self, closure: None = None, *, loss_scale: float | Tensor = 1.0) -> None: ...

    @overload
    def step(self, closure: Callable[[], Any], *, loss_scale: float | Tensor = 1.0) -> Any: ...

    def step(
        self, closure: Callable[[], Any] | None = None, *, loss_scale: float | Tensor = UNSCALED
    ) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returned.

        Gradients are divided by `loss_scale` on the way, and are never modified.
        """
        loss = evaluate(closure)
        self._take_step(loss_scale)
        return loss

    @uncompiled
    def _take_step(self, loss_scale: float | Tensor) -> None:
        scale = UNSCALED if loss_scale is UNSCALED else read_loss_scale(loss_scale)
        # GradScaler sets these two for the length of the call.
        overflowed = bool(getattr(self, "found_inf", False))
        scaler_scale = getattr(self, "grad_scale", None)
        if scaler_scale is not None and not overflowed:
            scale = read_loss_scale(scale * scaler_scale)
        with self._lock:
            self._refuse_under_average("step()")
            self._stepper.step(self.param_groups, self.state, scale, overflowed)

    def _refuse_in_backward(self, action: str) -> None:
        if self._in_backward:
            raise RuntimeError(f"{action} inside step_in_backward() would meet half of a step")

    def _refuse_under_average(self, action: str) -> None:
        self._refuse_in_backward(action)
        if self._holds_average:
            raise RuntimeError(f"{action} inside ema_applied() would be lost when the block ends")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling and skipping to `step`.

        It cannot unscale fp16 gradients itself, and `rollback` must know of a skipped step.
        Otherwise no: Lightning then refuses to clip, and Accelerate misses skipped steps.
        """
        return any(
            group.get("undo") or any(map(_gets_fp16_gradient, group["params"]))
            for group in self.param_groups
        )

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm, unscaled and unclipped. None if it took no norm."""
        return self._stepper.norm and self._stepper.norm.as_tensor()

    @property
    def step_skipped(self) -> bool:
        """Whether the last step was skipped for a gradient that was not finite."""
        return self._stepper.skipped

    @uncompiled
    def rollback(self) -> None:
        """Puts weights, state and step counts back, bit for bit, as before the last step."""
        with self._lock:
            self._refuse_under_average("rollback()")
            self._stepper.roll_back(self.state)

    def _each(self, visit: Callable[[Tensor, StateDict, Mapping[str, Any]], Any]) -> list[Any]:
        """Visits each parameter, with its state and its options."""
        results = []
        with self._lock:
            self._refuse_in_backward("reading the state")
            every = self._own_options.running().read_all(self.param_groups)
            for index, (group, options) in enumerate(zip(self.param_groups, every, strict=True)):
                for position, param in enumerate(group["params"]):
                    with Naming(parameter_name(group, index, position)):
                        results.append(visit(param, self.state.get(param, {}), options))
        return results

    def master_weights(self) -> list[Tensor]:
        """Copies of the weights at full precision, in parameter order."""
        return self._each(master_weight)

    def share_memory(self) -> None:
        """Creates the state now, in shared memory, for training from several processes."""

        def share(param: Tensor, state: StateDict, options: Mapping[str, Any]) -> None:
            storage = storage_for(param, self._rule, options)
            self.state[param] = state = conformed(param, state, storage, options)
            for key in (*(buffer.name for buffer in storage.buffers), *storage.lines):
                state[key].share_memory_()

        self._each(share)


def master_weight(param: Tensor, state: StateDict, options: Mapping[str, Any]) -> Tensor:
    return stored.master_weight(param, state, options["rounding"], state_device(param, options))
