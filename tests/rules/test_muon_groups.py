"""Which weights `muon_groups` gives to Muon, and how it has them read."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import hoststep


def sorting(model, **options):
    """For each weight of Muon's, by name, its group's other options. AdamW must have the rest."""
    groups = hoststep.muon_groups(model, **options)
    names = {param: name for name, param in model.named_parameters()}
    listed = [names[param] for group in groups for param in group["params"]]
    assert sorted(listed) == sorted(name for param, name in names.items() if param.requires_grad)
    assert {group["rule"] for group in groups[:-1]} <= {"Muon"}
    return {
        names[param]: {key: group[key] for key in group.keys() - {"params", "rule"}}
        for group in groups
        for param in group["params"]
        if group["rule"] == "Muon"
    }


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up_proj, self.up_proj_bias = (nn.Parameter(torch.ones(s)) for s in [(3, 8, 4), (3, 8)])


class Zoo(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.ones(5, 4))
        self.table, self.bags = nn.Embedding(9, 4), nn.EmbeddingBag(9, 4)
        self.head = nn.Linear(4, 9)
        self.conv, self.up = nn.Conv2d(3, 4, 2), nn.ConvTranspose1d(4, 3, 2)
        self.attention, self.cell = nn.MultiheadAttention(4, 2), nn.GRUCell(4, 4)
        self.norm, self.experts = nn.LayerNorm((2, 4)), Experts()
        self.encode, self.decode, self.gate = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.decode.weight = self.encode.weight
        self.frozen, self.hidden = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 6)


def test_every_kind_of_layer():
    plain = "attention.in_proj_weight attention.out_proj.weight cell.weight_ih cell.weight_hh"
    assert sorting(Zoo()) == {name: {} for name in [*plain.split(), "hidden.weight"]} | {
        "conv.weight": {"as_matrix": "flatten"},
        "up.weight": {"as_matrix": "flatten", "transposed": True},
        "experts.up_proj": {"as_matrix": "batch"},
    }


def layers():
    return nn.Sequential(
        nn.Linear(4, 5), nn.Sequential(nn.Linear(5, 6)), nn.Linear(6, 3), nn.ReLU()
    )


def test_the_head_is_the_last_layer_unless_it_is_named():
    model = layers()
    assert list(sorting(model)) == ["0.weight", "1.0.weight"]
    assert list(sorting(model, head=model[0])) == ["1.0.weight", "2.weight"]
    assert len(sorting(model, head=())) == 3
    model[2].requires_grad_(False)
    assert list(sorting(model)) == ["0.weight", "1.0.weight"]


def test_exclude_takes_modules_weights_and_names_through_wrappers():
    model = layers()
    for part in (model[1], model[1][0].weight, "1", ["1.*.weight"], iter([model[1]])):
        assert list(sorting(model, exclude=part)) == ["0.weight"]
    model[1] = checkpoint_wrapper(model[1])
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    assert list(sorting(wrapped, exclude="1.0")) == ["module._orig_mod.0.weight"]


def test_options_go_to_the_groups_of_each():
    groups = hoststep.muon_groups(Zoo(), muon={"lr": 0.02}, adamw={"lr": 3e-4})
    assert [(g["rule"], g["lr"]) for g in groups] == [("Muon", 0.02)] * 4 + [("AdamW", 3e-4)]


def test_bad_input():
    model = layers()
    for options in ({"exclude": "router"}, {"head": nn.Linear(2, 2)}):
        with pytest.raises(ValueError, match="matches no weight"):
            hoststep.muon_groups(model, **options)
    with pytest.raises(TypeError, match="the model itself"):
        hoststep.muon_groups(model.parameters())
    with pytest.raises(ValueError, match="'rule'"):
        hoststep.muon_groups(model, adamw={"rule": "Lion"})
    with pytest.raises(ValueError, match="lazy"):
        hoststep.muon_groups(nn.LazyLinear(3))
    with pytest.warns(UserWarning, match="Muon gets no weight"):
        assert sorting(nn.Linear(3, 3)) == {}


class Adapted(nn.Module):
    """As PEFT wraps a layer."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer = layer.requires_grad_(False)
        self.lora_A = nn.ModuleDict({"default": nn.Linear(layer.in_features, 2, bias=False)})
        self.lora_B = nn.ModuleDict({"default": nn.Linear(2, layer.out_features, bias=False)})


def test_adapters_of_the_head_go_with_it():
    model = nn.Sequential(Adapted(nn.Linear(4, 5)), Adapted(nn.Linear(5, 3)))
    assert list(sorting(model)) == ["0.lora_A.default.weight", "0.lora_B.default.weight"]


@pytest.mark.exhaustive
def test_transformers_models():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=8, n_layer=1, n_head=2)
    names = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    wanted = {f"transformer.h.0.{name}.weight": {"transposed": True} for name in names}
    assert sorting(transformers.GPT2LMHeadModel(config)) == wanted
    assert sorting(transformers.GPT2ForSequenceClassification(config)) == wanted
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_hidden_layers": 1, "vocab_size": 11}
    config = transformers.MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    found = sorting(transformers.MixtralForCausalLM(config))
    assert found["model.layers.0.mlp.experts.gate_up_proj"] == {"as_matrix": "batch"}
    assert not {"lm_head.weight", "model.embed_tokens.weight"} & found.keys()
