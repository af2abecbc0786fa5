"""The benchmark reaches into the pipeline, so it could break unnoticed. No time is asserted."""

import importlib
from pathlib import Path

import torch

from tests.offload.support import BUCKET


def test_the_simulation_copies_what_the_pipeline_would(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("offload_simulation")
    simulation = module.Simulation([torch.Size([BUCKET])] * 3, None)
    crossed, seconds = [], simulation.device.seconds
    simulation.device.seconds = lambda size, crosses=True: crossed.append(crosses) or seconds(size)
    for stale, copies_of_each_bucket in ((False, 2), (True, 3)):
        crossed.clear()
        simulation.step_seconds(stale)
        assert sum(crossed) == 3 * copies_of_each_bucket


def test_the_simulation_of_released_gradients_copies_each_bucket_both_ways(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("offload_simulation")
    simulation = module.Simulation([torch.Size([BUCKET])] * 3, None, release_grads=True)
    moves = []
    for name in ("download", "write"):
        monkeypatch.setattr(simulation.staging, name, lambda *_, name=name: moves.append(name))
    for in_backward in (False, True):
        moves.clear()
        simulation.seconds_after(0.0, in_backward)
        assert sorted(moves) == ["download"] * 3 + ["write"] * 3


def test_under_a_budget_the_simulation_copies_and_updates_only_the_hosts_share(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("offload_simulation")
    simulation = module.Simulation([torch.Size([BUCKET])] * 4, None, device_budget=20 * BUCKET)
    before, uploads = [param.detach().clone() for param in simulation.params], []
    monkeypatch.setattr(simulation.staging, "write", lambda *_: uploads.append(None))
    simulation.step_seconds(stale=False)
    assert len(uploads) == 2 and all(map(torch.equal, before, simulation.params))


def test_the_hooks_stay_within_a_number_of_calls(monkeypatch):
    """With time, this would not be a test. Calls of Python and C functions stand in for it."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("offload_hooks")
    limits = {"release_grads": 55, "step_in_backward()": 50, "step_in_backward(), offload": 85}
    for name, most in limits.items():
        run = module.Hooked(64, *module.WAYS[name])
        run.seconds()
        assert 0 < run.calls() < most, name
