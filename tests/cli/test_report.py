import json
from itertools import islice
from types import SimpleNamespace

import pytest

from hoststep._backends.cpu import openmp
from hoststep._cli import main
from hoststep._cli.report import findings, self_check
from hoststep._probe import native
from tests.tools import linux_only


@pytest.fixture
def report(capfd):
    def run():
        status = main(["report", "--json"])
        return status, json.loads(capfd.readouterr().out)

    return run


@pytest.fixture
def few_checks(monkeypatch):
    checks = list(islice(self_check._checks(), 1, 3))
    monkeypatch.setattr(self_check, "_checks", lambda: checks)


def test_every_rule_is_checked_in_every_format(report):
    status, found = report()
    assert (status, found["problems"]) == (0, [])
    assert set(found["self_check"].values()) == {None}
    weights = ["float32", "float64"] + [
        f"{dtype} {rounding}"
        for dtype in ("bfloat16", "float16")
        for rounding in ("compensated", "stochastic", "nearest")
    ]
    states = ["float32 state", "bfloat16 state", "int8 state"]
    for rule in ("Adam", "AdamW", "Adagrad", "Lion", "Lamb"):
        checked = " ".join(name for name in found["self_check"] if name.startswith(f"{rule},"))
        for part in [*(f"{weight} weights" for weight in weights), *states]:
            assert f", {part}" in checked


def test_text_gives_the_target_the_threads_and_the_devices(few_checks, target, monkeypatch, capfd):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "2")
    monkeypatch.setattr(findings, "list_devices", lambda: ["Arc [/A770]"])
    assert main(["report"]) == 0
    text = " ".join(capfd.readouterr().out.split())
    for part in (f"Target {target}", "2 (HOSTSTEP_NUM_THREADS is set)", "Arc [/A770]", "2 of 2"):
        assert part in text


def test_it_says_which_probe_runs_and_why(few_checks, monkeypatch, report, capfd):
    def text():
        assert main(["report"]) == 0
        return " ".join(capfd.readouterr().out.split())

    assert report()[1]["probe"] == {"kind": "native", "reason": None}
    assert "Probe native" in text()
    monkeypatch.setattr(native, "find", lambda: "no [/shim]")
    assert report()[1]["probe"] == {"kind": "Python", "reason": "no [/shim]"}
    assert "Probe Python (no [/shim])" in text()


def test_a_wrong_kernel_fails_the_self_check(few_checks, monkeypatch, report):
    def run_with_a_wrong_scalar(row, scalars):
        gains = {source: 0.0011 for source, n in scalars.items() if n == pytest.approx(1 - 0.999)}
        return run_once(row, scalars | gains)

    run_once = self_check.run_once
    monkeypatch.setattr(self_check, "run_once", run_with_a_wrong_scalar)
    status, found = report()
    assert status == 1
    assert "exp_avg_sq" in next(iter(found["self_check"].values()))
    assert "failed the self-check" in found["problems"][0]


def test_a_kernel_that_raises_is_listed(few_checks, monkeypatch, capfd):
    monkeypatch.setattr(self_check, "run_once", lambda *_: 1 / 0)
    assert main(["report"]) == 1
    assert "ZeroDivisionError" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HOSTSTEP_TARGET", "[/fast]"),
        ("HOSTSTEP_TARGET", "sycl"),
        ("HOSTSTEP_NUM_THREADS", "0"),
        ("HOSTSTEP_NUM_THREADS", "many"),
    ],
)
def test_a_bad_environment_value_gets_advice(variable, value, monkeypatch, report, capfd):
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(findings, "list_devices", list)
    status, found = report()
    (problem,) = found["problems"]
    assert (status, found["self_check"]) == (1, None)
    assert variable in problem
    assert "unset it" in problem.lower()
    assert main(["report"]) == 1
    assert value in capfd.readouterr().out


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "advice"),
    [
        (findings, "usable_cores", lambda: 1, "HOSTSTEP_NUM_THREADS=1"),
        (findings, "choose_threads", lambda: (1, ""), "one of 2 cores"),
        pytest.param(
            findings,
            "shutil",
            SimpleNamespace(disk_usage=lambda _: (0, 0, 0)),
            "--shm-size",
            marks=linux_only,
        ),
        (findings, "list_devices", lambda: 1 / 0, "driver"),
        (openmp, "find_runtime", lambda: None, "OpenMP"),
        (native, "find", lambda: "no shim", "checks its tensors in Python"),
    ],
)
def test_what_is_off_gets_advice(owner, name, replacement, advice, monkeypatch, report):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "2")
    monkeypatch.setattr(findings, "self_check", dict)
    monkeypatch.setattr(findings, "usable_cores", lambda: 2)
    assert advice not in " ".join(report()[1]["advice"])
    monkeypatch.setattr(owner, name, replacement)
    status, found = report()
    assert status == 0
    assert advice in " ".join(found["advice"])
