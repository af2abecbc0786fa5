"""The named races."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

import hoststep
from hoststep._cli.bench import compiled, peers
from hoststep._cli.bench.textbook import TextbookAdamW
from hoststep._cli.bench.workload import (
    HYPERPARAMETERS,
    MAX_GRAD_NORM,
    Contender,
    Habits,
    Shape,
    Workload,
    gpt2_shapes,
)

_ELEMENT_WISE = (
    *("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam"),
    *("RAdam", "Adamax", "Adadelta", "ASGD", "Rprop"),
)
_EMA_DECAY = 0.999


def our_optimizer(rule: str, workload: Workload, **options: Any) -> torch.optim.Optimizer:
    optimizer: type[torch.optim.Optimizer] = getattr(hoststep, rule)
    return optimizer(workload.groups(), **HYPERPARAMETERS.get(rule, {}) | options)


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    rule: str
    shapes: Sequence[Shape]
    rivals: Sequence[Contender]
    dtype: torch.dtype = torch.float32
    options: Mapping[str, Any] = field(default_factory=dict)
    by_default: bool = True
    habits: Habits = field(default_factory=Habits)
    ours: Callable[[Workload], torch.optim.Optimizer] | None = None
    """Stands in for the built-in optimizer."""

    @property
    def warm_up_steps(self) -> int:
        """RAdam's first five steps take a cheaper branch."""
        return 6 if self.rule == "RAdam" else 2

    def optimizer(self, workload: Workload) -> torch.optim.Optimizer:
        if self.ours:
            return self.ours(workload)
        return our_optimizer(self.rule, workload, **self.options)

    def shrunk(self, factor: int) -> "Case":
        """As many tensors, each with its first dimension divided by `factor`."""
        shapes = [(-(-rows // factor), *rest) for rows, *rest in self.shapes]
        habits = self.habits._replace(sparse_rows=-(-self.habits.sparse_rows // factor))
        return replace(self, shapes=shapes, habits=habits)

    def with_compiled_peer(self) -> "Case":
        """Only a plain fp32 case gains one."""
        plain = self.dtype is torch.float32 and not (self.options or self.ours or any(self.habits))
        if not plain or self.rule not in compiled.RULES:
            return self
        return replace(self, rivals=[*self.rivals, compiled.compiled(self.rule)])


def _our_adamw(name: str, **options: Any) -> Contender:
    return Contender(name, lambda work: our_optimizer("AdamW", work, **options).step, "reference")


def _flat_cases() -> list[Case]:
    flat, rules = [(2**26,)], ("AdamW", "Adagrad", "Lion")
    cases = [
        Case(f"flat-{rule.lower()}", f"{rule}, one fp32 tensor", rule, flat, peers.plain(rule))
        for rule in rules
    ]
    for rule in rules:
        lossy = [peer.as_reference(f"{peer.name}, no master") for peer in peers.plain(rule)]
        cases.append(
            Case(
                f"flat-{rule.lower()}-bf16",
                f"{rule}, one bf16 tensor, compensated",
                rule,
                flat,
                [*peers.with_masters(rule), *lossy],
                torch.bfloat16,
                by_default=rule == "AdamW",
            )
        )
    all_bf16 = Case(
        "flat-adamw-all-bf16",
        "AdamW, one bf16 tensor, bf16 state, stochastic rounding",
        "AdamW",
        flat,
        peers.plain("AdamW", fp32_optimizer_states=False),
        torch.bfloat16,
        {"state_dtype": torch.bfloat16, "rounding": "stochastic"},
        by_default=False,
    )
    return [*cases, all_bf16]


def _small_cases() -> list[Case]:
    def case(name: str, detail: str, shapes: Sequence[Shape], **more: Any) -> Case:
        return Case(name, f"AdamW, {detail}", "AdamW", shapes, peers.plain("AdamW"), **more)

    lora = [(8, 768)] * 448
    actor_and_critic = [(64, 8), (64,), (64, 64), (64,), (4, 64), (4,)] * 2
    installed = Case(
        "lora-installed",
        "DeepSpeed's own AdamW class on our op, LoRA",
        "AdamW",
        lora,
        [peer for peer in peers.plain("AdamW") if peer.name == "DeepSpeed"],
        by_default=False,
        ours=peers.deepspeed_on_our_op,
    )
    return [
        case("lora", "LoRA's 448 tensors of 8x768", lora),
        case("lora-half", "LoRA, a random half with gradients", lora, habits=Habits(half=True)),
        case("lora-groups", "LoRA, a group and an lr each", lora, habits=Habits(own_groups=True)),
        installed,
        case("small-policy", "a policy network's 12 tensors of 4 to 4,096", actor_and_critic),
        case("small-one", "one tensor of 4,096", [(4096,)]),
    ]


def _rule_cases() -> list[Case]:
    def case(name: str, title: str, rule: str, rivals: Sequence[Contender], **more: Any) -> Case:
        name, title = f"rule-{name.lower()}", f"{title}, GPT-2, fp32"
        return Case(name, title, rule, gpt2_shapes(), rivals, by_default=False, **more)

    def textbook(workload: Workload) -> torch.optim.Optimizer:
        return TextbookAdamW(workload.groups(), **HYPERPARAMETERS["AdamW"])

    built_in = [_our_adamw("built-in AdamW")._replace(role="peer")]
    averaging, ema = [peers.fused_then_average(_EMA_DECAY)], {"ema_decay": _EMA_DECAY}
    return [
        *(case(rule, rule, rule, peers.torch_paths(rule)) for rule in _ELEMENT_WISE),
        case("Lion", "Lion", "Lion", peers.plain("Lion")),
        case("Adafactor", "Adafactor", "Adafactor", peers.torch_paths("Adafactor")),
        case("user", "AdamW as a user's rule", "AdamW", built_in, ours=textbook),
        case("ema", "AdamW with ema_decay", "AdamW", averaging, options=ema),
    ]


def _sparse_cases() -> list[Case]:
    def case(name: str, rule: str, rival: Contender, **options: Any) -> Case:
        return Case(
            f"sparse-{name}",
            f"{rule}, 16,384 random rows of a 2^20 by 64 table",
            rule,
            [(2**20, 64)],
            [rival],
            options=options,
            by_default=False,
            habits=Habits(sparse_rows=16384),
        )

    return [
        case("adam", "SparseAdam", peers.torch_default("SparseAdam")),
        case("adagrad", "Adagrad", peers.torch_default("Adagrad")),
        case("sgd", "SGD", peers.torch_default("SGD", momentum=0), momentum=0),
        case("rowwise", "RowwiseAdagrad", peers.torch_default("Adagrad").as_reference()),
    ]


def _gpt2(name: str, detail: str, rivals: Sequence[Contender], *more: Any, **named: Any) -> Case:
    title = f"AdamW, GPT-2, {detail}"
    return Case(f"gpt2-{name}", title, "AdamW", gpt2_shapes(), rivals, *more, **named)


def _all_cases() -> list[Case]:
    adamw, bf16 = peers.plain("AdamW"), torch.bfloat16
    their_adamw = [peer.as_reference(f"{peer.name} AdamW") for peer in adamw]
    five_passes = peers.with_masters("AdamW", clip=True)
    clip, int8 = {"max_grad_norm": MAX_GRAD_NORM}, {"state_dtype": torch.int8}
    undo, no_undo = {**clip, "undo": True}, [_our_adamw("hoststep without undo", **clip)]
    return [
        *_flat_cases(),
        *_small_cases(),
        Case(
            "cached-lamb",
            "Lamb, 128 tensors of 512x768, each of which fits the cache",
            "Lamb",
            [(512, 768)] * 128,
            [_our_adamw("hoststep AdamW")],
        ),
        Case("gpt2-lamb", "Lamb, GPT-2, fp32", "Lamb", gpt2_shapes(), their_adamw),
        _gpt2("adamw", "fp32", adamw),
        _gpt2("clip", "fp32, clipping", peers.plain("AdamW", clip=True), options=clip),
        _gpt2("clip-bf16", "bf16, clipping", five_passes, bf16, clip),
        _gpt2("clip-int8", "bf16, int8 state, clipping", five_passes, bf16, {**clip, **int8}),
        _gpt2("undo", "fp32, clipping, undo", no_undo, options=undo),
        _gpt2("undo-bf16", "bf16, clipping, undo", no_undo, bf16, undo, by_default=False),
        _gpt2("reflow", "bf16", peers.reflow(), bf16, by_default=False),
        _gpt2("8bit", "bf16, int8 state", peers.eight_bit(), bf16, int8, by_default=False),
        *_rule_cases(),
        *_sparse_cases(),
    ]


CASES = {case.name: case for case in _all_cases()}
