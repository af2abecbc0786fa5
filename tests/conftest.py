import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from hoststep._backends.cpu.targets import available_targets
from tests import grids

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


FORCED_TARGET = os.environ.get("HOSTSTEP_TARGET")


@pytest.fixture(params=[FORCED_TARGET] if FORCED_TARGET else [t.name for t in available_targets()])
def target(request, monkeypatch):
    """Reruns a test with each of this CPU's targets forced, or with the one in the environment."""
    monkeypatch.setenv("HOSTSTEP_TARGET", request.param)
    return request.param


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the slowest checks")
    parser.addoption(
        "--sample-grids",
        action="store_true",
        help="run each value of a large grid, not each combination; --exhaustive overrides it",
    )


@pytest.hookimpl(trylast=True)  # After -k and -m, so that a sample is one of what they chose.
def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        left_out = {item for item in items if item.get_closest_marker("exhaustive")}
        if config.getoption("sample_grids"):
            left_out |= grids.redundant(item for item in items if item not in left_out)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Or every full collection of garbage would walk all that the test modules have imported."""
    gc.collect()
    gc.freeze()


def _fail_a_skip_in_ci(report):
    """CI installs every tool, so a skip there means that something went untested."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if not item.get_closest_marker("gpu"):
        _fail_a_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    _fail_a_skip_in_ci(report)
    return report
