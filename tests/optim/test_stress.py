"""Threads, forks, interrupts, long runs and huge tensors."""

import faulthandler
import gc
import itertools
import mmap
import multiprocessing
import os
import signal
import sys
import threading
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import hoststep
from hoststep._step import slot
from hoststep.deepspeed import DeepSpeedCPUAdagrad, DeepSpeedCPUAdam, FusedLamb, FusedLion
from tests.optim.catalogue import (
    ADAM,
    ADAMW,
    BF16,
    F32,
    INT8,
    LAMB,
    SGD,
    bits,
    copies,
    every_format,
    give_gradients,
    over,
    parameters,
    random_weights,
    snapshot,
    train,
    weight,
)
from tests.tools import linux_only, memory_figure

EVERYTHING = {"state_dtype": INT8, "max_grad_norm": 1.0, "skip_nonfinite": True, "undo": True}
LARGE = [(200_001,), (7,), (300, 300)]


@pytest.fixture(autouse=True)
def _two_threads(monkeypatch):
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", "2")


def large_run(kind=LAMB, seed=0, steps=3):
    params = random_weights(F32, LARGE, seed)
    return snapshot(train(kind(params, lr=0.01 * (1 + seed), max_grad_norm=1.0), range(steps)))


@over("kind", ADAMW, LAMB)
def test_two_optimizers_in_two_threads(kind):
    barrier = threading.Barrier(2)

    def run(seed, wait=lambda: None):
        params = random_weights(F32, LARGE, seed)
        give_gradients(params, seed)
        optimizer = kind(params, lr=0.01 * (1 + seed), max_grad_norm=1.0 + seed)
        for _ in range(40):
            wait()
            optimizer.step()
        return snapshot(optimizer)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: run(seed, lambda: barrier.wait(60)), range(2)))
    assert together == [run(0), run(1)]


def in_two_threads(first, second):
    barrier = threading.Barrier(2)

    def run(work):
        barrier.wait(60)
        work()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (first, second)))


@pytest.mark.parametrize(
    ("make", "length"),
    [
        (lambda params: hoststep.SGD(params, lr=1.0), 10_000_000),
        (lambda params: hoststep.Lion(params, lr=1.0, undo=True), 1_000_000),
        (lambda params: hoststep.Lion(params, lr=1.0, offload=True), 1_000_000),
        (lambda params: DeepSpeedCPUAdam(params, lr=1.0, betas=(0, 0), eps=0), 1_000_000),
        (lambda params: FusedLion(params, lr=1.0), 1_000_000),
    ],
    ids=["SGD", "undo", "offload", "DeepSpeedCPUAdam", "FusedLion"],
)
def test_two_threads_on_one_optimizer_lose_no_update(make, length):
    params = [torch.zeros(length, requires_grad=True) for _ in range(3)]
    optimizer = make(params)

    def run():
        for _ in range(10):
            for param in params:
                param.grad = torch.ones(length)  # It frees what the other thread may be reading.
            optimizer.step()

    in_two_threads(run, run)
    assert all((p == -20).all() and optimizer.state[p]["step"] == 20 for p in params)


@over("kind", hoststep.Lion, FusedLion)
def test_one_thread_steps_while_another_saves_and_loads(kind):
    params = [weight(torch.zeros(200_000), 1) for _ in range(3)]
    optimizer = kind(params, lr=1.0)
    optimizer.step()

    def save_and_load():
        for _ in range(20):
            optimizer.load_state_dict(optimizer.state_dict())

    in_two_threads(lambda: [optimizer.step() for _ in range(99)], save_and_load)
    assert all((param == -100).all() for param in params)
    assert len({float(state["step"]) for state in optimizer.state.values()}) == 1


def test_two_threads_compile_the_same_kernel_at_once():
    barrier = threading.Barrier(2)

    def run(_):
        optimizer = ADAM(random_weights(torch.float64), amsgrad=True, state_dtype=BF16, undo=True)
        barrier.wait(60)
        return snapshot(train(optimizer, range(2)))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first == second


@linux_only
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_training_from_a_forked_data_loader():
    def run(**options):
        (param,) = random_weights(shapes=LARGE[:1])
        optimizer = ADAMW([param])
        for _ in range(2):  # The second epoch forks after threaded steps.
            for batch in torch.utils.data.DataLoader([1.0, -2.0, 3.0], timeout=60, **options):
                param.grad = torch.full_like(param, batch.item())
                optimizer.step()
        return snapshot(optimizer)

    (param,) = random_weights(shapes=LARGE[:1])
    alone = ADAMW([param])
    for value in [1.0, -2.0, 3.0] * 2:
        param.grad = torch.full_like(param, value)
        alone.step()
    assert run(num_workers=2, multiprocessing_context="fork") == snapshot(alone)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_steps_on_one_thread_and_says_so():
    optimizer = train(LAMB(random_weights(F32, LARGE), max_grad_norm=1.0), range(2))
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        torch.set_num_threads(1)  # Or torch's own operations would hang.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = snapshot(train(optimizer, [2])), large_run(ADAM)
        sender.send((results, {str(warning.message) for warning in caught}))

    process = context.Process(target=child, daemon=True)
    process.start()
    try:
        assert receiver.poll(60), "the child hung or died"
        results, messages = receiver.recv()
    finally:
        process.kill()
        process.join()
    assert results == (snapshot(train(optimizer, [2])), large_run(ADAM))
    assert any("one thread" in message for message in messages)


def interrupted(action, line, number=signal.SIGINT):
    """Runs `action` with a signal at the package's `line`th line. False if it has fewer."""
    package, lines = str(Path(hoststep.__file__).parent), itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(package):
            return None
        if event == "line" and next(lines) == line:
            signal.raise_signal(number)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except (KeyboardInterrupt, SystemExit):
        return True
    finally:
        sys.settrace(previous)
    assert next(lines) <= line, "the interrupt was swallowed"
    return False


@pytest.fixture
def _ctrl_c():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    restored = signal.signal(signal.SIGINT, previous)
    assert restored is signal.default_int_handler


@pytest.mark.usefixtures("_ctrl_c")
@pytest.mark.parametrize(
    ("action", "earlier", "stride"), [("step", 0, 23), ("step", 2, 3), ("rollback", 2, 3)]
)
def test_ctrl_c_anywhere_leaves_all_of_it_done_or_none(action, earlier, stride, monkeypatch):
    monkeypatch.setattr(slot, "_WORTH_TRADING", 100)  # Both ways of keeping backups run.

    def prepared():
        params = random_weights(BF16, [(130,), (3,)])
        optimizer = train(ADAMW(params, **EVERYTHING), range(earlier))
        old = [param.grad for param in params]  # Kept until the new ones have other addresses.
        give_gradients(params, len(old))
        return optimizer

    finished = prepared()
    before = snapshot(finished)
    getattr(finished, action)()
    after, later = snapshot(finished), snapshot(train(finished, [9]))
    outcomes = set()
    for line in itertools.count(0, stride):
        optimizer = prepared()
        if not interrupted(getattr(optimizer, action), line):
            break
        assert snapshot(optimizer) in (before, after)
        outcomes.add(untouched := snapshot(optimizer) == before)
        if untouched:
            getattr(optimizer, action)()
        assert snapshot(train(optimizer, [9])) == later
    assert outcomes == {False, True}


@pytest.fixture
def _preemption():
    """As a job does that must stop when the cluster tells it to."""

    def stop(number, frame):
        sys.exit(number)

    previous = signal.signal(signal.SIGTERM, stop)
    yield
    assert signal.signal(signal.SIGTERM, previous) is stop


def load_another(optimizer):
    optimizer.load_state_dict(optimizer.later)


def apply_the_average(optimizer):
    with optimizer.ema_applied():
        pass


def subgroup_step(optimizer):
    parameters(optimizer)[1].grad = None
    optimizer.step_subgroup(5)


def sparse_step(optimizer):
    parameters(optimizer)[0].grad = parameters(optimizer)[0].grad.to_sparse(1)
    optimizer.step()


def step(optimizer):
    optimizer.step()


PREEMPTED = {
    "plain step": (hoststep.AdamW, {}, 2, step),
    "first step": (hoststep.AdamW, {}, 0, step),
    "offload": (hoststep.AdamW, {"offload": True, "ema_decay": 0.5}, 2, step),
    "stages": (hoststep.Adafactor, {}, 2, step),
    "sparse": (hoststep.Adagrad, {}, 2, sparse_step),
    "rollback": (hoststep.AdamW, {"undo": True}, 2, hoststep.AdamW.rollback),
    "load": (hoststep.AdamW, {}, 2, load_another),
    "ema_applied": (hoststep.AdamW, {"ema_decay": 0.5}, 2, apply_the_average),
    "DeepSpeed's step": (DeepSpeedCPUAdam, {}, 2, step),
    "DeepSpeed's first step": (FusedLamb, {}, 0, step),
    "DeepSpeed's sparse step": (DeepSpeedCPUAdagrad, {}, 2, sparse_step),
    "DeepSpeed's subgroup": (DeepSpeedCPUAdam, {}, 2, subgroup_step),
    "DeepSpeed's load": (FusedLion, {}, 2, load_another),
}
_SAMPLED_LINES = 60


@pytest.mark.usefixtures("_preemption")
@over("case", *PREEMPTED)
def test_a_raising_sigterm_handler_finds_counts_and_tensors_in_agreement(case):
    kind, options, earlier, action = PREEMPTED[case]
    weights = random_weights(F32, [(4, 3), (3,)])
    later = train(kind(copies(weights), lr=0.5, **options), [7]).state_dict()

    def prepared():
        optimizer = train(kind(copies(weights), lr=0.1, **options), range(earlier))
        give_gradients(parameters(optimizer), 5)
        optimizer.later = later
        return optimizer

    def everything(optimizer):
        return bits([parameters(optimizer), optimizer.state_dict()])

    def outcome(line):
        optimizer = prepared()
        stopped = interrupted(lambda: action(optimizer), line, signal.SIGTERM)
        return stopped, everything(optimizer), everything(train(optimizer, [9]))

    untouched, finished = prepared(), prepared()
    action(finished)
    allowed = [(everything(each), everything(train(each, [9]))) for each in (untouched, finished)]
    lines = next(2**power for power in itertools.count(4) if not outcome(2**power)[0])
    for line in range(0, lines, lines // _SAMPLED_LINES | 1):
        stopped, *found = outcome(line)
        assert tuple(found) in allowed, line
        if not stopped:
            break


@linux_only
@pytest.mark.parametrize(
    "case", ["first step", "rollback", "load", "ema_applied", "DeepSpeed's step"]
)
def test_a_native_handler_survives(case, tmp_path):
    kind, options, earlier, action = PREEMPTED[case]
    optimizer, calls = train(kind(random_weights(), **options), range(earlier)), []
    optimizer.later = optimizer.state_dict()
    give_gradients(parameters(optimizer), 0)
    previous = signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
    with open(tmp_path / "stacks", "w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks, all_threads=False, chain=True)
        try:
            action(optimizer)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, previous)
    assert calls == [1] and "test_a_native_handler" in (tmp_path / "stacks").read_text()


@linux_only
@pytest.mark.usefixtures("_ctrl_c")
def test_a_real_ctrl_c_during_threaded_steps():
    params = [weight(torch.zeros(1 << 20), -1) for _ in range(3)]
    optimizer = SGD(params, lr=1.0, momentum=0)
    optimizer.step()
    for delay in (0.003, 0.01, 0.02):
        timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            for _ in range(100_000):
                optimizer.step()
        timer.join()
        count = optimizer.state[params[0]]["step"]
        assert all((p == count).all() and optimizer.state[p]["step"] == count for p in params)


@linux_only
@pytest.mark.parametrize(
    ("steps", "options", "replan"), [(100_000, {}, False), (3000, EVERYTHING, True)]
)
def test_memory_is_flat(steps, options, replan):
    params = [weight(torch.ones(9), 1, BF16) for _ in range(2)]
    optimizer, grad = ADAMW(params, **options), params[1].grad

    def run(count):
        for step in range(count):
            optimizer.param_groups[0]["lr"] = 1 / (step + 1000)
            params[1].grad = None if replan and step % 2 else grad.clone()
            optimizer.step()
        gc.collect()
        return memory_figure("/proc/self/status", "RssAnon"), sys.getallocatedblocks()

    (resident, objects), (resident_after, objects_after) = run(500), run(steps)
    assert resident_after - resident < 2**20 and objects_after - objects < 500
    assert optimizer.state[params[0]]["step"] == 500 + steps


@every_format
@over("kind", ADAMW, LAMB)
def test_a_step_allocates_nothing_that_grows_with_the_tensors(kind, dtype, options):
    def allocated(rows):
        params = [weight(torch.ones(rows, 256), 1, dtype) for _ in range(2)]
        params[1].grad = params[1].grad.T.contiguous().T
        optimizer = kind(params, max_grad_norm=1.0, undo=True, **options)
        optimizer.step()
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            optimizer.step()
            params[0].grad = None  # The next step must be planned again.
            optimizer.step()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            control = torch.empty(64, dtype=torch.uint8)
        tensors = sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)
        assert tensors >= control.nbytes
        return tensors + peak

    # Both are large enough for every thread, each of which has a scratch area of fixed size.
    assert allocated(4096) - allocated(512) < 2**16


@linux_only
@pytest.mark.exhaustive
def test_a_tensor_of_more_than_two_to_the_31_elements():
    columns, rows = 2**16, 2**15 + 1
    if memory_figure("/proc/meminfo", "MemAvailable") < 2.5 * rows * columns:
        pytest.skip("needs 5 GiB of memory")
    # A broadcast gradient, and a rule without state, leave only the weight's 4 GiB.
    param = torch.zeros(rows, columns, dtype=BF16)
    grads = (torch.arange(rows) % 7 + 1).to(BF16)
    param.grad = grads[:, None].expand(rows, columns)
    optimizer = SGD([param], lr=1.0, momentum=0, rounding="nearest", skip_nonfinite=True)
    optimizer.step()
    assert bits(list(param.view(torch.int16).aminmax(dim=1))) == bits(
        [(-grads).view(torch.int16)] * 2
    )
    assert optimizer.grad_norm.item() == pytest.approx(grads.double().norm().item() * columns**0.5)

    # Plain arrays take another route. Untouched zero pages cost no memory.
    param.grad = None
    flat = param.view(-1)
    flat.grad = torch.frombuffer(mmap.mmap(-1, flat.nbytes, mmap.MAP_PRIVATE), dtype=BF16)
    places = torch.tensor([0, 2**31 - 1, 2**31, len(flat) - 1])
    flat.grad[places], flat[places] = 1, 0
    SGD([flat], lr=1.0, momentum=0, rounding="nearest").step()
    assert (flat[places] == -1).all()
    assert bits(param[:, 1]) == bits(-grads)
