"""DeepSpeed's FusedAdam and FusedLion, for CPU and XPU tensors."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from hoststep._optim.base import evaluate
from hoststep.deepspeed._optimizer import Closure, DropInOptimizer, Group
from hoststep.deepspeed._rules import Variant, adam, lion
from hoststep.deepspeed._settings import check
from hoststep.deepspeed._updates import HOST_OR_XPU, Contract


class _FusedOptimizer(DropInOptimizer):
    _contract = Contract(HOST_OR_XPU, mixed=True)

    def __init__(self, params: ParamsT, defaults: dict[str, Any], set_grad_none: bool) -> None:
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def _new_state(self, group: Group, weight: Tensor) -> dict[str, Any]:
        # Older checkpoints count steps in the group.
        return super()._new_state(group, weight) | {"step": group.get("step", 0)}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """By default, does as `set_grad_none` says."""
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(
        self,
        closure: Closure | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        grad_scaler: None = None,
    ) -> Any:
        """Takes one step. DeepSpeed has retired the arguments after `closure`, so they raise."""
        if any(old is not None for old in (grads, output_params, scale, grad_norms, grad_scaler)):
            raise RuntimeError(f"{type(self).__name__}.step() takes only a closure")
        loss = evaluate(closure)
        self._step_all()
        return loss

    def _convert(self, checkpoint: dict[str, Any]) -> tuple[dict[Any, Any], list[Group]]:
        """DeepSpeed counts only on a group's last tensor. The others stay where they started."""
        states, groups = super()._convert(checkpoint)
        for group, saved in zip(self.param_groups, groups, strict=True):
            start = int(saved.get("step", 0))
            counted = [states[w] for w in group["params"] if "step" in states.get(w, ())]
            count = max([start, *(state["step"] for state in counted)])
            for state in counted:
                if state["step"] <= start:
                    state["step"] = count
        return states, groups


class FusedAdam(_FusedOptimizer):
    """Adam, or with `adam_w_mode` AdamW, for fp32, fp16 and bf16 weights on the CPU or an XPU.

    Moments have their weight's dtype. 16-bit values are rounded to nearest, as in DeepSpeed;
    `hoststep.AdamW` keeps their small updates.
    """

    _pickled = ("set_grad_none", "adam_w_mode")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        check(defaults | {"amsgrad": amsgrad})
        super().__init__(params, defaults, set_grad_none)
        self.adam_w_mode = int(bool(adam_w_mode))

    def _variant(self, group: Group) -> Variant:
        return adam(bool(self.adam_w_mode), bool(group.get("bias_correction")))


class FusedLion(_FusedOptimizer):
    """Lion for weights on the CPU or an XPU. Dtypes are as in `FusedAdam`."""

    _moments = ("exp_avg",)
    _pickled = ("set_grad_none",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, defaults, set_grad_none)

    def _variant(self, group: Group) -> Variant:
        return lion()
