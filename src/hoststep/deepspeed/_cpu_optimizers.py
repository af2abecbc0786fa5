"""DeepSpeed's three CPU optimizers."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from hoststep._optim.base import evaluate
from hoststep._placement.checks import Naming, check_addressable, check_writable
from hoststep._placement.interrupts import Uninterrupted
from hoststep._state.checkpoint import loading
from hoststep._step import sparse
from hoststep.deepspeed import cpu_adam
from hoststep.deepspeed._optimizer import Closure, DropInOptimizer, Group, Step
from hoststep.deepspeed._rollback import roll_back
from hoststep.deepspeed._rules import Variant, adagrad, adam, lion
from hoststep.deepspeed._settings import finite, of_group
from hoststep.deepspeed._updates import HOST, Contract, conformed, update_one

_SUBGROUPS = "hoststep_subgroups"
_Gathered = tuple[sparse.Selection, tuple[Tensor, Tensor], list[Tensor]]
"""The entries that a sparse gradient names; the weight and its sum; and those entries of each."""
_CopyPlan = tuple[
    int, Callable[[Tensor, int, int], Tensor], Callable[[Tensor, int, int, Tensor], Any]
]


class _CpuOptimizer(DropInOptimizer):
    _contract = Contract(HOST, mixed=True)
    _pickled: ClassVar[tuple[str, ...]] = ("fp32_optimizer_states",)

    def __init__(self, params: ParamsT, defaults: dict[str, Any], fp32_states: bool) -> None:
        super().__init__(params, defaults)
        self.fp32_optimizer_states = fp32_states

    def _state_dtype(self, weight: Tensor) -> torch.dtype:
        return torch.float32 if self.fp32_optimizer_states else weight.dtype


class DeepSpeedCPUAdam(_CpuOptimizer):
    """Adam, or with `adamw_mode` AdamW, for fp32, fp16 and bf16 weights on the CPU.

    Moments are fp32, or with `fp32_optimizer_states=False` have their weight's dtype. 16-bit
    values are rounded to nearest, as in DeepSpeed; `hoststep.AdamW` keeps their small updates.

    >>> weight = torch.ones(2, requires_grad=True)
    >>> weight.grad = torch.ones(2)
    >>> DeepSpeedCPUAdam([weight], lr=0.1).step()
    >>> weight.detach()
    tensor([0.9000, 0.9000])
    """

    _pickled = ("fp32_optimizer_states", "adam_w_mode", "_unclaimed")

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "amsgrad": amsgrad,
        }
        super().__init__(model_params, defaults, fp32_optimizer_states)
        self.adam_w_mode = adamw_mode
        self._unclaimed: dict[int, Tensor] = {}

    def _variant(self, group: Group) -> Variant:
        return adam(bool(self.adam_w_mode), bool(group.get("bias_correction")))

    def step(
        self,
        closure: Closure | None = None,
        grad_scale: float = 1.0,
        bf16_copy: _CopyPlan | None = None,
    ) -> Any:
        """Takes one step, with the gradients times `grad_scale`.

        `bf16_copy` is `(piece_numel, before_piece, after_piece)`. Each weight is then updated in
        flat pieces: `before_piece(weight, start, count)` gives a bf16 tensor, the update also
        writes the new weights there, and `after_piece(weight, start, count, that_tensor)` follows.
        """
        loss = evaluate(closure)
        with self._lock:
            if bf16_copy is None:
                self._step_all(float(grad_scale))
            else:
                self._step_in_pieces(finite("the gradient's scale", grad_scale), *bf16_copy)
            self._unclaimed = {}
        return loss

    @torch.no_grad()
    def _step_in_pieces(
        self,
        grad_scale: float,
        piece_numel: int,
        before_piece: Callable[[Tensor, int, int], Tensor],
        after_piece: Callable[[Tensor, int, int, Tensor], Any],
    ) -> None:
        length, step = self.aligned_piece_numel(piece_numel), Step(self)
        for index, weight, grad in step.with_gradients():
            moments = step.advance(index, grad_scale)
            step.given[index] = weight, grad, *moments
        step.prepare()  # Every weight is checked before the first is written.
        whole = {
            i: conformed(step.variants[i], given) for i, given in enumerate(step.given) if given
        }
        for index, (weight, _, *moments) in whole.items():
            if not all(tensor.is_contiguous() for tensor in (weight, *moments)):
                raise ValueError(
                    f"{step.name_of(index)}: bf16_copy needs a contiguous weight and moments"
                )
        for index, tensors in whole.items():
            weight, flat = step.weights[index][1], [tensor.reshape(-1) for tensor in tensors]
            with Uninterrupted():
                for start in range(0, len(flat[0]), length):
                    pieces = [tensor[start : start + length] for tensor in flat]
                    copy = before_piece(weight, start, len(pieces[0]))
                    if getattr(copy, "dtype", None) is not torch.bfloat16:
                        raise TypeError("before_piece must return a tensor of torch.bfloat16")
                    update_one(
                        step.name_of(index),
                        step.variants[index],
                        (*pieces, copy),
                        step.numbers[index] or (),
                    )
                    after_piece(weight, start, len(pieces[0]), copy)
                step.commit(weight)

    def copy_supported(self) -> bool:
        """Whether `step` takes `bf16_copy`: always."""
        return cpu_adam.adam_copy_supported()

    def grad_scale_supported(self) -> bool:
        """Whether `step` takes `grad_scale`: always."""
        return cpu_adam.adam_grad_scale_supported()

    def aligned_piece_numel(self, piece_numel: int) -> int:
        """The length of `bf16_copy`'s pieces. Any length gives the same bits."""
        return max(cpu_adam.adam_block_numel(), piece_numel)

    def _subgroup(self, step: Step, subgroup_id: int) -> tuple[int, Tensor, Tensor] | None:
        """The one weight that has a gradient, between its index and that gradient."""
        found = list(step.with_gradients())
        if len(found) > 1:
            raise ValueError(
                f"a subgroup has the state of one tensor, but {len(found)} have gradients"
            )
        if not found:
            return None
        # DeepSpeed's checkpoints file subgroups and weights alike under integers. Where either
        # would fit, the first use after loading tells which it was.
        owner = self._unclaimed.pop(subgroup_id, None)
        if owner is not None and self.state.get(owner) and subgroup_id not in self.state:
            self.state[subgroup_id] = self.state.pop(owner)  # type: ignore[index]
        return found[0]

    def step_subgroup(self, subgroup_id: int, closure: Closure | None = None) -> Any:
        """Steps the one weight that has a gradient, with the state kept under `subgroup_id`."""
        loss = evaluate(closure)
        with self._lock:
            step = Step(self)
            if found := self._subgroup(step, subgroup_id):
                index, weight, grad = found
                step.given[index] = weight, grad, *step.advance(index, subgroup=subgroup_id)
                step.run(step.prepare())
        return loss

    def rollback_subgroup(self, sub_group_id: int, closure: Closure | None = None) -> Any:
        """Inverts `step_subgroup`, up to rounding, given the same gradient and hyperparameters.

        Where there is no inverse it raises RuntimeError, and changes nothing.
        """
        loss = evaluate(closure)
        with self._lock:
            step = Step(self)
            found = self._subgroup(step, sub_group_id)
            state = self.state.get(sub_group_id, {})  # type: ignore[call-overload]
            if state.get("step", 0) < 1:
                raise RuntimeError(f"subgroup {sub_group_id} has no step to roll back")
            if found is None:
                raise RuntimeError(
                    f"rolling back subgroup {sub_group_id} needs its step's gradient"
                )
            index, weight, grad = found
            group = self._settings(step.weights[index][0])
            tensors = weight, grad, *map(state.get, self._moments)
            modes = bool(self.adam_w_mode), bool(group.get("bias_correction"))
            numbers = int(state["step"]) - 1, 1.0, *of_group(group)
            with Uninterrupted():
                roll_back("rollback_subgroup", *modes, tensors, numbers)
                state["step"] -= 1
        return loss

    def _saved_beside(self) -> dict[str, Any]:
        states: dict[Any, Any] = self.state
        subgroups = [key for key in states if isinstance(key, int) and states[key]]
        weights = chain.from_iterable(group["params"] for group in self.param_groups)
        for index, weight in enumerate(weights):
            if states.get(index) and states.get(weight):
                raise RuntimeError(
                    f"subgroup {index} and parameter {index} both have state, and a checkpoint has "
                    "one place for the two; use either step() or step_subgroup()"
                )
        return {_SUBGROUPS: subgroups} if subgroups else {}

    def _split_off_subgroups(
        self, checkpoint: dict[str, Any]
    ) -> tuple[dict[Any, Any], Mapping[Any, Any]]:
        """Our checkpoints list them. In DeepSpeed's, state under a key that is no weight's is one.

        Only beside such state can a flat moment of the wrong length be another. An engine's
        subgroups are flat, and take turns in the place of one weight.
        """
        listed = loading.parameters(self.param_groups, checkpoint["param_groups"])
        weights = {loading.as_index(key): weight for _, weight, key, _ in listed}
        found = {
            key: saved
            for key, saved in checkpoint["state"].items()
            if isinstance(loading.as_index(key), int) and loading.holds_any(saved, self._moments)
        }
        indices = {loading.as_index(key) for key in found}
        certain = {*checkpoint.get(_SUBGROUPS, ()), *(indices - weights.keys())}

        def is_subgroups(index: int, saved: Mapping[str, Any]) -> bool:
            shape = getattr(saved.get("exp_avg"), "shape", ())
            return index in certain or (
                bool(certain) and len(shape) == 1 and shape != weights[index].shape
            )

        keys = {key for key, saved in found.items() if is_subgroups(loading.as_index(key), saved)}
        rest = {key: saved for key, saved in checkpoint["state"].items() if key not in keys}
        return {loading.as_index(key): found[key] for key in found if key in keys}, rest

    def _after_load(self) -> None:
        weights = chain.from_iterable(group["params"] for group in self.param_groups)
        self._unclaimed = dict(enumerate(weights))


class DeepSpeedCPULion(_CpuOptimizer):
    """Lion for weights on the CPU. Dtypes are as in `DeepSpeedCPUAdam`."""

    _moments = ("exp_avg",)

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(model_params, defaults, fp32_optimizer_states)

    def _variant(self, group: Group) -> Variant:
        return lion()

    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        self._step_all()
        return loss


class DeepSpeedCPUAdagrad(_CpuOptimizer):
    """Adagrad for weights on the CPU. Dtypes are as in `DeepSpeedCPUAdam`.

    A sparse gradient updates, and decays, only the entries that it names.
    """

    _moments = ("exp_avg_sq",)

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0,
        amsgrad: bool = False,
        fp32_optimizer_states: bool = True,
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(model_params, defaults, fp32_optimizer_states)

    def _variant(self, group: Group) -> Variant:
        return adagrad()

    @torch.no_grad()
    def step(self, closure: Closure | None = None) -> Any:
        loss = evaluate(closure)
        gathered: dict[int, _Gathered] = {}

        def scatter() -> None:
            for selection, wholes, parts in gathered.values():
                for whole, part in zip(wholes, parts, strict=True):
                    selection.put(whole, part)

        with self._lock:
            step = Step(self)
            for index, weight, grad in step.with_gradients():
                (total,) = step.advance(index)
                if grad.is_sparse:
                    total = step.adopt(index, step.conform(index)).get("exp_avg_sq", total)
                    with Naming(step.name_of(index)):
                        rows, grad = _named_entries(weight, grad, total)
                    if id(weight) not in gathered:  # Listed twice, it steps twice on one copy.
                        selection, wholes = sparse.Selection(rows), (weight, total)
                        gathered[id(weight)] = selection, wholes, list(map(selection.take, wholes))
                    weight, total = gathered[id(weight)][2]
                step.given[index] = weight, grad, total
            step.run(step.prepare(), scatter)
        return loss


def _named_entries(weight: Tensor, grad: Tensor, total: Any) -> tuple[Any, Tensor]:
    """torch will gather and scatter these, and does not look whether their memory is there."""
    for role, tensor in (("weight", weight), ("exp_avg_sq", total)):
        check_addressable(tensor, role)
        check_writable(tensor, role)
    if grad.shape != weight.shape:
        raise ValueError("a sparse gradient must have the weight's shape")
    return sparse.named_entries(grad)
