"""Each mistake that the stand-in is there to catch, beside the program that is right."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p

import pytest
import torch

from tests.cuda_sim import HOST, Driver, Fault, Unsupported
from tests.cuda_sim.library import Status
from tests.cuda_sim.support import Program, enter, made, text_around

STORE = "st.global.b32 [%rd0], %r0"
INCREASE = f"ld.global.b32 %r0, [%rd0]; add.u32 %r0, %r0, 1; {STORE}"
SHARE, FETCH = "st.shared.b32 [%rd1], %r9", "ld.shared.b32 %r0, [%rd2]"
FEW = "setp.lt.u32 %p0, %r9, 8"
SHUFFLE = "shfl.sync.bfly.b32 %r0, %r9, 1, 31"
NEIGHBOUR = "xor.b64 %rd3, %rd0, 4; ld.global.b32 %r0, [%rd3]"


def words():
    return torch.zeros(64, dtype=torch.int32)


@pytest.mark.parametrize(
    ("wrong", "right", "complaint"),
    [
        ("ld.global.b32 %r0, [%rd0+4]", "ld.global.b32 %r0, [%rd0]", "out-of-bounds"),
        ("st.global.b8 [%rd0+-1], 0", "st.global.b8 [%rd0+3], 0", "out-of-bounds"),
        ("ld.shared.b32 %r0, [%rd1+4]", "ld.shared.b32 %r0, [%rd1]", "out-of-bounds"),
        ("ld.global.b32 %r0, [%rd1]", "cvta.shared.u64 %rd1, %rd1; ld.b32 %r0, [%rd1]", "out-of"),
        (
            "ld.global.v2.b32 {%r0, %r1}, [%rd0]",
            "ld.global.v2.b16 {%rs0, %rs1}, [%rd0]",
            "misaligned",
        ),
        (
            f"{FEW}; @%p0 mov.b32 %r0, 1; {STORE}",
            f"{FEW}; @%p0 mov.b32 %r0, 1; @%p0 {STORE}",
            "unwritten",
        ),
        (
            f"{FEW}; @%p0 mov.b32 %r1, 1; add.u32 %r1, %r1, 1; selp.b32 %r0, 0, %r1, %p0; {STORE}",
            f"{FEW}; @%p0 mov.b32 %r1, 1; add.u32 %r1, %r1, 1; selp.b32 %r0, %r1, 0, %p0; {STORE}",
            "unwritten",
        ),
        ("@%p0 ret", f"{FEW}; @%p0 ret", "unwritten"),
        (f"{FETCH}; {STORE}", f"{SHARE}; bar.sync 0; {FETCH}; {STORE}", "unwritten"),
        (f"{SHARE}; bar.warp.sync -1; {FETCH}", f"{SHARE}; bar.sync 0; {FETCH}", "no barrier"),
        (f"{FETCH}; {SHARE}", f"{FETCH}; bar.sync 0; {SHARE}", "no barrier"),
        (
            f"{INCREASE}; {SHUFFLE}, -1; {NEIGHBOUR}",
            f"{INCREASE}; bar.warp.sync -1; {NEIGHBOUR}",
            "no barrier",
        ),
        ("st.shared.b32 [words], %r9", "st.shared.b32 [words], 1", "different values"),
        (f"{INCREASE}; ld.global.nc.b32 %r0, [%rd0]", "ld.global.nc.b32 %r0, [%rd0]", "nc reads"),
        (
            f"{FEW}; @%p0 bar.sync 0; @!%p0 bar.sync 0",
            f"{FEW}; @%p0 ret; bar.sync 0",
            "wait for each",
        ),
        (
            f"{FEW}; @%p0 {SHUFFLE}, -1; bar.sync 0",
            f"{FEW}; @%p0 {SHUFFLE}, 255; bar.sync 0",
            "wait for",
        ),
        (f"{SHUFFLE}, 255", f"{SHUFFLE}, -1", "its own mask"),
        (
            f"setp.lt.u32 %p0, %r9, 7; @%p0 ret; {SHUFFLE}, -1; {STORE}",
            f"{FEW}; @%p0 ret; {SHUFFLE}, -1; {STORE}",
            "unwritten",
        ),
    ],
)
def test_undefined_behaviour_is_a_fault(wrong, right, complaint):
    Program.around(right).run(words())
    with pytest.raises(Fault, match=complaint):
        Program.around(wrong).run(words())


def test_blocks_race_whatever_their_barriers():
    first = "mov.u32 %r1, %ctaid.x; setp.eq.u32 %p0, %r1, 0"
    program = Program.around(f"{first}; @%p0 st.global.b32 [%rd0], 1; bar.sync 0; {NEIGHBOUR}")
    program.run(words(), grid=1)
    with pytest.raises(Fault, match="no barrier"):
        program.run(words(), grid=2)


@pytest.mark.parametrize(
    "code",
    [
        "sqrt.approx.f32 %r0, %r9",
        "add.rn.ftz.f32 %r0, %r9, %r9",
        "mul.f32 %r0, %r9, %r9",
        "add.u64 %r0, %r9, %r9",
        "add.u32 %r0, %r9, %r77",
        "ret; frobnicate.b32 %r0",
    ],
)
def test_what_is_unknown_is_refused_at_loading(code):
    with pytest.raises(Unsupported):
        Program.around(code)


@pytest.mark.parametrize(
    ("machine", "edit", "status"),
    [
        ({"version": 11080}, ("6.3", "7.8"), 0),
        ({"version": 11080}, ("6.3", "8.0"), Status.UNSUPPORTED_PTX_VERSION),
        ({"capability": (7, 0)}, ("", ""), Status.INVALID_PTX),
        ({}, ("6.3", "6.0"), Status.INVALID_PTX),
        ({}, ("[256]", "[49156]"), Status.INVALID_PTX),
    ],
)
def test_a_module_must_suit_the_driver_and_the_device(machine, edit, status):
    text = text_around(INCREASE).replace(*edit).encode()
    assert enter(Driver(**machine)).cuModuleLoadData(byref(c_void_p()), text) == status


@pytest.mark.parametrize("launch", [{"grid": 0}, {"block": 1025}, {"shared": 48 * 1024}])
def test_launches_have_limits(launch):
    assert Program.around(INCREASE).launch(0, **launch) == Status.INVALID_VALUE


def test_a_function_needs_its_own_context_current_on_the_calling_thread():
    driver = Driver(devices=2)
    assert driver.library.cuCtxGetCurrent(byref(c_void_p())) == Status.NOT_INITIALIZED
    program = Program.around("ret", driver)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(program.launch, 0).result() == Status.INVALID_CONTEXT
    assert program.launch(0, stream=driver.new_stream(1)) == Status.INVALID_HANDLE
    assert program.launch(0) == 0
    enter(driver, 1)
    assert program.launch(0) == Status.INVALID_HANDLE


def test_a_handle_without_its_type_is_cut_to_32_bits():
    cuda = enter(Driver())
    assert cuda.cuCtxSetCurrent(made(cuda.cuCtxGetCurrent).value) == Status.INVALID_CONTEXT


@pytest.mark.parametrize("where", [HOST, 1, "freed"])
def test_a_kernel_reaches_only_its_own_devices_memory(where):
    program = Program.around(INCREASE, driver := Driver(devices=2))
    with pytest.raises(Fault, match="out-of-bounds"), driver:
        tensor = driver.place(words(), 0 if where == "freed" else where)
        address = tensor.data_ptr()
        if where == "freed":
            del tensor
        program.launch(address)


@pytest.mark.parametrize("waits", [False, True])
def test_another_streams_work_is_seen_only_after_an_event(waits):
    program = Program.around(INCREASE, driver := Driver())
    cuda, side = program.cuda, driver.new_stream()
    with driver:
        program.launch((tensor := words()).data_ptr(), stream=side)
        cuda.cuEventRecord(event := made(cuda.cuEventCreate, 2), c_void_p(side))
        assert cuda.cuEventQuery(event) == Status.NOT_READY
        if waits:
            cuda.cuStreamWaitEvent(None, event, 0)
        assert tensor.sum().item() == 64 * waits


@pytest.mark.parametrize("waits", [False, True])
def test_a_copy_reads_pinned_memory_late(waits):
    with Driver() as driver:
        cuda, staging, target = enter(driver), driver.pinned(8).fill_(1), driver.allocate(0, 8)
        ends = c_void_p(target.data_ptr()), c_void_p(staging.data_ptr())
        assert cuda.cuMemcpyHtoDAsync_v2(*ends, c_size_t(9), None) == Status.INVALID_VALUE
        assert cuda.cuMemcpyHtoDAsync_v2(*ends, c_size_t(8), None) == 0
        if waits:
            cuda.cuStreamSynchronize(None)
        staging.fill_(2)
        assert target.tolist() == [1 if waits else 2] * 8


@pytest.mark.parametrize("same_stream", [False, True])
def test_freed_memory_lasts_only_for_its_own_streams_work(same_stream):
    program = Program.around(INCREASE, driver := Driver())
    with driver:
        tensor = driver.allocate(0, 256).zero_()
        address, stream = tensor.data_ptr(), 0 if same_stream else driver.new_stream()
        seen = driver.pinned(4)
        ends = c_void_p(seen.data_ptr()), c_void_p(address)
        program.launch(address, stream=stream)
        program.cuda.cuMemcpyDtoHAsync_v2(*ends, c_size_t(4), c_void_p(stream))
        del tensor
        program.cuda.cuStreamSynchronize(None)
    assert (seen.tolist() == [1, 0, 0, 0]) == same_stream


def test_it_counts_launches_waits_and_instructions():
    program = Program.around(INCREASE, driver := Driver())
    with driver:
        tensor = words()
        for _ in range(2):
            program.launch(tensor.data_ptr())
        total = tensor.sum()
        assert driver.counts.waits == 0
        assert total.item() == 128
    counts = driver.counts
    assert (counts.launched, counts.waits, counts.instructions) == ({"f": 2}, 1, 2 * 64 * 10)
    assert counts.loads == counts.stores == {4: 128}
