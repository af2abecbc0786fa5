"""Pickles and checkpoints of the last release carry on as they would have there."""

import pickle
from functools import cache

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import hoststep
from tests.optim.catalogue import assert_near, bits, over, parameters, through_a_file
from tests.optim.released.make import DEEPSPEED, FILE, RECIPES, build, make_model, take_step

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


@cache
def _records():
    return torch.load(FILE, weights_only=True)


def released(name):
    return pickle.loads(_records()[name]["pickle"])


def assert_takes_the_next_step(optimizer, name):
    for actual, expected in zip(take_step(optimizer, 3), _records()[name]["next"], strict=True):
        assert_near(actual, expected)


def through_dcp(model, optimizer, named, path, flat=False, partial=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    dcp.save({"optimizer": named}, checkpoint_id=path)
    wanted = {"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}
    dcp.load(wanted, checkpoint_id=path, planner=dcp.DefaultLoadPlanner(allow_partial_load=partial))
    set_optimizer_state_dict(model, optimizer, wanted["optimizer"], options=options)


@over("name", *RECIPES, *DEEPSPEED)
@over("route", "at once", "through its checkpoint")
def test_a_pickle(name, route):
    optimizer = released(name)["optimizer"]
    if route != "at once":
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_takes_the_next_step(optimizer, name)
    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})


def test_a_pickles_ordinals_move_from_its_state_to_its_checkpoints():
    def ordinals(optimizer):
        saved = optimizer.state_dict()["state"]
        return [saved[index]["noise_ordinal"] for index in range(2)]

    optimizer = released("AdamW bf16 int8")["optimizer"]
    assert [optimizer.state[p]["noise_ordinal"] for p in parameters(optimizer)] == [1, 0]
    assert ordinals(optimizer) == [1, 0]
    take_step(optimizer, 3)
    assert not any("noise_ordinal" in state for state in optimizer.state.values())
    assert ordinals(optimizer) == ordinals(pickle.loads(pickle.dumps(optimizer))) == [1, 0]


@over("name", *(name for name in RECIPES if "Adam" in name))
@over("flat", False, True)
def test_a_distributed_checkpoint_needs_no_allowance_for_missing_keys(name, flat, tmp_path):
    old, model = released(name), make_model(RECIPES[name][0])
    model.load_state_dict(old["model"])
    optimizer = build(name, model)
    through_dcp(model, optimizer, old["named"][flat], tmp_path, flat)
    decoded = (each.state_dict(portable=True)["state"] for each in (optimizer, old["optimizer"]))
    assert bits(next(decoded)) == bits(next(decoded))
    assert_takes_the_next_step(optimizer, name)


def test_an_average_that_a_distributed_checkpoint_lacks_starts_at_the_loaded_weights(tmp_path):
    old, model = released("AdamW"), make_model()
    optimizer = hoststep.AdamW(model.parameters(), ema_decay=0.5)
    through_dcp(model, optimizer, old["named"][False], tmp_path, partial=True)
    model.load_state_dict(old["model"])
    before, after = optimizer.master_weights(), take_step(optimizer, 3)
    for average, first, second in zip(optimizer.ema_weights(), before, after, strict=True):
        assert_near(average, (first + second) / 2)


def test_an_average_that_a_distributed_checkpoint_has_is_loaded(tmp_path):
    models = make_model(), make_model()
    source, resumed = (hoststep.AdamW(m.parameters(), lr=0.1, ema_decay=0.5) for m in models)
    take_step(source, 1)
    through_dcp(models[1], resumed, get_optimizer_state_dict(models[0], source), tmp_path)
    assert bits(resumed.ema_weights()) == bits(source.ema_weights())


@over("name", *RECIPES)
def test_a_checkpoint_that_uses_nothing_new_has_the_same_keys(name):
    """So the release reads it too."""
    old, new = released(name)["optimizer"], build(name, make_model(RECIPES[name][0]))
    take_step(new, 1)
    saved = new.state_dict()
    assert saved["param_groups"][0].keys() - {"hoststep_notes"} == old.param_groups[0].keys()
    assert saved["state"][0].keys() == old.state[parameters(old)[0]].keys()
