"""What DeepSpeed's six classes share: their state, their checkpoints and one launch a step."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hoststep._options import parameter_name
from hoststep._placement import shards
from hoststep._placement.checks import Naming, is_addressable
from hoststep._placement.interrupts import Uninterrupted
from hoststep._probe.table import Given
from hoststep._state import lookup
from hoststep._state.checkpoint import foreign, loading, saving
from hoststep._step import engines
from hoststep.deepspeed._rules import Variant
from hoststep.deepspeed._settings import Numbers, check, finite, of_group
from hoststep.deepspeed._updates import Contract, Updates

Closure = Callable[[], Any]
Group = dict[str, Any]


def shaped_like(weight: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """DeepSpeed's ops ask only for a moment's length, so a live one may have been flattened."""

    def is_flat(value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape == (weight.numel(),) != weight.shape

    flat = [name for name in ("exp_avg", "exp_avg_sq") if is_flat(state.get(name))]
    return {**state, **{name: state[name].view(weight.shape) for name in flat}}


class Step:
    """One call's updates. New state and step counts are kept only once the launch has run."""

    def __init__(self, optimizer: "DropInOptimizer") -> None:
        self._optimizer = optimizer
        self.weights = [
            (group, weight) for group in optimizer.param_groups for weight in group["params"]
        ]
        settings = {id(group): optimizer._settings(group) for group in optimizer.param_groups}
        self._of_groups = {
            key: (optimizer._variant(own), of_group(own)) for key, own in settings.items()
        }
        self.variants = [self._of_groups[id(group)][0] for group, _ in self.weights]
        self.given: Given = [None] * len(self.weights)
        self.numbers: list[Numbers | None] = [None] * len(self.weights)
        self._counts: dict[int, tuple[Any, dict[str, Any], int]] = {}
        """By the id of a state's key: the key, the state, and its count after this step."""

    def with_gradients(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        for index, (_, weight) in enumerate(self.weights):
            if (grad := weight.grad) is not None:
                yield index, weight, grad

    def name_of(self, index: int) -> str:
        for number, group in enumerate(self._optimizer.param_groups):
            if index < len(group["params"]):
                return parameter_name(group, number, index)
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
                state = optimizer._new_state(group, weight) | state
            count = int(state["step"])
        if count < 0:
            raise ValueError(f"{self.name_of(index)}: steps count from 1, but step is {count + 1}")
        self._counts[id(key)] = key, state, count + 1
        self.numbers[index] = count, grad_scale, *self._of_groups[id(group)][1]
        return [state.get(name) for name in optimizer._moments]

    def conform(self, index: int) -> dict[str, Tensor]:
        """New tensors for those of a weight's own moments that a user has cast, moved or flattened.

        Raises for one of another shape, which a kernel would take if only its length were right.
        """
        optimizer, weight = self._optimizer, self.weights[index][1]
        if id(weight) not in self._counts:  # It has a subgroup's.
            return {}
        state, converted = self._counts[id(weight)][1], {}
        for name in optimizer._moments:
            moment = state.get(name)
            if not (isinstance(moment, Tensor) and is_addressable(shards.local(moment))):
                continue  # The launch's checks say what is wrong.
            usable = moment.dtype in (torch.float32, weight.dtype)
            if not (usable and moment.device == weight.device and moment.shape == weight.shape):
                with Naming(self.name_of(index)), torch.inference_mode(False), torch.no_grad():
                    converted[name] = optimizer._copy_of(shaped_like(weight, state), name, weight)
        return converted

    def adopt(self, index: int, converted: dict[str, Tensor]) -> dict[str, Any]:
        """Puts what `conform` gave in the weight's state, and gives that."""
        state = self._counts[id(self.weights[index][1])][1]
        state.update(converted)
        return state

    def _prepare(self) -> Any:
        return self.updates.prepare(self.variants, self.given, self.name_of)

    def prepare(self) -> Any:
        """Checks every tensor. Python looks at the moments only if one of them has changed."""
        optimizer = self._optimizer
        if optimizer._updates is None or len(optimizer._updates.table.slots) != len(self.weights):
            optimizer._updates = Updates(optimizer._contract, len(self.weights))
        self.updates, given = optimizer._updates, self.given.copy()
        with suppress(TypeError, ValueError):
            _, waves = prepared = self._prepare()
            if waves is None:
                return prepared
        optimizer._updates = None  # Its slots may now fit a moment that is about to be refused.
        names = optimizer._moments
        first_place: dict[int, int] = {}  # A weight may be listed twice.
        converted: dict[int, dict[str, Tensor]] = {}
        for index, tensors in enumerate(given):
            if tensors:
                first = first_place.setdefault(id(self.weights[index][1]), index)
                if first == index:
                    converted[index] = self.conform(index)
                moments = map(converted[first].get, names, tensors[2:])
                self.given[index] = *tensors[:2], *moments, *tensors[2 + len(names) :]
        prepared, optimizer._updates = self._prepare(), self.updates
        for index in filter(converted.get, converted):
            self.adopt(index, converted[index])
        return prepared

    def commit(self, only: Tensor | None = None) -> None:
        states = self._optimizer.state
        for key, state, count in (
            self._counts.values() if only is None else [self._counts[id(only)]]
        ):
            state["step"] = count
            states[key] = state

    def run(self, prepared: Any, afterwards: Callable[[], None] | None = None) -> None:
        states = self._optimizer.state
        with Uninterrupted():
            if not states and engines.is_only_making_state():
                states.update((key, state) for key, state, _ in self._counts.values())
                return
            self.updates.run(prepared, self.numbers)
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

    def _settings(self, group: Group) -> Group:
        """Its options, and those that `check` refuses. A group built by hand may lack some."""
        names = *self.defaults, "amsgrad", "maximize"
        return self.defaults | {name: group[name] for name in names if name in group}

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
            check(self._settings(param_group))
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._pickled}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_lock", threading.RLock())

    def state_dict(self) -> dict[str, Any]:
        def convert(saved: dict[str, Any]) -> dict[str, Any]:
            states = dict(saved["state"])
            for _, weight, key, _ in loading.parameters(self.param_groups, saved["param_groups"]):
                if self.state.get(weight):
                    states[key] = shaped_like(weight, states[key])
            groups = saving.plain_groups(saved["param_groups"], self.defaults)
            return saved | {"state": states, "param_groups": groups} | self._saved_beside()

        with self._lock:
            return saving.save_whole(self, convert)

    def _saved_beside(self) -> dict[str, Any]:
        return {}

    def _copy_of(self, state: Mapping[str, Any], name: str, like: Tensor) -> Tensor:
        moment = lookup.find_shaped(state, name, tuple(like.shape))
        if not moment.is_floating_point():
            raise TypeError(f"state {name!r} has dtype {moment.dtype}, but must be floating-point")
        if not shards.same_sharding(moment, like):
            raise ValueError(f"state {name!r} must be sharded as the weight is")
        return moment.detach().to(like.device, self._state_dtype(like), copy=True)

    def _loaded_state(self, saved: Mapping[str, Any], weight: Tensor | None) -> dict[str, Any]:
        """`weight` is None for a subgroup's state, which has a shape of its own."""
        # DeepSpeed's CPU Lion keeps a second moment, and never uses it.
        others = {k: v for k, v in saved.items() if k not in (*self._moments, "exp_avg_sq")}
        state: dict[str, Any] = loading.copy_of_users_own(others, None)
        if "step" not in saved and not loading.holds_any(saved, self._moments):
            return state
        if missing := [name for name in self._moments if not isinstance(saved.get(name), Tensor)]:
            raise ValueError(f"its state has no {' or '.join(missing)}")
        like = saved[self._moments[0]] if weight is None else weight
        state["step"] = int(lookup.read_step(saved)) if "step" in saved else 0
        return state | {name: self._copy_of(saved, name, like) for name in self._moments}

    def _convert(self, checkpoint: dict[str, Any]) -> tuple[dict[Any, Any], list[Group]]:
        loading.check_groups(self.param_groups, checkpoint)
        groups = [self.defaults | saved for saved in checkpoint["param_groups"]]
        for group in groups:
            check(self._settings(group), running=True)
        subgroups, rest = self._split_off_subgroups(checkpoint)
        claimed, states = loading.claim_states(self.param_groups, checkpoint | {"state": rest})
        if not claimed:
            loading.refuse_strays(states, self._moments)
        for index, weight, saved, name in claimed:
            with Naming(f"cannot load the checkpoint: {name}"):
                begun = loading.holds_any(saved, self._moments)
                saved_group = checkpoint["param_groups"][index]
                counted = foreign.with_count(saved, saved_group) if begun else saved
                states[weight] = self._loaded_state(counted, weight)
                foreign.check_is_ours(saved, saved_group, self._moments, self.defaults, begun)
        for key, saved in subgroups.items():
            with Naming(f"cannot load the checkpoint: subgroup {key}"):
                states[key] = self._loaded_state(saved, None)
        return states, groups

    def _split_off_subgroups(
        self, checkpoint: dict[str, Any]
    ) -> tuple[dict[Any, Any], Mapping[Any, Any]]:
        """The checkpoint's state that can only be subgroups', and the rest."""
        return {}, checkpoint["state"]

    def _after_load(self) -> None:
        pass

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's checkpoints, and those of DeepSpeed's class of the same name.

        One that does not fit is refused whole.
        """
        with self._lock:
            loading.load_whole(self, state_dict, self._convert, self._after_load)
