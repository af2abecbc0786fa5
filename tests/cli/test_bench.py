import json
import math
import os
import weakref
from collections import Counter
from dataclasses import replace
from itertools import chain, pairwise

import pytest
import torch

from hoststep._backends import Row, Work, launch
from hoststep._cli import main, terminal
from hoststep._cli.bench import peers, race
from hoststep._cli.bench.bytes_only import (
    BytesOnly,
    device_copy,
    moving_kernel,
    reading_kernel,
)
from hoststep._cli.bench.cases import CASES, Case, our_optimizer
from hoststep._cli.bench.compiled import compiled
from hoststep._cli.bench.traffic import moved, traffic_of
from hoststep._cli.bench.workload import Contender, Habits, Prepared, Workload, gpt2_shapes
from hoststep._ir import Buffer
from hoststep._placement.binding import bind
from hoststep.deepspeed import cpu_adam
from tests.backends.gpu.machines import CUDA_MACHINES, machine_called
from tests.tools import needs_compiler

SHAPES, PLAIN = [(40, 128), (256,)], Habits()


@pytest.fixture
def few_quick_steps(without_peer_packages, monkeypatch):
    monkeypatch.setattr(race, "_SHORTEST_SAMPLE", 1e-9)
    monkeypatch.setattr(race.gc, "collect", int)
    for name, case in CASES.items():  # These few include matrices and vectors.
        monkeypatch.setitem(CASES, name, replace(case, shapes=case.shapes[:8]))


def test_every_case_runs_and_names_its_missing_peers(few_quick_steps, monkeypatch, capfd):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "1")
    options = "--shrink 4096 --rounds 1 --device cpu --json"
    assert main(["bench", "all", *options.split()]) == 0
    output = capfd.readouterr()
    results = {case["name"]: case for case in json.loads(output.out)["cases"]}
    assert list(results) == [name for name in CASES if name != "lora-installed"]
    assert "lora-installed did not run: ModuleNotFoundError" in output.err
    assert torch.get_num_threads() == 1
    for name, result in results.items():
        ran = [row["name"] for row in result["contenders"]]
        ours = ["hoststep", *["bytes-only loop"] * CASES[name].memory_bound]
        assert ran[: len(ours)] == ours
        assert {*ran[len(ours) :], *result["absent"]} == {r.name for r in CASES[name].rivals}
        assert all("ModuleNotFoundError" in reason for reason in result["absent"].values())
    assert results["flat-adamw"]["elements"] == 2**26 // 4096
    assert results["flat-adamw"]["fastest_peer"] == "torch fused"
    assert results["flat-lion"]["speed_up"] is None
    assert results["gpu-int8"]["held_bytes_a_weight"] == pytest.approx(6.1, abs=0.3)
    assert "DeepSpeed did not run" in output.err


def test_without_a_gpu_its_cases_say_so(monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "device_count", int)
    assert main(["bench", "gpu-adamw"]) == 0
    assert "gpu-adamw did not run: torch finds no cuda device" in capfd.readouterr().out


def test_a_gpus_step_is_timed_from_idle_to_idle(monkeypatch):
    events = []
    monkeypatch.setattr(race, "perf_counter", lambda: events.append("clock") or 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append("wait"))
    workload = Workload([], torch.float32, device=torch.device("cuda"))
    workload.params = []
    race.Runner(workload, lambda: events.append("step"), "ours", warm_up_steps=1)
    assert events == ["wait", "clock", "step", "wait", "clock"]


@pytest.mark.parametrize("machine", CUDA_MACHINES)
@pytest.mark.parametrize(
    "cases", ["gpu-adamw", pytest.param("gpu-*", marks=pytest.mark.exhaustive)]
)
def test_the_gpu_cases_run_on_cuda(machine, cases, few_quick_steps, capfd):
    with machine_called(machine)():
        assert main(["bench", cases, "--shrink", "4096", "--rounds", "1", "--json"]) == 0
    document = json.loads(capfd.readouterr().out)
    assert (document["absent"], len(document["machine"]["gpus"])) == ({}, 1)
    assert document["cases"][0]["contenders"][1]["name"] == "device copy"
    failures = [why for case in document["cases"] for why in case["absent"].values()]
    assert [why for why in failures if "ModuleNotFoundError" not in why] == []


def test_the_budget_keeps_half_of_the_state():
    workload = Workload([(64, 128)] * 4, torch.float32)
    memory = CASES["gpu-budget"].optimizer(workload).memory()
    assert memory["device"] == memory["host"] == 4 * workload.elements


def test_gpt2_has_its_published_size():
    assert (len(gpt2_shapes()), sum(map(math.prod, gpt2_shapes()))) == (148, 124_439_808)


@pytest.mark.parametrize(
    ("name", "bytes_an_element"),
    [
        ("flat-adamw", 16 + 12),
        ("flat-lion", 12 + 8),
        ("gpt2-lamb", 16 + 16 + 12),
        ("gpt2-clip-bf16", 2 + 14 + 12),
        ("gpt2-clip-int8", 2 + 8 + 6 + 16 / 128),
        ("gpt2-undo", 4 + 16 + 12 + 12),
        ("lora-groups", 16 + 12),
        ("rule-nadam", 16 + 12),
        ("rule-ema", 20 + 16),
        ("rule-prodigy", 16 + 24 + 20),
        ("rule-schedule-free", 16 + 12),
        ("rule-adafactor", 8 + 4 + 8 + 4 + 12 * 256 / 5376),  # The vector also has its variance.
        ("rule-came", 4 + 4 + 8 + 12 + 8 + 12 * 256 / 5376),
    ],
)
def test_the_bytes_only_loop_counts_its_bytes_and_changes_none(name, bytes_an_element):
    case = CASES[name]
    workload = Workload(SHAPES, case.dtype)
    optimizer = our_optimizer(case.rule, workload, **case.options)
    optimizer.step()

    def contents():
        state = [value for state in optimizer.state.values() for value in state.values()]
        return [t.tolist() for t in (*workload.params, *state) if isinstance(t, torch.Tensor)]

    before, traffic = contents(), traffic_of(optimizer, case.rule)
    BytesOnly(traffic).step()
    assert moved(traffic) == (workload.elements, round(bytes_an_element * workload.elements))
    assert 2 * device_copy(traffic)().nbytes == moved(traffic)[1]
    assert contents() == before


@pytest.mark.parametrize("rule", ["Adafactor", "CAME", "Prodigy", "AdamWScheduleFree"])
def test_the_limit_reads_each_tensor_as_often_as_the_step_does(rule, monkeypatch):
    made, make = set(), Row.__init__

    def note(row, kernel, elements, *args, **kwargs):
        make(row, kernel, elements, *args, **kwargs)
        made.update([kernel] * (elements == workload.elements))

    monkeypatch.setattr(Row, "__init__", note)
    optimizer = our_optimizer(rule, workload := Workload(SHAPES[:1], torch.float32))
    optimizer.step()
    (traffic,) = traffic_of(optimizer, rule)
    whole = {"grad", *traffic.written}
    reads = Counter(b.name for kernel in made for b in kernel.loaded if b.name in whole)
    assert reads == Counter(chain(*traffic.earlier_reads, whole))


def test_the_bytes_only_kernel_keeps_every_load_and_store(target):
    """With a full mask, the very code that is timed shows all that it read and wrote."""
    grad, *written = (Buffer(name, torch.float32) for name in ("grad", "weight", "moment"))
    tensors, total = [torch.rand(1000) for _ in range(5)], torch.zeros(1, dtype=torch.float64)
    g, w, m = (tensor.view(torch.int32).clone() for tensor in tensors[:3])
    launch([bind(reading_kernel((grad, *written)), [*tensors[:3], total])], Work.KERNELS)
    assert total == (g ^ w ^ m).float().double().sum()

    row = bind(moving_kernel(grad, tuple(written), read_first=True, backups=True), tensors)
    row.scalars[0] = 2**32 - 1
    launch([row], Work.KERNELS)
    s = total.float().view(torch.int32)
    for tensor, expected in zip(tensors, (g, g ^ m ^ s, g ^ w ^ s, w, m), strict=True):
        assert torch.equal(tensor.view(torch.int32), expected)


@pytest.mark.parametrize("habits", [Habits(), Habits(half=True), Habits(sparse_rows=3)])
def test_the_bytes_only_loop_follows_the_gradients(habits):
    workload = Workload([(1000, 8)] * 4, torch.float32, habits)
    optimizer = our_optimizer("SGD", workload, momentum=0)
    optimizer.step()
    loop = BytesOnly(traffic := traffic_of(optimizer, "SGD"))
    workload.renew_gradients(draw=1)
    expected = []
    for param in workload.params:
        expected.append(param.detach().clone())
        if param.grad is not None:
            grad = param.grad.mul_(3).to_dense()
            expected[-1] = torch.where(grad != 0, grad, param.detach())
    loop.prepare()
    for weight in loop.weights:
        weight.rows[0].scalars[0] = 2**32 - 1  # A full mask turns the weight into the gradient.
    loop.step()
    assert all(map(torch.equal, workload.params, expected))
    assert moved(traffic)[1] == 12 * (
        4 * 3 * 8 if habits.sparse_rows else 32000 // (1 + habits.half)
    )


def assert_same_update(rival, rule, dtype=torch.float32, habits=PLAIN, **options):
    """A race means something only if the peer does the same job."""
    ours, theirs = Workload(SHAPES, dtype, habits), Workload(SHAPES, dtype, habits)
    start = ours.params[0].detach().float().clone()
    optimizer, step = our_optimizer(rule, ours, **options), rival.build(theirs)
    for factor in (1, -2, 3):
        for workload in (ours, theirs):
            workload.renew_gradients()
            for param in workload.params:
                param.grad.mul_(factor)
        optimizer.step()
        step()
    if dtype is torch.bfloat16:
        assert torch.equal(theirs.params[0], theirs.masters[0].bfloat16())
        change = theirs.masters[0] - Workload(SHAPES, torch.float32).params[0]
    else:
        change = theirs.params[0] - start
    torch.testing.assert_close(change, optimizer.master_weights()[0] - start, rtol=0.01, atol=5e-8)
    if "max_grad_norm" in options:
        clipped = theirs.masters if dtype is torch.bfloat16 else theirs.params
        assert torch.cat([p.grad.flatten() for p in clipped]).norm() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("rule", ["AdamW", "Adagrad", "Lion", "Lamb"])
def test_the_rules_for_torch_compile_are_ours(rule, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.compiler, "reset", int)
    assert_same_update(compiled(rule), rule)


@pytest.mark.parametrize(
    "name",
    [
        "flat-adagrad",
        "gpt2-clip",
        "gpt2-clip-bf16",
        "lora-groups",
        "rule-sgd",
        "rule-ema",
        "sparse-sgd",
        "sparse-adam",
        "gpu-lion",
        "lora-adafactor",
        "rule-came",
        "rule-schedule-free",
    ],
)
def test_peers_do_our_job(name):
    case = CASES[name].shrunk(1024)
    assert_same_update(case.rivals[0], case.rule, case.dtype, case.habits, **case.options)


def test_muon_and_adamw_do_the_same_together_and_apart():
    case = CASES["muon-with-adamw"]
    together, apart = (Workload(SHAPES * 2, torch.float32) for _ in range(2))
    case.optimizer(together).step()
    case.rivals[0].build(apart)()
    assert all(map(torch.equal, together.params, apart.params))


def test_the_textbook_rule_is_adamw():
    assert_same_update(Contender("", lambda work: CASES["rule-user"].optimizer(work).step), "AdamW")


@pytest.mark.exhaustive
def test_deepspeed_runs_on_our_op_in_one_case_alone(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    pytest.importorskip("deepspeed")
    needs_compiler()
    case, workload = CASES["lora-installed"], Workload(SHAPES, torch.float32)
    assert case.optimizer(workload).ds_opt_adam is cpu_adam
    assert case.rivals[0].build(workload).__self__.ds_opt_adam is not cpu_adam


def test_each_step_has_new_gradients_and_all_meet_the_same_halves(monkeypatch):
    monkeypatch.setattr(race, "_SHORTEST_SAMPLE", 0)
    halves, earlier = {"plain": [], "prepared": []}, []

    def rival(name):
        def build(workload):
            def look():
                assert not any(reference() for reference in earlier)
                earlier.extend(weakref.ref(p.grad) for p in workload.params if p.grad is not None)
                halves[name].append(tuple(p.grad is not None for p in workload.params))

            return Prepared(look, int) if name == "prepared" else look

        return Contender(name, build)

    case = Case("", "", "AdamW", [(8,)] * 32, list(map(rival, halves)), habits=Habits(half=True))
    assert race.race(case, rounds=3)["absent"] == {}
    assert halves["plain"] == halves["prepared"]
    assert [sum(half) for half in halves["plain"]] == [32] * 2 + [16] * 6
    assert len(set(halves["plain"])) == 7


@pytest.mark.exhaustive
def test_the_five_passes_around_deepspeed_do_our_job(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    pytest.importorskip("deepspeed")
    needs_compiler()
    rival = peers.with_masters("AdamW", clip=True)[1]
    assert_same_update(rival, "AdamW", torch.bfloat16, max_grad_norm=1.0)


def test_ratios_order_and_failures_on_a_scripted_clock(monkeypatch):
    timed = []

    def rival(name, seconds, role="peer"):
        def step():
            pass

        step.script = name, seconds
        return Contender(name, lambda _: step, role)

    def scripted(step):
        name, seconds = getattr(step, "script", (type(getattr(step, "__self__", 0)).__name__, 0.1))
        timed.append(name)
        return seconds

    monkeypatch.setattr(race, "_seconds", scripted)
    monkeypatch.setattr(race, "_SHORTEST_SAMPLE", 0)
    rivals = [rival("slow", 5.0), rival("near", 0.2), rival("other", 0.05, "reference")]
    broken = Contender("broken", lambda _: 1 / 0)
    result = race.race(Case("", "", "AdamW", SHAPES, [broken, *rivals]), rounds=10)

    rows = {row["name"]: (row["ratio"], row["rounds"]) for row in result["contenders"][2:]}
    assert rows == {"slow": (50, 3), "near": (2, 10), "other": (0.5, 10)}
    assert (result["fastest_peer"], result["speed_up"]) == ("near", 2)
    assert result["absent"] == {"broken": "ZeroDivisionError: division by zero"}
    assert len({before for before, name in pairwise(timed) if name == "near"}) > 1


def test_what_peers_print_stays_out_of_the_results(capfd):
    with terminal.chatter_to_stderr():
        print("from Python")
        os.write(1, b"from C\n")
    os.write(1, b"results")
    assert tuple(capfd.readouterr()) == ("results", "from Python\nfrom C\n")
