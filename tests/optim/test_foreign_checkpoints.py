"""Other libraries' checkpoints load with their meaning, or are refused."""

import copy

import pytest
import torch

import hoststep
from tests.optim.catalogue import (
    ADAM,
    ADAMW,
    INT8,
    LAMB,
    LION,
    PUBLIC,
    SGD,
    assert_near,
    assert_near_weights,
    copies,
    moments_of,
    over,
    parameters,
    random_weights,
    refused,
    resume,
    through_a_file,
    train,
    weight,
)

SHAPES = (70, 67), (9,)
"""Libraries quantise the state of the first, whose last block is short, and not of the second."""


def matrices():
    return random_weights(shapes=[(4, 3), (2, 5)])


def by_hand(state, **options):
    tensors = {key: torch.tensor([v]) if type(v) is float else v for key, v in state.items()}
    group = {"params": [0], "lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    return {"state": {0: tensors}, "param_groups": [group | options]}


MOMENTS = {"exp_avg": 0.1, "exp_avg_sq": 0.001}
STEPPED = MOMENTS | {"step": 1}
TIMM = {"caution": False, "corrected_weight_decay": False, "foreach": None}
TIMM_LAMB = TIMM | {
    "step": 1,
    "bias_correction": True,
    "grad_averaging": True,
    "max_grad_norm": 1.0,
}


@pytest.mark.parametrize(
    ("kind", "saved", "expected"),
    [
        (ADAMW, by_hand(MOMENTS, step=1, bias_correction=True), 0.8),
        (ADAMW, by_hand(STEPPED, correct_bias=False), 0.47504),
        (ADAM, by_hand(STEPPED, correct_bias=True, weight_decay=0.5), 0.755),
        (ADAM, by_hand(STEPPED, **TIMM, amsgrad=False, weight_decay=0.5), 0.755),
        (LAMB, by_hand(MOMENTS, **TIMM_LAMB, trust_clip=False, always_adapt=False), 0.8),
        (LAMB, by_hand(MOMENTS, **TIMM_LAMB, trust_clip=False, always_adapt=True), 0.81),
        (LION, by_hand({"exp_avg": -1.0}, **TIMM), 1.0),
    ],
    ids=["apex", "no-correction", "transformers", "timm", "lamb", "lamb-adapts", "lion"],
)
def test_options_and_counts_keep_their_meaning(kind, saved, expected):
    optimizer = kind([param := weight([0.9], 1)])
    optimizer.load_state_dict(saved)
    assert "step" not in optimizer.param_groups[0]
    resumed = resume(optimizer, kind)
    parameters(resumed)[0].grad = param.grad
    for each in (optimizer, resumed):
        each.step()
        assert_near(parameters(each)[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "saved", "cause"),
    [
        (LION, by_hand({"momentum": 0.1}), "no 'exp_avg'"),
        (LION, by_hand({"step": 3, "moments": {"first": torch.ones(1)}}), "no 'exp_avg'"),
        (SGD, by_hand({"velocity": 0.1}, momentum=0.9, dampening=0.0), "no 'momentum_buffer'"),
        (ADAMW, by_hand(MOMENTS), "'step'"),
        (ADAMW, by_hand(STEPPED, **TIMM | {"caution": True}, amsgrad=False), "caution=True"),
        (ADAMW, by_hand(STEPPED, **TIMM), "another optimizer"),
        (ADAMW, by_hand(MOMENTS, step=1, grad_averaging=True), "grad_averaging"),
        (ADAMW, by_hand(STEPPED, adam_w_mode=False, weight_decay=0.1), "adam_w_mode"),
        (ADAMW, by_hand(STEPPED, kahan_sum=False), "kahan_sum"),
        (LAMB, by_hand(MOMENTS, step=1, bias_correction=True), "another optimizer"),
        (LAMB, by_hand(STEPPED | {"trust_ratio": 1.0}), "trust_ratio"),
        (hoststep.RAdam, by_hand(STEPPED, **TIMM), "another optimizer"),
        (SGD, by_hand({"momentum_buffer": 0.1}, **TIMM, momentum=0.9), "another optimizer"),
        (LION, by_hand({"exp_avg": 0.1}, cautious_factor=0.0), "cautious_factor"),
    ],
)
def test_what_would_change_its_meaning_is_refused(kind, saved, cause):
    with refused(optimizer := kind([weight([0.9])]), cause):
        optimizer.load_state_dict(saved)


@over("count", "kept", "deleted")
def test_a_moment_of_ours_under_another_name_is_no_fresh_start(count):
    saved = through_a_file(train(LION([weight([1.0])]), [0]).state_dict())
    saved["state"][0]["momentum"] = saved["state"][0].pop("exp_avg")
    if count == "deleted":
        del saved["state"][0]["step"]
    with refused(optimizer := LION([weight([1.0])]), "no 'exp_avg'"):
        optimizer.load_state_dict(saved)


@over("name", *(name for name in PUBLIC if hasattr(torch.optim, name) and name != "SparseAdam"))
def test_torchs_classes_load_only_into_their_namesakes(name):
    options = {"momentum": 0.9} if name == "SGD" else {}
    saved = train(getattr(torch.optim, name)(matrices(), **options), [0]).state_dict()
    for other, kind in PUBLIC.items():
        optimizer = kind(matrices())
        if other == name or {other, name} == {"Adam", "AdamW"}:
            optimizer.load_state_dict(saved)
        else:
            with refused(optimizer, "cannot load the checkpoint|Invalid (eps|betas)"):
                optimizer.load_state_dict(saved)


def assert_carries_on(theirs, kind, tolerance=1e-5):
    train(theirs, range(3))
    ours = kind(copies(parameters(theirs)))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_near_weights(train(ours, range(3, 6)), train(theirs, range(3, 6)), tolerance)
    for other in (ADAMW, LAMB, LION, SGD):
        with refused(optimizer := other(copies(parameters(theirs))), "cannot load|Invalid"):
            optimizer.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize(
    ("package", "name", "options"),
    [
        ("prodigyopt", "Prodigy", {"d0": 1e-2}),
        ("prodigyopt", "Prodigy", {"d0": 1e-2, "slice_p": 2, "betas": (0.0, 0.9)}),
        ("schedulefree", "AdamWScheduleFree", {"lr": 0.1, "warmup_steps": 4}),
        ("came_pytorch", "CAME", {"lr": 0.1}),
    ],
)
def test_the_packages_of_our_optimizers(package, name, options):
    params = [*random_weights(shapes=[(4, 3), (2, 3, 5), (6,)]), weight([0.0, 0.0, 0.0])]
    theirs = getattr(pytest.importorskip(package), name)(params, **options)
    getattr(theirs, "train", list)()
    assert_carries_on(theirs, getattr(hoststep, name))


@over(
    "options",
    {},
    {"warmup_init": True, "weight_decay": 0.1},
    {"lr": 0.1, "relative_step": False, "scale_parameter": False, "decay_rate": -0.5},
)
def test_transformers_adafactor(options):
    library = pytest.importorskip("transformers.optimization")
    params = random_weights(shapes=[(4, 3), (2, 3, 5), (6,)])
    assert_carries_on(library.Adafactor(params, **options), hoststep.Adafactor, 1e-6)
    with_momentum = train(library.Adafactor(params, **options, beta1=0.9), [0])
    with refused(ours := hoststep.Adafactor(params), "beta1"):
        ours.load_state_dict(with_momentum.state_dict())


@pytest.mark.exhaustive
@over("name", "AdamW8bit", "AdamW4bit", "AdamWFp8")
def test_torchao(name):
    theirs = getattr(pytest.importorskip("torchao.optim"), name)(random_weights(shapes=[(64, 64)]))
    with torch.compiler.set_stance("force_eager"):
        (state,) = train(theirs, range(2)).state.values()
    (ours := ADAMW(copies(parameters(theirs)))).load_state_dict(theirs.state_dict())
    for key, moment in moments_of(ours).items():
        assert type(state[key]) is not torch.Tensor and torch.equal(moment, state[key].dequantize())


@pytest.fixture(scope="module")
def bnb():
    return pytest.importorskip("bitsandbytes")


def _flattened(saved):
    """As releases before the wrapper saved it."""
    for state in saved["state"].values():
        state |= state.pop("__bnb_optimizer_quant_state__")
    return saved


@pytest.mark.filterwarnings("ignore:Paged optimizers")
class TestBitsandbytes:
    @over("form", "{}8bit", "{}32bit", "Paged{}8bit", "Paged{}32bit")
    @over("kind", ADAM, ADAMW, LION)
    def test_a_run_carries_on(self, bnb, kind, form):
        make = getattr(bnb.optim, form.format(kind.name))
        theirs = make(random_weights(shapes=SHAPES), lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
        ours = resume(train(theirs, range(3)), kind)
        for index, state in enumerate(theirs.state.values()):
            for number, (_, moment) in enumerate(sorted(moments_of(ours, index).items()), 1):
                held = state[f"state{number}"]
                assert (held.dtype is torch.uint8) == (index == 0 and "8bit" in form)
                if held.dtype is torch.uint8:
                    scales, table = state[f"absmax{number}"], state[f"qmap{number}"]
                    held = bnb.functional.dequantize_blockwise(held, None, scales, table, None, 256)
                assert_near(moment, held)
        # It decays after the update, and we before: they differ by lr * lr * weight_decay.
        assert_near_weights(train(ours, [3]), train(theirs, [3]), 3e-5)

    @over("blocks", 2048, None)
    def test_older_releases(self, bnb, blocks):
        theirs = train(bnb.optim.Lion8bit(random_weights(shapes=SHAPES)), [0])
        saved, values = _flattened(through_a_file(theirs.state_dict())), torch.randn(SHAPES[0])
        state = saved["state"][0]
        values *= torch.arange(1, 71).view(70, 1) if blocks else 1
        codes, scales = bnb.functional.quantize_blockwise(values, state["qmap1"], blocksize=2048)
        state |= {"state1": codes, "absmax1": scales.absmax}
        if not blocks:
            largest = values.abs().max()
            distances = (values / largest)[..., None] - state["qmap1"]
            state |= {"state1": distances.abs().argmin(-1).byte(), "max1": largest.view(1)}
            del state["absmax1"]
        (ours := LION(copies(parameters(theirs)))).load_state_dict(saved)
        error = (moments_of(ours)["exp_avg"] - values).norm() / values.norm()
        assert error < 0.02

    def test_into_int8_state_and_offload(self, bnb):
        theirs = train(bnb.optim.AdamW8bit(random_weights(shapes=SHAPES), lr=0.01), range(3))
        ours = resume(theirs, ADAMW, state_dtype=INT8, offload=True)
        assert_near_weights(train(ours, [3]), train(theirs, [3]), 2e-3)

    @pytest.mark.parametrize(
        ("name", "options", "kind"),
        [
            ("Lion8bit", {}, ADAMW),
            ("AdamW8bit", {}, LION),
            ("AdamW8bit", {}, LAMB),
            ("LAMB", {}, ADAMW),
            ("AdEMAMix8bit", {}, ADAMW),
            ("RMSprop8bit", {"momentum": 0.9}, LION),
            ("SGD8bit", {"lr": 0.1, "momentum": 0.9}, LION),
            ("SGD8bit", {"lr": 0.1, "momentum": 0.9}, SGD),
            ("Adagrad8bit", {}, LION),
        ],
    )
    def test_its_other_optimizers_are_refused(self, bnb, name, options, kind):
        theirs = train(getattr(bnb.optim, name)(random_weights(shapes=SHAPES), **options), [0])
        with refused(ours := kind(copies(parameters(theirs))), "bitsandbytes"):
            ours.load_state_dict(theirs.state_dict())


def test_a_checkpoint_with_only_adams_four_options_loads():
    param = weight([0.9], 1)
    optimizer = hoststep.AdamW([param])
    group = {"params": [0], "lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
    state = {"step": 1, "exp_avg": torch.tensor([0.1]), "exp_avg_sq": torch.tensor([0.001])}
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    optimizer.step()
    assert_near(param, 0.8)


@over("warmup_steps", 0, 10)
def test_the_papers_schedule_free_variant_is_refused(warmup_steps):
    paper = pytest.importorskip("schedulefree.adamw_schedulefree_paper").AdamWScheduleFreePaper
    theirs = paper(matrices(), warmup_steps=warmup_steps)
    theirs.train()
    saved = train(theirs, range(3)).state_dict()
    with refused(optimizer := hoststep.AdamWScheduleFree(matrices()), "AdamWScheduleFreePaper"):
        optimizer.load_state_dict(saved)
