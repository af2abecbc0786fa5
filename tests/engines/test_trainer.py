"""Hugging Face's Trainer, on a tiny random GPT-2."""

import math
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hoststep
from tests.engines.training import BF16, INT8, assert_equal, build, snapshot
from tests.tools import linux_only

transformers = pytest.importorskip("transformers")
attach = pytest.importorskip("hoststep.trainer").attach


def _trainer(
    directory,
    make_optimizer=None,
    dtype=torch.float32,
    by_class=None,
    kind=transformers.Trainer,
    **arguments,
):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 24, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    rows = (torch.randint(50, (64, 1)) + torch.arange(16)) % 50
    usual = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.5,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return kind(
        model,
        transformers.TrainingArguments(str(directory), **usual | arguments),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizers=(make_optimizer and make_optimizer(model.parameters()), None),
        optimizer_cls_and_kwargs=by_class,
    )


def _logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def _losses(trainer):
    trainer.train()
    return _logged(trainer, "loss")


@pytest.mark.parametrize("bf16", [False, True])
def test_matches_torch_with_schedule_accumulation_and_clipping(tmp_path, bf16):
    ours, theirs = (
        _losses(_trainer(tmp_path, by_class=(kind, {"lr": 0.01}), weight_decay=0.5, bf16=bf16))
        for kind in (hoststep.AdamW, torch.optim.AdamW)
    )
    assert theirs[-1] < theirs[0] - 0.1
    assert ours == pytest.approx(theirs, rel=1e-3 if bf16 else 1e-5)


def test_clipping_can_move_into_the_optimizer(tmp_path):
    inside = _trainer(tmp_path, lambda p: build("SGD", p, max_grad_norm=0.5), max_grad_norm=0.0)
    ours = _losses(inside)
    assert inside.optimizer.optimizer.grad_norm > 0.5
    theirs = _losses(_trainer(tmp_path, lambda p: build("SGD", p, torch.optim)))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", torch.float32, {}),
        ("AdamW", BF16, {"state_dtype": INT8}),
        ("Lion", BF16, {"rounding": "stochastic", "state_dtype": BF16}),
    ],
)
def test_resumes_bitwise(tmp_path, name, dtype, options):
    def start():
        saving = {"save_strategy": "steps", "save_steps": 3}
        return _trainer(tmp_path, lambda p: build(name, p, **options), dtype, **saving)

    straight = start()
    straight.train()
    resumed = start()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_equal(snapshot(resumed.optimizer), snapshot(straight.optimizer))


# An eps this large makes Adam's step depend on the size of the gradient, and so on clipping.
TUNED = {
    "learning_rate": 0.01,
    "adam_beta1": 0.8,
    "adam_beta2": 0.9,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.5,
}
SAVING = {"save_strategy": "steps", "save_steps": 3}


def _assert_same_run(ours, theirs):
    torch.testing.assert_close(
        ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=2e-6
    )
    assert _logged(ours, "learning_rate") == _logged(theirs, "learning_rate")
    our_norms, their_norms = (
        [norm if math.isfinite(norm) else math.inf for norm in _logged(trainer, "grad_norm")]
        for trainer in (ours, theirs)
    )
    assert len(our_norms) == 6
    assert our_norms == pytest.approx(their_norms, rel=1e-4)


@pytest.mark.parametrize(
    ("limit", "options"),
    [
        (0.5, {}),
        (0.0, {}),
        (0.5, {"offload": True}),
        (0.5, {"offload": True, "release_grads": True}),
    ],
)
def test_attached_trains_and_logs_as_trainers_own_adamw(tmp_path, limit, options):
    theirs = _trainer(tmp_path, **TUNED, max_grad_norm=limit)
    theirs.train()
    assert min(_logged(theirs, "grad_norm")) > limit
    ours = attach(_trainer(tmp_path, **TUNED, max_grad_norm=limit), **options)
    ours.train()
    _assert_same_run(ours, theirs)
    inner = ours.optimizer.optimizer
    assert type(inner) is hoststep.AdamW
    assert inner.grad_norm == _logged(ours, "grad_norm")[-1]


class _GradientReaders(TorchDispatchMode):
    """torch's operations on the memory of a gradient, outside forward and backward."""

    def __init__(self, trainer):
        super().__init__()
        self.model, self.seen = trainer.model, set()
        training_step = trainer.training_step

        def unwatched(*args, **kwargs):
            self.__exit__(None, None, None)
            try:
                return training_step(*args, **kwargs)
            finally:
                self.__enter__()

        trainer.training_step = unwatched

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        grads = {p.grad.data_ptr() for p in self.model.parameters() if p.grad is not None}
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        if not op.is_view and any(tensor.data_ptr() in grads for tensor in tensors):
            self.seen.add(str(op))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("limit", [0.0, 0.5])
def test_attached_leaves_the_gradients_to_the_step(tmp_path, limit):
    def operations(trainer):
        with _GradientReaders(trainer) as readers:
            trainer.train()
        return readers.seen

    short = {"max_steps": 2, "max_grad_norm": limit}
    assert operations(_trainer(tmp_path, by_class=(hoststep.AdamW, {}), **short))
    assert not operations(attach(_trainer(tmp_path, **short)))


def _overflowing(trainer, scaled=True):
    """Its third step has an infinite gradient."""
    if scaled:  # Accelerate makes a scaler only for an accelerator.
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
    trainer.model.transformer.ln_f.bias.register_hook(
        lambda grad: grad + math.inf if trainer.state.global_step == 2 else grad
    )
    return trainer


@pytest.mark.parametrize(
    ("scaled", "options"),
    [
        (True, {}),
        (True, {"undo": True}),
        (True, {"offload": True}),
        (False, {"skip_nonfinite": True}),
    ],
)
def test_attached_skips_an_overflow_and_holds_the_schedule(tmp_path, scaled, options):
    # Accelerate misses a step that torch's fused AdamW skips, so the oracle is the plain one.
    theirs = _overflowing(_trainer(tmp_path, **TUNED, optim="adamw_torch"))
    theirs.train()
    assert theirs.accelerator.scaler.get_scale() == 512
    ours = attach(_overflowing(_trainer(tmp_path, **TUNED), scaled), **options)
    ours.train()
    _assert_same_run(ours, theirs)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (BF16, {"state_dtype": INT8}), (BF16, {"offload": True})],
)
def test_attached_resumes_bitwise(tmp_path, dtype, options):
    straight, resumed = (
        attach(_trainer(tmp_path, dtype=dtype, **TUNED, **SAVING), **options) for _ in range(2)
    )
    straight.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_equal(snapshot(resumed.optimizer), snapshot(straight.optimizer))
    assert _logged(resumed, "grad_norm") == _logged(straight, "grad_norm")


@pytest.mark.filterwarnings("error:the checkpoint was saved without")
@pytest.mark.parametrize("kind", [torch.optim.AdamW, hoststep.AdamW])
def test_attached_resumes_an_unfused_run_with_the_new_limit(tmp_path, kind):
    settings = {"lr": 0.01, "eps": 1e-3}
    _trainer(tmp_path, by_class=(kind, settings), **SAVING).train()
    checkpoint = str(tmp_path / "checkpoint-3")
    theirs = _trainer(tmp_path, by_class=(kind, settings), max_grad_norm=0.1)
    theirs.train(resume_from_checkpoint=checkpoint)
    ours = attach(_trainer(tmp_path, max_grad_norm=0.1))
    ours.train(resume_from_checkpoint=checkpoint)
    _assert_same_run(ours, theirs)


@linux_only
def test_attached_resumes_from_a_mapped_file(tmp_path, monkeypatch):
    attach(_trainer(tmp_path, max_steps=3, **SAVING)).train()
    load, mappings = hoststep.AdamW.load_state_dict, []

    def watched(optimizer, saved):
        mappings.append(Path("/proc/self/maps").read_text())
        load(optimizer, saved)

    monkeypatch.setattr(hoststep.AdamW, "load_state_dict", watched)
    attach(_trainer(tmp_path, max_steps=4)).train(resume_from_checkpoint=True)
    assert str(tmp_path / "checkpoint-3" / "optimizer.pt") in mappings[-1]


def test_attached_trains_fp16_weights_under_a_scaler(tmp_path):
    """Trainer alone cannot: GradScaler refuses to unscale fp16 gradients."""
    theirs = _overflowing(_trainer(tmp_path, **TUNED, optim="adamw_torch"))
    theirs.train()
    ours = attach(_overflowing(_trainer(tmp_path, dtype=torch.float16, **TUNED)))
    ours.train()
    for key in ("loss", "grad_norm", "learning_rate"):
        expected = [math.inf if math.isnan(value) else value for value in _logged(theirs, key)]
        assert _logged(ours, key) == pytest.approx(expected, rel=0.01)


def test_attached_follows_a_limit_that_changes(tmp_path):
    class Tighten(transformers.TrainerCallback):
        def on_step_end(self, args, *rest, **kwargs):
            args.max_grad_norm /= 2

    def trained(trainer):
        trainer.add_callback(Tighten)
        trainer.train()
        return trainer

    theirs = trained(_trainer(tmp_path, **TUNED))
    _assert_same_run(trained(attach(_trainer(tmp_path, **TUNED))), theirs)


def test_attach_keeps_a_subclass_and_takes_another_optimizer(tmp_path):
    class DecaysAll(transformers.Trainer):
        def get_decay_parameter_names(self, model):
            return [name for name, _ in model.named_parameters()]

    settings = {"lr": 0.01, "momentum": 0.9}
    theirs = _trainer(tmp_path, by_class=(torch.optim.SGD, settings), kind=DecaysAll, **TUNED)
    theirs.train()
    ours = attach(_trainer(tmp_path, kind=DecaysAll, **TUNED), hoststep.SGD, momentum=0.9)
    ours.train()
    assert isinstance(ours, DecaysAll)
    _assert_same_run(ours, theirs)


class _Tuned(hoststep.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **{"betas": (0.5, 0.6)} | options)


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "expected"),
    [
        (_Tuned, {"learning_rate": 3e-3}, {}, {"lr": 3e-3, "betas": (0.5, 0.6)}),
        (_Tuned, {"adam_beta1": 0.8, "adam_epsilon": 0.1}, {}, {"betas": (0.8, 0.6), "eps": 0.1}),
        (hoststep.Lion, {}, {}, {"lr": 5e-5, "betas": (0.9, 0.99)}),
        (hoststep.Lion, {"adam_beta2": 0.98}, {}, {"betas": (0.9, 0.98)}),
        (hoststep.Lion, {"adam_beta2": 0.98}, {"betas": (0.1, 0.2)}, {"betas": (0.1, 0.2)}),
        (hoststep.Lamb, {}, {}, {"eps": 1e-6}),
        (hoststep.Adagrad, {"adam_epsilon": 0.1}, {}, {"eps": 1e-10}),
    ],
)
def test_only_the_arguments_that_were_set_replace_a_rules_defaults(
    tmp_path, kind, arguments, options, expected
):
    optimizer = attach(_trainer(tmp_path, **arguments), kind, **options).create_optimizer()
    for group in optimizer.param_groups:
        assert {name: group[name] for name in expected} == expected


def _by_name(trainer, option):
    optimizer = trainer.optimizer or trainer.create_optimizer()
    found = {p: group.get(option) for group in optimizer.param_groups for p in group["params"]}
    return {name: found.get(param) for name, param in trainer.model.named_parameters()}


@pytest.mark.parametrize("lazily", [False, True])
def test_attach_takes_groups_and_spares_biases_and_norms_unless_they_set_a_decay(tmp_path, lazily):
    def groups(model):
        body = model.transformer
        yield {"params": body.h.named_parameters(), "lr": 0.5}
        yield {"params": body.ln_f.parameters(), "weight_decay": 0.25}
        yield {"params": body.wte.weight}

    trainer = _trainer(tmp_path, **TUNED)
    attach(trainer, hoststep.AdamW, groups if lazily else groups(trainer.model))
    rates, decays = _by_name(trainer, "lr"), _by_name(trainer, "weight_decay")
    expected = {
        "h.0.mlp.c_fc.weight": (0.5, 0.5),
        "h.0.mlp.c_fc.bias": (0.5, 0.0),
        "h.0.ln_1.weight": (0.5, 0.0),
        "ln_f.bias": (0.01, 0.25),
        "wte.weight": (0.01, 0.5),
        "wpe.weight": (None, None),
    }
    assert {
        n: (rates[f"transformer.{n}"], decays[f"transformer.{n}"]) for n in expected
    } == expected


def test_attached_muon_trains_and_resumes_as_its_groups_would(tmp_path):
    def by_hand(trainer):
        groups = {}
        for name, param in trainer.model.named_parameters():
            hidden = ".h." in name and param.dim() == 2
            groups.setdefault((hidden, param.dim() == 2), []).append(param)
        adamw = {"rule": hoststep.AdamW, "betas": (0.8, 0.9), "eps": 1e-3}
        return [
            {"params": params, "weight_decay": 0.5 * decays}
            | ({"transposed": True} if hidden else adamw)
            for (hidden, decays), params in groups.items()
        ]

    theirs = _trainer(tmp_path, **TUNED)
    theirs.optimizer = hoststep.Muon(by_hand(theirs), lr=0.01, momentum=0.5)
    expected = _losses(theirs)  # At once, since making a Trainer seeds the dropout.
    ours, resumed = (
        attach(_trainer(tmp_path, **TUNED, **SAVING), hoststep.Muon, momentum=0.5) for _ in range(2)
    )
    assert _losses(ours) == pytest.approx(expected, rel=1e-4)
    for option in ("weight_decay", "betas", "eps", "momentum", "transposed"):
        assert _by_name(ours, option) == _by_name(theirs, option)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_equal(snapshot(resumed.optimizer), snapshot(ours.optimizer))


def test_attached_prodigy_follows_its_own_package_at_its_own_rate(tmp_path):
    package = pytest.importorskip("prodigyopt")
    theirs = _trainer(tmp_path, by_class=(package.Prodigy, {"d0": 1e-3}), learning_rate=1.0)
    expected = _losses(theirs)
    ours = attach(_trainer(tmp_path), hoststep.Prodigy, d0=1e-3)
    assert _losses(ours) == pytest.approx(expected, rel=1e-4)
    our_d, their_d = (trainer.optimizer.param_groups[0]["d"] for trainer in (ours, theirs))
    assert our_d == pytest.approx(their_d, rel=1e-3) and our_d > 1e-3


def test_attached_schedule_free_saves_and_ends_with_the_weights_to_keep(tmp_path):
    package = pytest.importorskip("schedulefree")
    usual = TUNED | {"lr_scheduler_type": "constant"}
    settings = {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3}
    theirs = _trainer(tmp_path, by_class=(package.AdamWScheduleFree, settings), **usual)
    theirs.train()
    theirs.optimizer.eval()

    def attached(**arguments):
        return attach(_trainer(tmp_path, **usual, **arguments), hoststep.AdamWScheduleFree)

    ours, resumed = attached(**SAVING), attached()
    ours.train()
    _assert_same_run(ours, theirs)
    saved = type(ours.model).from_pretrained(tmp_path / "checkpoint-6")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    for model in (saved, resumed.model):
        assert_equal(model.state_dict(), ours.model.state_dict())


class _ClipsByValue(transformers.Trainer):
    def _clip_grad_norm(self, model):
        torch.nn.utils.clip_grad_value_(model.parameters(), 1.0)


@pytest.mark.parametrize(
    ("built_with", "kind", "options", "message"),
    [
        ({"make_optimizer": torch.optim.SGD}, hoststep.AdamW, {}, "`optimizers`"),
        ({"by_class": (torch.optim.SGD, {})}, hoststep.AdamW, {}, "has optimizer_cls_and_kwargs"),
        ({"optim": "adafactor"}, hoststep.AdamW, {}, "optim or optim_args"),
        ({"kind": _ClipsByValue}, hoststep.AdamW, {}, "_ClipsByValue overrides _clip_grad_norm"),
        ({"weight_decay": 0.1}, hoststep.Rprop, {}, "Rprop has no weight_decay"),
        ({}, torch.optim.AdamW, {}, "a hoststep optimizer's class"),
        ({}, hoststep.AdamW, {"params": [torch.ones(1)]}, "no weight of Trainer's model"),
        ({}, hoststep.AdamW, {"params": torch.nn.Linear(1, 1)}, "must list weights or groups"),
        ({}, hoststep.AdamW, {"lr": 0.1}, "set learning_rate there"),
        ({}, hoststep.AdamW, {"max_grad_norm": 0.1}, "set max_grad_norm there"),
        ({}, hoststep.AdamW, {"state_dtype": torch.int32}, "Invalid state_dtype"),
    ],
)
def test_attach_refuses_and_changes_nothing(tmp_path, built_with, kind, options, message):
    trainer = _trainer(tmp_path, **built_with)
    before = type(trainer), len(trainer.callback_handler.callbacks)
    with pytest.raises((TypeError, ValueError), match=message):
        attach(trainer, kind, **options)
    assert (type(trainer), len(trainer.callback_handler.callbacks)) == before


@pytest.mark.parametrize("engine", ["DeepSpeed", "FSDP"])
def test_attach_refuses_an_engine_by_name(tmp_path, engine):
    trainer = _trainer(tmp_path)
    flag = f"is_{engine.lower()}_enabled"
    assert getattr(trainer, flag) is False
    setattr(trainer, flag, True)
    with pytest.raises(ValueError, match=f"{engine} clips"):
        attach(trainer)


def test_attach_refuses_a_second_call_and_an_older_transformers(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="already"):
        attach(attach(_trainer(tmp_path)))
    monkeypatch.delattr(transformers.Trainer, "_get_grad_norm")
    with pytest.raises(ValueError, match=r"has no Trainer\._get_grad_norm"):
        attach(_trainer(tmp_path))


def test_what_shows_only_later_is_refused_before_the_first_step(tmp_path):
    class AddsNoise(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            raise AssertionError

    class BuildsItsOwn(transformers.Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.parameters())

    trainer = attach(_trainer(tmp_path))
    trainer.add_callback(AddsNoise)
    with pytest.raises(ValueError, match=r"AddsNoise\.on_pre_optimizer_step"):
        trainer.train()
    with pytest.raises(ValueError, match="BuildsItsOwn has built its own SGD"):
        attach(_trainer(tmp_path, kind=BuildsItsOwn)).train()
