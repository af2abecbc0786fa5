"""DeepSpeed's FusedLamb, for CPU and XPU tensors."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from hoststep._optim.base import evaluate
from hoststep._placement import shards
from hoststep._state.checkpoint import loading
from hoststep._step.engines import refuse_layer_norms
from hoststep._step.executor import read_numbers
from hoststep.deepspeed._optimizer import Closure, DropInOptimizer, Group, Step
from hoststep.deepspeed._rules import Variant, lamb
from hoststep.deepspeed._settings import check, finite
from hoststep.deepspeed._updates import HOST_OR_XPU, Contract

_Tensors = Iterable[Tensor | None] | Iterable[Sequence[Tensor | None] | None]


def _for_each_weight(name: str, rows: Sequence[Any], groups: list[Group]) -> list[Any]:
    """Flattens one row a group. A row is a list, or one value for the whole group."""
    if len(rows) != len(groups):
        raise ValueError(f"{name} is for {len(rows)} groups, but there are {len(groups)}")
    flat: list[Any] = []
    for row, group in zip(rows, groups, strict=True):
        length = len(group["params"])
        if isinstance(row, list | tuple) and len(row) != length:
            raise ValueError(f"{name} has {len(row)} entries for a group of {length} parameters")
        flat += row if isinstance(row, list | tuple) else [row] * length
    return flat


def _tensor_rows(tensors: _Tensors | None, groups: list[Group]) -> list[Any]:
    """A flat list of tensors stands for the only group."""
    if tensors is None:
        return [None] * len(groups)
    rows = list(tensors)
    return [rows] if any(isinstance(row, Tensor) for row in rows) else rows


def _coefficient(group: Group, weight_sum: float, direction_sum: float) -> float:
    if not weight_sum or not direction_sum:
        return 1.0
    return float(
        min(max(math.sqrt(weight_sum / direction_sum), group["min_coeff"]), group["max_coeff"])
    )


class FusedLamb(DropInOptimizer):
    """DeepSpeed's LAMB, for weights on the CPU or an XPU. `hoststep.Lamb` is the paper's.

    With the moments m and v of step t, not corrected for bias::

        u = m / (sqrt(v) + eps) + weight_decay * p
        r = clamp(norm(p) / norm(u), min_coeff, max_coeff), or 1 if either norm is 0
        p -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * r * u

    Dtypes are as in `FusedAdam`.
    """

    _contract = Contract(HOST_OR_XPU, mixed=True, measured=True)
    _pickled = ("eps_mode", "_coefficients")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
        }
        check(defaults | {"amsgrad": amsgrad})
        super().__init__(params, defaults)
        self.eps_mode = 0 if eps_inside_sqrt else 1
        self._coefficients: list[float] = []

    def _variant(self, group: Group) -> Variant:
        return lamb(bool(group.get("bias_correction")), self.eps_mode == 0)

    def _convert(self, checkpoint: dict[str, Any]) -> tuple[dict[Any, Any], list[Group]]:
        states, groups = super()._convert(checkpoint)
        pairs = zip(self.param_groups, groups, strict=True)
        if any(old.get("max_grad_norm") and not new["max_grad_norm"] for old, new in pairs):
            loading.warn_of_lost_guard("max_grad_norm")
        return states, groups

    def step(
        self,
        closure: Closure | None = None,
        grads: _Tensors | None = None,
        output_params: _Tensors | None = None,
        scale: float = 1.0,
        grad_norms: Sequence[float | Sequence[float] | None] | None = None,
    ) -> Any:
        """Takes one step, with the gradients divided by `scale`.

        `grads` replace the weights' own, and `output_params` receive copies of the new weights.
        Each is a list for every group, or one flat list if there is one group.

        `max_grad_norm` clips by `grad_norms`, which has for each group a norm, or a list of one
        for each weight, before the division by `scale`. By default it is that of all gradients.
        """
        if finite("scale", scale) <= 0:
            raise ValueError(f"scale must be positive, not {scale}")
        loss = evaluate(closure)
        groups = self.param_groups
        weights = [(group, weight) for group in groups for weight in group["params"]]
        refuse_layer_norms("FusedLamb", (weight for _, weight in weights))
        if any(shards.is_sharded(weight) for _, weight in weights):
            raise TypeError("FusedLamb takes no norms across ranks; use hoststep.Lamb for DTensors")
        given = _for_each_weight("grads", _tensor_rows(grads, groups), groups)
        given = [w.grad if g is None else g for (_, w), g in zip(weights, given, strict=True)]
        copies = _for_each_weight("output_params", _tensor_rows(output_params, groups), groups)
        rows = [None] * len(groups) if grad_norms is None else grad_norms
        norms = _for_each_weight("grad_norms", rows, groups)

        with self._lock:
            self._step(given, copies, norms, float(scale))
        return loss

    def _step(self, grads: list[Any], copies: list[Any], norms: list[Any], scale: float) -> None:
        step = Step(self)
        active = [index for index, grad in enumerate(grads) if grad is not None]
        for index in active:
            copy = [] if copies[index] is None else [copies[index]]
            step.given[index] = step.weights[index][1], grads[index], *step.advance(index), *copy
        prepared = step.prepare()
        slots = [step.updates.table.slots[index] for index in active]

        @cache
        def whole_norm() -> float:
            rows = {place: slot.norm_row for place, slot in enumerate(slots) if slot.norm_row}
            return float(step.updates.norm.measure(rows, len(slots))[0])

        settings = {id(group): self._settings(group) for group in self.param_groups}
        groups = [settings[id(step.weights[index][0])] for index in active]
        for index, group in zip(active, groups, strict=True):
            divisor, limit = scale, group["max_grad_norm"]
            if limit > 0:
                found = whole_norm() if norms[index] is None else float(norms[index])
                divisor *= max(1.0, (found / scale + 1e-6) / limit)
            count, _, *rest = step.numbers[index] or ()
            step.numbers[index] = count, finite("the gradient's scale", 1 / divisor), *rest

        def note_coefficients() -> None:
            sums = iter(read_numbers([x for slot in slots for x in slot.job.scratch.values()]))
            self._coefficients = [_coefficient(group, next(sums), next(sums)) for group in groups]

        step.run(prepared, note_coefficients)

    def get_lamb_coeffs(self) -> list[float]:
        """The ratio r of each weight that the last step updated."""
        return list(self._coefficients)
