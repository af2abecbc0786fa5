"""Prodigy, AdamWScheduleFree, CAME and Muon's groups under FSDP2, against one process."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import hoststep
from tests.engines.test_fsdp2 import _beside_one_process
from tests.engines.training import (
    BF16,
    INT8,
    assert_equal,
    assert_same_on_all_ranks,
    loss_on,
    make_model,
    shard,
    snapshot,
    train,
    whole,
)
from tests.optim.catalogue import parameters
from tests.rules.catalogue import BY_NAME, ready


def _follows_one_process(name, options):
    model = shard(make_model())
    start = [whole(param) for param in model.parameters()]
    sharded, single = _beside_one_process(model, BY_NAME[name], options)
    for param, copy, first in zip(model.parameters(), parameters(single), start, strict=True):
        assert (whole(param) - copy).norm() < 1e-4 * (copy - first).norm()
    if name == "Prodigy":
        d = sharded.param_groups[0]["d"]
        assert d == pytest.approx(single.param_groups[0]["d"], rel=1e-5) and d > options["d0"]
        assert_same_on_all_ranks(d)
        hoststep.Prodigy(model.parameters(), fsdp_in_use=True)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Prodigy", {"lr": 1.0, "d0": 1e-3}),
        ("Prodigy", {"lr": 1.0, "d0": 1e-3, "slice_p": 3}),
        ("AdamWScheduleFree", {}),
        ("CAME", {}),
    ],
    ids=str,
)
def test_shards_follow_one_process(ranks, name, options):
    ranks.run(2, _follows_one_process, name, options)


def _evaluates_and_goes_on():
    """A forward with no backward leaves FSDP2 holding gathered weights, on both sides of eval()."""
    models = [shard(make_model(BF16)) for _ in range(2)]
    paused, plain = (BY_NAME["AdamWScheduleFree"](model.parameters()) for model in models)
    train(models[0], paused, range(3))
    with torch.no_grad():
        at_y = loss_on(models[0], 0, 0)
        paused.eval()
        average = make_model(BF16)
        for param, master in zip(average.parameters(), paused.master_weights(), strict=True):
            param.copy_(whole(master))
        assert loss_on(models[0], 0, 0) == loss_on(average, 0, 0) != at_y
    paused.train()
    train(models[0], paused, range(3, 5))
    train(models[1], plain, range(5))
    assert_equal(snapshot(paused), snapshot(plain))


def test_schedule_free_evaluates_its_average_and_goes_on(ranks):
    ranks.run(2, _evaluates_and_goes_on)


def _resumes(name, directory):
    def make():
        model = shard(make_model(BF16))
        params = hoststep.muon_groups(model) if name == "Muon" else model.parameters()
        return model, BY_NAME[name](params, state_dtype=INT8, max_grad_norm=1.0)

    def both(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    first, second = make(), make()
    train(*first, range(3))
    getattr(first[1], "eval", int)()
    dcp.save(both(*first), checkpoint_id=directory)
    dist.barrier()
    dcp.load(saved := both(*second), checkpoint_id=directory)
    set_state_dict(*second, model_state_dict=saved["model"], optim_state_dict=saved["optim"])
    for model, optimizer in (first, second):
        train(model, ready(optimizer), range(3, 5))
    assert_equal(snapshot(second[1]), snapshot(first[1]))


@pytest.mark.parametrize("name", ["Prodigy", "AdamWScheduleFree", "CAME", "Muon"])
def test_a_sharded_run_resumes_exactly(ranks, name, tmp_path):
    ranks.run(2, _resumes, name, tmp_path)
