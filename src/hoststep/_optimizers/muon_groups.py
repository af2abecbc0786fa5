"""Sorts a model's weights into those for Muon and those for AdamW."""

import contextlib
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

Part = nn.Module | Tensor | str
Parts = Part | Iterable[Part]

_HEAD = re.compile(r"(\w+_)?head|classifier|score")
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_LAYERS = nn.Linear, *_CONVOLUTIONS, *_TRANSPOSED_CONVOLUTIONS
_WRAPPERS = re.compile(
    r"^((module|_orig_mod|base_model\.model)\.)+"
    r"|(?<=\.)(_orig_mod|_checkpoint_wrapped_module|base_layer)\."
)
"""What DDP, torch.compile, PEFT and activation checkpointing add to a name."""


def _is_a(module: nn.Module, pattern: str) -> bool:
    """By the name of its class or of a base, since other libraries' classes cannot be imported."""
    return any(re.search(pattern, kind.__name__) for kind in type(module).__mro__)


def _reading(module: nn.Module, name: str, weight: Tensor) -> dict[str, Any] | None:
    """The options with which Muon sees this weight's matrices. None if it is no linear map.

    AdamW suits any weight, so it gets whatever is not recognised.
    """
    if weight.dim() < 2 or weight.is_complex() or "bias" in name:
        return None
    if _is_a(module, r"Embedding(Bag)?$|Norm"):
        return None
    if isinstance(module, _TRANSPOSED_CONVOLUTIONS):
        reading: dict[str, Any] = {"as_matrix": "flatten", "transposed": True}
    elif isinstance(module, _CONVOLUTIONS):
        reading = {"as_matrix": "flatten"}
    elif weight.dim() == 3 and _is_a(module, "Expert|MoE|Moe"):
        transposed = getattr(module, "is_transposed", False)  # transformers' mark.
        reading = {"as_matrix": "batch"} | ({"transposed": True} if transposed else {})
    elif weight.dim() == 2 and "weight" in name:
        reading = {"transposed": True} if _is_a(module, "^Conv1D$") else {}
    else:
        return None
    flat = reading.get("as_matrix") == "flatten"
    sides = (weight.shape[0], weight.shape[1:].numel()) if flat else weight.shape[-2:]
    return reading if min(sides) > 1 else None


def _heads(model: nn.Module) -> list[nn.Module]:
    """Those that the model declares or that have a head's name, or else its last layer."""
    heads, last = [], []
    adapted: set[nn.Module] = set()
    for path, module in model.named_modules():
        if hasattr(type(module), "get_output_embeddings"):
            with contextlib.suppress(NotImplementedError, AttributeError):
                heads.append(module.get_output_embeddings())
        # PEFT keeps a layer and its adapters, or its trained copy, in one module.
        wraps = bool({"base_layer", "modules_to_save"} & dict(module.named_children()).keys())
        if module not in adapted and (
            wraps or isinstance(module, _LAYERS) or _is_a(module, "^Conv1D$")
        ):
            adapted.update(module.modules())
            last = [module]
            heads += last if _HEAD.fullmatch(path.rpartition(".")[2]) else []
    return [head for head in heads if isinstance(head, nn.Module)] or last


def _weights_of(model: nn.Module, parts: Parts, argument: str) -> Iterator[Tensor]:
    named = list(model.named_parameters(remove_duplicate=False))
    own = {weight for _, weight in named}
    for part in [parts] if isinstance(parts, nn.Module | Tensor | str) else parts:
        if isinstance(part, str):
            found: list[Tensor] = [
                weight
                for name, weight in named
                for spelling in (name, _WRAPPERS.sub("", name))
                if fnmatchcase(f".{spelling}.", f"*.{part}.*")
            ]
        elif isinstance(part, nn.Module | Tensor):
            found = [part] if isinstance(part, Tensor) else list(part.parameters())
        else:
            raise TypeError(f"{argument} takes modules, weights and names, not {part!r}")
        if own.isdisjoint(found):
            shown = repr(part) if isinstance(part, str) else f"a {type(part).__name__}"
            raise ValueError(f"{argument} has {shown}, which matches no weight of the model")
        yield from found


def muon_groups(
    model: nn.Module,
    *,
    head: Parts | None = None,
    exclude: Parts = (),
    muon: Mapping[str, Any] | None = None,
    adamw: Mapping[str, Any] | None = None,
) -> list[dict[str, Any]]:
    """Param groups that give a model's hidden matrices to `Muon`, and the rest to `AdamW`.

    Muon gets the weights of linear, attention, recurrent and convolutional layers, and stacked
    experts, with one group for each way to read them as matrices. The last group has embeddings,
    the output head, tied weights, norms, biases and anything else. Frozen weights are left out.

    Args:
        head: the output layer, in the forms that `exclude` takes; `()` if there is none. By
            default it is what `get_output_embeddings()` gives and any layer named `head`,
            `*_head`, `classifier` or `score`. Failing those, it is the model's last layer.
        exclude: more for AdamW: modules, weights, or names such as "router" or "layers.0.*.gate".
        muon, adamw: options for the groups of each, such as `{"lr": 0.02}`.

    Example:
        >>> import torch, hoststep
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
        >>> groups = hoststep.muon_groups(model, muon={"lr": 0.02})
        >>> [(group["rule"], len(group["params"])) for group in groups]
        [('Muon', 1), ('AdamW', 3)]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"muon_groups() takes the model itself, not a {type(model).__name__}")
    if {"params", "rule"} & {*(muon or ()), *(adamw or ())}:
        raise ValueError("muon_groups() chooses each group's 'params' and 'rule'; leave them out")
    readings: dict[Tensor, dict[str, Any] | None] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(weight, nn.parameter.UninitializedParameter):
                raise ValueError("a lazy module has no shapes yet; run the model once first")
            is_tied = weight in readings
            readings[weight] = None if is_tied else _reading(module, name, weight)
    if head is None:
        head = [weight for module in _heads(model) for weight in module.parameters()]
    for_adamw = {*_weights_of(model, head, "head"), *_weights_of(model, exclude, "exclude")}

    matrices: dict[tuple[tuple[str, Any], ...], list[Tensor]] = {}
    rest = []
    for trained in (weight for weight in readings if weight.requires_grad):
        if (reading := readings[trained]) is None or trained in for_adamw:
            rest.append(trained)
        else:
            matrices.setdefault(tuple(reading.items()), []).append(trained)
    if not matrices:
        warnings.warn(
            "muon_groups() found no hidden matrix to train, so Muon gets no weight", stacklevel=2
        )
    groups = [
        {"params": matrices[reading], "rule": "Muon", **(muon or {}), **dict(reading)}
        for reading in sorted(matrices)
    ]
    return groups + [{"params": rest, "rule": "AdamW", **(adamw or {})}] * bool(rest)
