"""The ARM kernels, formulas and driver, under qemu, on the very rows that the product lays out."""

import ctypes
import struct
import subprocess
from array import array
from pathlib import Path

import pytest
import torch

from hoststep._backends.cpu import carrying, driver, formulas, jit, launch, loops, openmp, strided
from hoststep._backends.cpu.targets import targets_for
from tests.backends.cpu import workload
from tests.backends.cpu.workload import (
    OF_EVERY_FORMAT,
    STEP,
    assert_same_outcome,
    inputs,
    outcome,
    stepped,
)
from tests.tools import ARM_COMPILER, ARM_EMULATOR, needs_arm_tools

THREADS = "3"
TARGETS = {target.name: target for target in targets_for("aarch64-unknown-linux-gnu")}
# Stand-ins for the addresses of functions, in the order of replay.c's `bases`.
FUNCTIONS = range(0x5EED << 48, (0x5EED << 48) + 7)
SUMS, STORES, FORMULAS, GATHER, SCATTER, FORK, THREAD_NUMBER = FUNCTIONS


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
    shop, rows, count, work, *factors = arguments
    arrays = [*vars(row).values(), *vars(workshop).values(), row.numbers.options]
    arrays = [words for words in arrays if isinstance(words, array) and words]
    with_addresses = [(rows, 8 * count)]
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
        if (word := cells[cell]) in FUNCTIONS or moved(word) is not None:
            cells[cell] = moved(word) or 0
            pointers.extend([8 * cell, FUNCTIONS.index(word) + 1 if word in FUNCTIONS else 0])
    head = moved(shop), moved(rows), count, work, len(image), len(pointers) // 2, *factors
    file = program.with_suffix(".image")
    file.write_bytes(struct.pack("6Q2d", *head) + bytes(pointers) + image)
    subprocess.run([ARM_EMULATOR, program, file, THREADS], check=True, timeout=120)
    image = file.read_bytes()[-len(image) :]
    for start, size in data:
        ctypes.memmove(start, image[offsets[start, size] :][:size], size)


@pytest.mark.parametrize(
    ("target", "name", "transposed"),
    [
        *(("neon", name, False) for name in [*OF_EVERY_FORMAT, "nadam", "radam"]),
        ("neon", "lamb", True),
        ("generic", "adam-fp16-bf16", True),
        ("generic", "lamb", False),
    ],
)
def test_same_bits_as_this_cpu(runtime, tmp_path, monkeypatch, target, name, transposed):
    (*expected, expected_count), arm = stepped(name), TARGETS[target]
    tensors, count = inputs(name), torch.tensor([STEP - 1.0])
    if transposed:
        tensors[0] = tensors[0].repeat_interleave(2, 1)[:, ::2]
        tensors[1] = tensors[1].T.contiguous().T
    objects, rows, row_of = (
        [runtime / "replay.o", *runtime.glob(f"{target}-*")],
        [],
        workload.row_of,
    )

    def build(source, stand_ins):
        objects.append(tmp_path / f"{len(objects)}.o")
        objects[-1].write_bytes(jit.object_file(source, arm))
        return stand_ins

    def compile_kernel(kernel, _, split):
        wanted = {"sums": SUMS * bool(kernel.sums), "stores": STORES * bool(kernel.stores)}
        return build(loops.source(kernel, arm, split), wanted)

    def keep_row(*arguments, **options):
        rows.append(row_of(*arguments, **options))
        return rows[-1]

    def replay(*arguments):
        program = tmp_path / "replay"
        link = [ARM_COMPILER, "-fopenmp", "-static", *objects, "-lm", "-o", program]
        subprocess.run(link, check=True, capture_output=True)
        _replay(program, arguments, rows.pop(), launch.workshop(), [*tensors, count])
        return 0

    runtime_there = openmp.Runtime("gomp", FORK, THREAD_NUMBER, None)
    monkeypatch.setenv("HOSTSTEP_NUM_THREADS", THREADS)
    monkeypatch.setattr(workload, "row_of", keep_row)
    monkeypatch.setattr(loops, "compiled", compile_kernel)
    monkeypatch.setattr(formulas, "compiled", lambda f: build(formulas.source(f), FORMULAS))
    monkeypatch.setattr(strided, "_compiled", lambda _: {"gather": GATHER, "scatter": SCATTER})
    monkeypatch.setattr(driver, "entry_point", lambda *_: replay)
    monkeypatch.setattr(openmp, "find_runtime", lambda: runtime_there)
    monkeypatch.setattr(carrying, "MOST_CHUNKS", 8)  # So that the scratch area is quick to move.
    monkeypatch.setattr(launch, "_per_thread", launch._PerThread())
    actual = outcome(name, tensors, lambda k, t, _: workload.run_with_formulas(k, t, count))
    assert_same_outcome([*actual, count], [*expected, expected_count])
    assert not rows
