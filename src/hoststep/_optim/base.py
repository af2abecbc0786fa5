"""An optimizer's groups, its step, and rollback."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.optim.optimizer import Optimizer, ParamsT

from hoststep._kernels import Rule
from hoststep._optim import groups
from hoststep._options import (
    FORMAT_VERSION,
    VERSION_KEY,
    Options,
    in_group,
    parameter_name,
    read_loss_scale,
)
from hoststep._placement.checks import Naming
from hoststep._placement.copies import drop_copies
from hoststep._placement.uncompiled import uncompiled
from hoststep._state import lookup
from hoststep._state.conform import conformed
from hoststep._state.storage import storage_for
from hoststep._state.tensors import StateDict, state_device
from hoststep._step.roster import needs_of
from hoststep._step.stepper import Stepper

_ORDINALS = "_hoststep_ordinals"
UNSCALED = 1.0


def _gets_fp16_gradient(param: Tensor) -> bool:
    if param.grad is None:
        return param.requires_grad and param.dtype is torch.float16
    return param.grad.dtype is torch.float16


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
    _needs_own_class: ClassVar[bool] = False
    """It has methods that its rule depends on, so it cannot be a group's rule in another class."""
    _holds_average = _in_backward = False

    def __init__(self, params: ParamsT, *args: Any, **kwargs: Any) -> None:
        try:
            given = self._signature.bind(params, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}() {error}") from None
        spec = self._options
        listed = (name for name in spec.defaults if name not in spec.unlisted)
        defaults = spec.parsed({name: given.get(name, spec.defaults[name]) for name in listed})
        budget = spec.read(defaults)["device_budget"]
        self._lock = threading.RLock()
        super().__init__(params, spec.held(defaults) | {VERSION_KEY: FORMAT_VERSION})
        if budget is not None and not any(group["offload"] for group in self.param_groups):
            raise ValueError(
                f"Invalid device_budget={defaults['device_budget']!r}: what does not fit goes to "
                "the host, so it needs offload=True"
            )
        self._start_stepper({})

    def _start_stepper(self, ordinals: dict[Tensor, int]) -> None:
        rule_of = functools.partial(groups.rule_of, type(self), self.defaults)
        self._stepper: Stepper = Stepper(rule_of, ordinals, vars(self).get("_stepper"))
        self._stepper.plan(self.param_groups, self.state)
        self._stepper.route_gradients(self.param_groups)  # A backward comes before the first step.

    @property
    def state(self) -> Any:
        """A step that a GPU may skip has been counted in advance. This puts the counts right."""
        own = vars(self)
        if "_stepper" in own:
            own["_stepper"].settle()
        if "state" not in own:  # A wrapper that derives from this class then looks further.
            raise AttributeError("state")
        return own["state"]

    @state.setter
    def state(self, states: Any) -> None:
        vars(self)["state"] = states

    @staticmethod
    def _check_group(group: Mapping[str, Any]) -> None:
        """Raises if a new group with this class's rule has options that do not suit its weights."""

    def _class_of(self, group: Mapping[str, Any]) -> type["BaseOptimizer"]:
        """The class whose rule a param group follows."""
        kind: type[BaseOptimizer] = groups.class_of(type(self), group)
        return kind

    def _options_of(self, group: Mapping[str, Any]) -> Options:
        """The options that a param group has, with their defaults."""
        return groups.rule_of(type(self), self.defaults, group)[1]

    def _placed(self, param: Tensor, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """A group's options, with "offload" as it is for this one of its weights."""
        return {**options, "offload": False} if id(param) in self._stepper.budget.kept else options

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {_ORDINALS: self._stepper.ordinals.known}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        ordinals = state.pop(_ORDINALS, {})
        super().__setstate__(state)
        vars(self).setdefault("_lock", threading.RLock())
        self._start_stepper(dict(ordinals))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_in_backward("add_param_group()")
        if isinstance(param_group, dict):
            param_group.update(
                groups.completed(type(self), self.defaults, self.param_groups, param_group)
            )
        foreign = self.defaults.keys() - set(param_group) - {VERSION_KEY}
        super().add_param_group(param_group)
        for name in foreign & self._rule.parameters.keys():  # torch has put in all of the defaults.
            if name not in self._class_of(param_group)._rule.parameters:
                del param_group[name]
        if "_stepper" in vars(self):
            self._stepper.route_gradients(self.param_groups)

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
            self._stepper.step(self.param_groups, vars(self)["state"], scale, overflowed)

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
        return self._stepper.around.norm.value()

    @property
    def step_skipped(self) -> bool:
        """Whether the last step was skipped for a gradient that was not finite."""
        self._stepper.settle()
        return self._stepper.skipped

    @uncompiled
    def rollback(self) -> None:
        """Puts weights, state and step counts back, bit for bit, as before the last step."""
        with self._lock:
            self._refuse_under_average("rollback()")
            drop_copies(self._weights())
            self._stepper.roll_back(self.state)

    def _weights(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _each(self, visit: Callable[[Tensor, StateDict, Mapping[str, Any]], Any]) -> list[Any]:
        """Visits each parameter, with its state and its options."""
        results = []
        with self._lock:
            self._refuse_in_backward("reading the state")
            for index, group in enumerate(self.param_groups):
                options = self._options_of(group).running().read(group, in_group(index))
                for position, param in enumerate(group["params"]):
                    with Naming(parameter_name(group, index, position)):
                        state = self.state.get(param, {})
                        results.append(visit(param, state, self._placed(param, options)))
        return results

    def master_weights(self) -> list[Tensor]:
        """Copies of the weights at full precision, in parameter order."""
        return self._each(master_weight)

    def memory(self) -> dict[str, int]:
        """The bytes of state on the "device", which is wherever the weights are, and on the "host".

        It counts what the first step will create, and under FSDP2 this rank's shards.
        """
        with self._lock:
            self._refuse_in_backward("memory()")
            self._stepper.read_groups(self.param_groups, self.state)
            needs = needs_of(self._stepper.rule_of, self.param_groups, self.state)
            found = {"device": 0, "host": 0}
            for key, _, nbytes, may_leave in {need.key: need for need in needs}.values():
                leaves = may_leave and key not in self._stepper.budget.kept
                found["host" if leaves else "device"] += nbytes
            return found

    def share_memory(self) -> None:
        """Creates the state now, in shared memory, for training from several processes."""

        def share(param: Tensor, state: StateDict, options: Mapping[str, Any]) -> None:
            storage = storage_for(param, self._class_of(options)._rule, options)
            self.state[param] = state = conformed(param, state, storage, options)
            for key in (*(buffer.name for buffer in storage.buffers), *storage.lines):
                state[key].share_memory_()

        self._each(share)


def master_weight(param: Tensor, state: StateDict, options: Mapping[str, Any]) -> Tensor:
    return lookup.master_weight(param, state, options["rounding"], state_device(param, options))
