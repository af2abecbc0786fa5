"""The named races."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hoststep
from hoststep._cli.bench import compiled, peers
from hoststep._cli.bench.textbook import TextbookAdamW
from hoststep._cli.bench.workload import (
    CPU,
    HYPERPARAMETERS,
    LORA_SHAPES,
    MAX_GRAD_NORM,
    Contender,
    Habits,
    Shape,
    Step,
    Workload,
    gpt2_shapes,
    training,
)

_ELEMENT_WISE = (
    *("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam"),
    *("RAdam", "Adamax", "Adadelta", "ASGD", "Rprop"),
)
_EMA_DECAY = 0.999


def our_optimizer(rule: str, workload: Workload, **options: Any) -> torch.optim.Optimizer:
    options = HYPERPARAMETERS.get(rule, {}) | options
    optimizer: torch.optim.Optimizer = training(
        getattr(hoststep, rule)(workload.groups(), **options)
    )
    return optimizer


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
    device: torch.device = CPU
    memory_bound: bool = True
    """If not, as with Muon's products or a transfer to the host, moving its bytes is no limit."""
    shares_weights: bool = True
    """An offloaded optimizer would fetch again the weights that a rival has changed."""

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
        if not plain or self.device != CPU or self.rule not in compiled.RULES:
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

    lora = LORA_SHAPES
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
        *(
            Case(
                f"lora-{rule.lower()}",
                f"{rule}, LoRA",
                rule,
                lora,
                rivals,
                by_default=False,
                memory_bound=rule != "Muon",
            )
            for rule, rivals in (
                ("Adafactor", peers.torch_paths("Adafactor")),
                ("Muon", [peers.torch_default("Muon")]),
            )
        ),
        case("small-policy", "a policy network's 12 tensors of 4 to 4,096", actor_and_critic),
        case("small-one", "one tensor of 4,096", [(4096,)]),
    ]


def _textbook(workload: Workload) -> torch.optim.Optimizer:
    return TextbookAdamW(workload.groups(), **HYPERPARAMETERS["AdamW"])


def _rule_cases() -> list[Case]:
    def case(name: str, title: str, rule: str, rivals: Sequence[Contender], **more: Any) -> Case:
        name, title = f"rule-{name.lower()}", f"{title}, GPT-2, fp32"
        return Case(name, title, rule, gpt2_shapes(), rivals, by_default=False, **more)

    built_in = [_our_adamw("built-in AdamW")._replace(role="peer")]
    averaging, ema = [peers.fused_then_average(_EMA_DECAY)], {"ema_decay": _EMA_DECAY}
    free = "AdamWScheduleFree"
    schedule_free = [
        peers.packaged(f"schedulefree.{free}", free, detail=f", {foreach=}", foreach=foreach)
        for foreach in (True, False)
    ]
    return [
        *(case(rule, rule, rule, peers.torch_paths(rule)) for rule in _ELEMENT_WISE),
        case("Lion", "Lion", "Lion", peers.plain("Lion")),
        case("Adafactor", "Adafactor", "Adafactor", peers.torch_paths("Adafactor")),
        case("Prodigy", "Prodigy", "Prodigy", [peers.packaged("prodigyopt.Prodigy", "Prodigy")]),
        case("schedule-free", free, free, schedule_free),
        case("CAME", "CAME", "CAME", [peers.packaged("came_pytorch.CAME", "CAME")]),
        case("user", "AdamW as a user's rule", "AdamW", built_in, ours=_textbook),
        case("ema", "AdamW with ema_decay", "AdamW", averaging, options=ema),
    ]


def _muon_and_adamw_groups(workload: Workload) -> tuple[list[Tensor], list[Tensor]]:
    """GPT-2's first two tensors are embeddings."""
    embeddings, layers = workload.params[:2], workload.params[2:]
    return [p for p in layers if p.ndim == 2], embeddings + [p for p in layers if p.ndim != 2]


def _muon_cases() -> list[Case]:
    def together(workload: Workload) -> torch.optim.Optimizer:
        matrices, rest = _muon_and_adamw_groups(workload)
        groups: list[dict[str, Any]] = [{"params": matrices, "rule": "Muon"}, {"params": rest}]
        return hoststep.AdamW(groups, **HYPERPARAMETERS["AdamW"])

    def apart(workload: Workload) -> Step:
        (matrices, rest), options = _muon_and_adamw_groups(workload), HYPERPARAMETERS["AdamW"]
        muon = hoststep.Muon(matrices, lr=options["lr"], weight_decay=options["weight_decay"])
        adamw = hoststep.AdamW(rest, **options)
        return lambda: (muon.step(), adamw.step())

    case = partial(Case, rule="Muon", by_default=False, memory_bound=False)
    matrices = [shape for shape in gpt2_shapes()[2:] if len(shape) == 2]
    return [
        case(
            "muon-gpt2",
            "Muon, GPT-2's 48 hidden matrices",
            shapes=matrices,
            rivals=[peers.torch_default("Muon")],
        ),
        case(
            "muon-with-adamw",
            "Muon and AdamW in one optimizer, GPT-2",
            shapes=gpt2_shapes(),
            rivals=[Contender("hoststep's two, apart", apart)],
            ours=together,
        ),
    ]


def _half_offloaded(workload: Workload) -> torch.optim.Optimizer:
    """Two fp32 moments take 8 bytes a weight."""
    return our_optimizer("AdamW", workload, offload=True, device_budget=4 * workload.elements)


def _gpu_cases() -> list[Case]:
    def case(name: str, title: str, rule: str, rivals: Sequence[Contender], **more: Any) -> Case:
        name, title, cuda = f"gpu-{name}", f"{title}, on a GPU", torch.device("cuda")
        return replace(Case(name, title, rule, gpt2_shapes(), rivals, device=cuda), **more)

    clip, (*unfused, fused) = {"max_grad_norm": MAX_GRAD_NORM}, peers.torch_paths("AdamW")
    flash = peers.packaged("flashoptim.FlashAdamW", "AdamW", clip=True)
    lions = [
        peers.foreach_lion(),
        peers.packaged("bitsandbytes.optim.Lion32bit", "Lion").as_reference(),
    ]
    offloaded = _our_adamw("hoststep, all offloaded", offload=True)._replace(role="peer")
    return [
        case("adamw", "AdamW, GPT-2, fp32", "AdamW", [fused]),
        case(
            "clip",
            "AdamW, GPT-2, clipping",
            "AdamW",
            peers.plain("AdamW", clip=True)[:1],
            options=clip,
        ),
        case(
            "int8",
            "AdamW, GPT-2, bf16, int8 state, clipping",
            "AdamW",
            [*peers.eight_bit(clip=True), flash],
            dtype=torch.bfloat16,
            options={**clip, "state_dtype": torch.int8},
        ),
        case("lion", "Lion, GPT-2", "Lion", lions),
        case("adafactor", "Adafactor, GPT-2", "Adafactor", peers.torch_paths("Adafactor")),
        # torch has no fused kernel for a user's own rule.
        case(
            "user",
            "AdamW as a user's rule",
            "AdamW",
            [*unfused, fused.as_reference()],
            ours=_textbook,
        ),
        case("lora", "AdamW, LoRA", "AdamW", [fused], shapes=LORA_SHAPES),
        case(
            "budget",
            "AdamW, GPT-2, half of the state offloaded",
            "AdamW",
            [offloaded],
            ours=_half_offloaded,
            memory_bound=False,
            shares_weights=False,
        ),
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
        *_muon_cases(),
        *_sparse_cases(),
        *_gpu_cases(),
    ]


CASES = {case.name: case for case in _all_cases()}
