"""The ARM kernels, formulas and driver, under qemu, on the very rows that the product lays out."""

import ctypes
import re
import struct
import subprocess
from array import array
from pathlib import Path

import pytest
import torch

from hoststep import _backends
from hoststep._backends import Row, Work
from hoststep._backends.cpu import carrying, driver, formulas, jit, launch, loops, openmp, strided
from hoststep._backends.cpu.targets import targets_for
from tests.backends.cpu import workload
from tests.backends.cpu.reducing import SCALED_LINES, results_of, row_over, spread
from tests.backends.cpu.workload import (
    KERNELS,
    OF_EVERY_FORMAT,
    STEP,
    assert_same_outcome,
    inputs,
    stepped,
)
from tests.tools import ARM_COMPILER, ARM_EMULATOR, needs_arm_tools

THREADS = "3"
TARGETS = {target.name: target for target in targets_for("aarch64-unknown-linux-gnu")}
# Stand-ins for the addresses of functions, in the order of replay.c's `bases`.
_NAMES = "sums stores tile finish formulas write_cells gather scatter fork thread_number"
STAND_INS = range(0x5EED << 48, (0x5EED << 48) + 10)
FUNCTIONS = dict(zip(_NAMES.split(), STAND_INS, strict=True))


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """A directory with replay.o, and each target's driver and strided transfers."""
    needs_arm_tools()
    directory, source = tmp_path_factory.mktemp("aarch64"), Path(__file__).with_name("replay.c")
    subprocess.run([ARM_COMPILER, "-fopenmp", "-c", source], cwd=directory, check=True)
    for name, target in TARGETS.items():
        for part, text in ("driver", driver.source(target, "gomp")), ("strided", strided.source()):
            (directory / f"{name}-{part}.o").write_bytes(jit.object_file(text, target))
    return directory


def _replay(program, arguments, row, workshop, tensors):
    """Moves all that the launch can reach into `program`, and its results back."""
    shop, rows, count, work, grad_factor = arguments
    arrays = [
        *vars(row).values(),
        *vars(workshop).values(),
        *row.record.arrays,
        *(row.numbers or ()),
    ]
    arrays = [words for words in arrays if isinstance(words, array) and words]
    with_addresses = [(rows, 8 * count)]
    with_addresses += [(each.address, ctypes.sizeof(each.record)) for each in (row, workshop)]
    with_addresses += [(a.buffer_info()[0], 8 * len(a)) for a in arrays if a.typecode == "Q"]
    data = [(a.buffer_info()[0], 8 * len(a)) for a in arrays if a.typecode == "d"]
    scratch = torch.frombuffer(workshop.memory, dtype=torch.uint8)
    data += [(s.data_ptr(), s.nbytes()) for s in (t.untyped_storage() for t in (*tensors, scratch))]
    image, offsets = bytearray(), {}
    for span in with_addresses + data:
        offsets[span] = len(image)
        image += ctypes.string_at(*span) + bytes(-span[1] % 64)

    def moved(address):
        places = offsets.items()
        return next((o + address - s for (s, size), o in places if 0 <= address - s < size), None)

    pointers, cells = array("Q"), memoryview(image).cast("Q")
    for cell in range(offsets[data[0]] // 8):
        if (word := cells[cell]) in STAND_INS or moved(word) is not None:
            cells[cell] = moved(word) or 0
            pointers.extend([8 * cell, STAND_INS.index(word) + 1 if word in STAND_INS else 0])
    head = moved(shop), moved(rows), count, work, len(image), len(pointers) // 2, grad_factor
    file = program.with_suffix(".image")
    file.write_bytes(struct.pack("6Qd", *head) + bytes(pointers) + image)
    subprocess.run([ARM_EMULATOR, program, file, THREADS], check=True, timeout=120)
    image = file.read_bytes()[-len(image) :]
    for start, size in data:
        ctypes.memmove(start, image[offsets[start, size] :][:size], size)


@pytest.fixture
def on_arm(runtime, tmp_path, monkeypatch):
    """After a call, the next row is built for that target, and its launch is replayed there."""

    def move_to(target):
        objects, rows, tensors = [runtime / "replay.o", *runtime.glob(f"{target}-*")], [], []
        make_row = Row.__init__

        def build(source):
            objects.append(tmp_path / f"{len(objects)}.o")
            objects[-1].write_bytes(jit.object_file(source, TARGETS[target]))
            return {name: FUNCTIONS[name] for name in re.findall(r"define \w+ @(\w+)", source)}

        def keep_row(row, *arguments, **options):
            make_row(row, *arguments, **options)
            rows.append(row)

        def replay(*arguments):
            program = tmp_path / "replay"
            link = [ARM_COMPILER, "-fopenmp", "-static", *objects, "-lm", "-o", program]
            subprocess.run(link, check=True, capture_output=True)
            _replay(program, arguments, rows.pop(), launch.workshop(), tensors)
            tensors.clear()
            return 0

        def compile_kernel(kernel, _, *variant):
            return build(loops.source(kernel, TARGETS[target], *variant))

        there = openmp.Runtime("gomp", FUNCTIONS["fork"], FUNCTIONS["thread_number"], None)
        transfers = {name: FUNCTIONS[name] for name in ("gather", "scatter")}
        monkeypatch.setenv("HOSTSTEP_NUM_THREADS", THREADS)
        monkeypatch.setattr(Row, "__init__", keep_row)
        monkeypatch.setattr(loops, "compiled", compile_kernel)
        monkeypatch.setattr(formulas, "compiled", lambda each: build(formulas.source(each)))
        monkeypatch.setattr(strided, "_compiled", lambda _: transfers)
        monkeypatch.setattr(driver, "entry_point", lambda *_: replay)
        monkeypatch.setattr(openmp, "find_runtime", lambda: there)
        monkeypatch.setattr(carrying, "MOST_CHUNKS", 8)  # So that the scratch is quick to move.
        monkeypatch.setattr(launch, "_per_thread", launch._PerThread())
        return tensors

    return move_to


@pytest.mark.parametrize(
    ("target", "name", "transposed"),
    [
        *(("neon", name, False) for name in [*OF_EVERY_FORMAT, "nadam", "radam"]),
        ("neon", "lamb", True),
        ("generic", "adam-fp16-bf16", True),
        ("generic", "lamb", False),
    ],
)
def test_same_bits_as_this_cpu(on_arm, target, name, transposed):
    expected, tensors, count = stepped(name), inputs(name), torch.tensor([STEP - 1.0])
    if transposed:
        tensors[0] = tensors[0].repeat_interleave(2, 1)[:, ::2]
        tensors[1] = tensors[1].T.contiguous().T
    unsent = on_arm(target)
    unsent += [*tensors, count]
    workload.run_with_formulas(KERNELS[name], tensors, count)
    assert_same_outcome([*tensors, count], expected)
    assert not unsent


def test_the_same_sums_and_maxima_by_line(on_arm):
    shape = 2, 600, 37
    tensors = spread(*shape), torch.randn(2, 600, 1), torch.randn(2, 1, 37)
    expected = results_of(SCALED_LINES, shape, tensors)
    unsent = on_arm("neon")
    row, results = row_over(SCALED_LINES, shape, tensors)
    unsent += [*tensors, *results]
    _backends.launch([row], Work.KERNELS)
    assert_same_outcome(results, expected)
    assert not unsent
