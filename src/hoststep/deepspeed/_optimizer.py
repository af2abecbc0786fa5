"""What DeepSpeed's six classes share: their state, their checkpoints and one launch a step."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hoststep._placement.checks import Naming
from hoststep._step import loading, saving, stored
from hoststep._step.interrupts import Uninterrupted
from hoststep._step.table import Given
from hoststep.deepspeed._rules import Variant
from hoststep.deepspeed._settings import Numbers, check, finite, of_group
from hoststep.deepspeed._updates import Contract, Updates

Closure = Callable[[], Any]
Group = dict[str, Any]


def evaluate(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


class Step:
    """One call's updates. New state and step counts are kept only once the launch has run."""

    def __init__(self, optimizer: "DropInOptimizer") -> None:
        self._optimizer = optimizer
        self.weights = [
            (group, weight) for group in optimizer.param_groups for weight in group["params"]
        ]
        self._of_groups = {
            id(g): (optimizer._variant(g), of_group(g)) for g in optimizer.param_groups
        }
        self.variants = [self._of_groups[id(group)][0] for group, _ in self.weights]
        self.given: Given = [None] * len(self.weights)
        self.numbers: list[Numbers | None] = [None] * len(self.weights)
        self._counts: dict[int, tuple[Any, dict[str, Any], int]] = {}

    def with_gradients(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        for index, (_, weight) in enumerate(self.weights):
            if (grad := weight.grad) is not None:
                yield index, weight, grad

    def name_of(self, index: int) -> str:
        for number, group in enumerate(self._optimizer.param_groups):
            if index < len(group["params"]):
                return f"parameter {index} of group {number}"
            index -= len(group["params"])
        raise IndexError(index)

    def advance(
        self, index: int, grad_scale: float = 1.0, subgroup: int | None = None
    ) -> list[Any]:
        """Sets the numbers of a weight's next step, and gives its moments, or a subgroup's."""
        optimizer, (group, weight) = self._optimizer, self.weights[index]
        key = weight if subgroup is None else subgroup
        if id(key) in self._counts:  # It is listed twice, and so steps twice.
            _, state, count = self._counts[id(key)]
        else:
            state = optimizer.state.get(key) or {}  # type: ignore[arg-type]
            if "step" not in state:
                state = {**state, **optimizer._new_state(group, weight)}
            count = int(state["step"])
        if count < 0:
            raise ValueError(f"{self.name_of(index)}: steps count from 1, but step is {count + 1}")
        self._counts[id(key)] = key, state, count + 1
        self.numbers[index] = count, grad_scale, *self._of_groups[id(group)][1]
        return [state.get(name) for name in optimizer._moments]

    def prepare(self) -> Any:
        optimizer = self._optimizer
        if optimizer._updates is None or len(optimizer._updates.table.slots) != len(self.weights):
            optimizer._updates = Updates(optimizer._contract, len(self.weights))
        self.updates = optimizer._updates
        return self.updates.prepare(self.variants, self.given, self.name_of)

    def commit(self, only: Tensor | None = None) -> None:
        states = self._optimizer.state
        for key, state, count in (
            self._counts.values() if only is None else [self._counts[id(only)]]
        ):
            state["step"] = count
            states[key] = state

    def run(
        self, prepared: Any, afterwards: Callable[[], None] | None = None, hints: int = 0
    ) -> None:
        with Uninterrupted():
            self.updates.run(prepared, self.numbers, hints)
            self.commit()
            if afterwards is not None:
                afterwards()


class DropInOptimizer(torch.optim.Optimizer):
    """A tensor's state is an int "step" and its moments, made at its first step."""

    _contract: ClassVar[Contract]
    _moments: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    _pickled: ClassVar[tuple[str, ...]]
    """Attributes, beyond those that torch keeps."""
    _updates: Updates | None = None

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        check(defaults)
        self._lock = threading.RLock()
        super().__init__(params, defaults)

    def _variant(self, group: Group) -> Variant:
        raise NotImplementedError

    def _state_dtype(self, weight: Tensor) -> torch.dtype:
        return weight.dtype

    def _new_state(self, group: Group, weight: Tensor) -> dict[str, Any]:
        dtype = self._state_dtype(weight)
        with torch.inference_mode(False):
            return {"step": 0} | {
                name: torch.zeros_like(weight, dtype=dtype) for name in self._moments
            }

    def _step_all(self, grad_scale: float = 1.0) -> None:
        finite("the gradient's scale", grad_scale)
        with self._lock:
            step = Step(self)
            for index, weight, grad in step.with_gradients():
                step.given[index] = weight, grad, *step.advance(index, grad_scale)
            step.run(step.prepare())

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            check(self.defaults | param_group)
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_lock", threading.RLock())

    def state_dict(self) -> dict[str, Any]:
        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            return saved | {"param_groups": saving.plain_groups(saved["param_groups"])}

        with self._lock, self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def _loaded_state(self, saved: Mapping[str, Any], weight: Tensor | None) -> dict[str, Any]:
        """`weight` is None where the state may be a subgroup's, which has a shape of its own."""
        if missing := [name for name in self._moments if not isinstance(saved.get(name), Tensor)]:
            raise ValueError(f"its state has no {' or '.join(missing)}")
        # DeepSpeed's CPU Lion keeps a second moment, and never uses it.
        others = {k: v for k, v in saved.items() if k not in (*self._moments, "exp_avg_sq")}
        state = copy.deepcopy(others) | {"step": int(stored.read_step({"step": 0, **saved}))}
        like = saved[self._moments[0]] if weight is None else weight
        for name in self._moments:
            # ZeRO's flat state has only the weight's length.
            flat = saved[name].dim() == 1 and saved[name].numel() == like.numel()
            moment = stored.find_shaped(
                saved, name, tuple(saved[name].shape if flat else like.shape)
            )
            if not moment.is_floating_point():
                raise TypeError(
                    f"state {name!r} has dtype {moment.dtype}, but must be floating-point"
                )
            state[name] = moment.to(like.device, self._state_dtype(like), copy=True)
        return state

    def _convert(self, checkpoint: dict[str, Any]) -> tuple[dict[Any, Any], list[Group]]:
        loading.check_groups(self.param_groups, checkpoint)
        groups = [self.defaults | saved for saved in checkpoint["param_groups"]]
        for group in groups:
            check(group)
        claimed, unclaimed = loading.claim_states(self.param_groups, checkpoint)
        states: dict[Any, Any] = {}
        for _, weight, saved, name in claimed:
            with Naming(f"cannot load the checkpoint: {name}"):
                states[weight] = self._loaded_state(
                    saved, None if self._may_be_subgroups(weight, saved) else weight
                )
        for key, saved in unclaimed.items():
            if str(key).isdecimal() and saved:
                with Naming(f"cannot load the checkpoint: subgroup {key}"):
                    key, saved = int(key), self._loaded_state(saved, None)
            states[key] = saved
        return states, groups

    def _may_be_subgroups(self, weight: Tensor, saved: Mapping[str, Any]) -> bool:
        return False

    def _after_load(self) -> None:
        pass

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's checkpoints, and those of DeepSpeed's class of the same name.

        One that does not fit is refused whole.
        """
        with self._lock:
            loading.load_whole(self, state_dict, self._convert, self._after_load)
