"""The interpreter against the CPU: the same LLVM IR, compiled for both, gives the same bits."""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import torch

from tests.cuda_sim.support import Program, ptx_of

COUNT = 1024
SIZES = {"i8": 1, "i16": 2, "i32": 4, "i64": 8, "float": 4, "double": 8}
COMPARISONS = [first + rest for first in "ou" for rest in ("eq", "gt", "ge", "lt", "le", "ne")]


def _integer_cases(t):
    bits = 8 * SIZES[t]
    for op in "add", "sub", "mul", "and", "or", "xor":
        yield f"%r = {op} {t} %a, %b"
    for op in "shl", "lshr", "ashr":
        yield f"%n = and {t} %b, {bits - 1}; %r = {op} {t} %a, %n"
    for op in "udiv", "sdiv", "urem", "srem":
        yield f"%h = and {t} %b, -4; %n = or {t} %h, 2; %r = {op} {t} %a, %n"
        yield f"%r = {op} {t} %a, 7"
    for op in "slt", "sge", "ult", "ugt", "eq":
        yield f"%p = icmp {op} {t} %a, %b; %r = select i1 %p, {t} %c, {t} 5"
    for op in "smin", "smax", "umin", "umax":
        yield f"%r = call {t} @llvm.{op}.{t}({t} %a, {t} %b)"
    for op in "fshl", "fshr":
        yield f"%r = call {t} @llvm.{op}.{t}({t} %a, {t} %b, {t} %c)"
    for op in "abs", "ctlz":
        yield f"%r = call {t} @llvm.{op}.{t}({t} %a, i1 0)"
    yield f"%r = call {t} @llvm.ctpop.{t}({t} %a)"
    yield f"%m = mul {t} %a, %b; %r = add {t} %m, %c"
    yield f"%s = lshr {t} %a, 3; %r = and {t} %s, 15"
    for extend in "sext", "zext":
        yield f"%n = trunc {t} %a to i5; %r = {extend} i5 %n to {t}"
    if bits > 8:
        yield f"%r = call {t} @llvm.bswap.{t}({t} %a)"
        half = f"i{bits // 2}"
        halves = f"%x = trunc {t} %a to {half}; %y = trunc {t} %b to {half}"
        for how in "sext", "zext":
            widened = f"%u = {how} {half} %x to {t}; %v = {how} {half} %y to {t}"
            yield f"{halves}; {widened}; %r = mul {t} %u, %v"
        lanes = f"<{bits // 8} x i8>"
        yield (
            f"%x = bitcast {t} %a to {lanes}; %y = bitcast {t} %b to {lanes};"
            f"%p = icmp slt {lanes} %x, %y; %z = sext <{bits // 8} x i1> %p to {lanes};"
            f"%s = add {lanes} %x, %z; %r = bitcast {lanes} %s to {t}"
        )


def _float_cases(t):
    suffix, other = ("f32", "double") if t == "float" else ("f64", "float")
    for op in "fadd", "fsub", "fmul", "fdiv":
        yield f"%r = {op} {t} %a, %b"
    yield f"%r = fdiv {t} 1.0, %a"
    yield f"%r = fneg {t} %a"
    for op in "sqrt", "fabs", "floor", "ceil", "trunc", "rint":
        yield f"%r = call {t} @llvm.{op}.{suffix}({t} %a)"
    yield f"%r = call {t} @llvm.copysign.{suffix}({t} %a, {t} %b)"
    yield f"%r = call {t} @llvm.maximum.{suffix}({t} %a, {t} %b)"
    yield f"%r = call {t} @llvm.fma.{suffix}({t} %a, {t} %b, {t} %c)"
    cancelling = f"%m = fmul {t} %a, %b; %n = fneg {t} %m"
    yield f"{cancelling}; %r = call {t} @llvm.fma.{suffix}({t} %a, {t} %b, {t} %n)"
    for op in *COMPARISONS, "ord", "uno":
        yield f"%p = fcmp {op} {t} %a, %b; %r = select i1 %p, {t} %c, {t} 2.0"
    for sign in "su":
        for whole in "i32", "i64":
            saturated = f"call {whole} @llvm.fpto{sign}i.sat.{whole}.{suffix}({t} %a)"
            yield f"%i = {saturated}; %r = {sign}itofp {whole} %i to {t}"
    if t == "double":
        yield f"%x = fptrunc {t} %a to {other}; %r = fpext {other} %x to {t}"
    else:
        scaled = "%x = fpext float %a to double; %y = fmul double %x, 0.1"
        yield f"{scaled}; %r = fptrunc double %y to float"


def _function(header, t, cases):
    """Element i of the output's line k is case k of element i of the input's three lines."""
    lines = []
    for line, name in enumerate("abc"):
        lines += [
            f"%{name}.i = add i32 %thread, {line * COUNT}",
            f"%{name}.p = getelementptr {t}, ptr %in, i32 %{name}.i",
            f"%{name} = load {t}, ptr %{name}.p, align {SIZES[t]}",
        ]
    for line, case in enumerate(cases):
        case += f"; %j = add i32 %thread, {line * COUNT}; %o = getelementptr {t}, ptr %out, i32 %j"
        case += f"; store {t} %r, ptr %o, align {SIZES[t]}"
        lines += re.sub(r"%[d-z]\b", rf"\g<0>.{line}", case).split(";")
    return "\n".join([header, *lines, "ret void", "}"])


def _inputs(t):
    """Every pair of some awkward values, then random bits, then numbers near 1."""
    dtype = np.dtype(f"{'i' if t[0] == 'i' else 'f'}{SIZES[t]}")
    random = np.random.default_rng(0)
    values = np.frombuffer(random.bytes(3 * COUNT * SIZES[t]), dtype).reshape(3, -1).copy()
    if dtype.kind == "i":
        awkward = [0, 1, -1, 7, 8 * SIZES[t], np.iinfo(dtype).min, np.iinfo(dtype).max]
    else:
        limits = np.finfo(dtype)
        awkward = [
            0.0,
            0.5,
            2.5,
            2.0**31,
            2.0**63,
            np.inf,
            np.nan,
            limits.max,
            limits.smallest_subnormal,
        ]
        awkward += [-x for x in awkward]
        values[:, -300:] = random.normal(size=(3, 300))
    values[:2, : len(awkward) ** 2] = np.reshape(
        np.meshgrid(*[np.array(awkward, dtype)] * 2), (2, -1)
    )
    return values


def _on_the_cpu(t, cases, inputs):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    source = _function("define void @f(ptr %in, ptr %out, i32 %thread) {", t, cases)
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), machine)
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
    function = prototype(engine.get_function_address("f"))
    outputs = np.zeros((len(cases), COUNT), inputs.dtype)
    for thread in range(COUNT):
        function(inputs.ctypes.data, outputs.ctypes.data, thread)
    return outputs


@pytest.mark.skipif(llvm.llvm_version_info < (20,), reason="needs LLVM to declare the intrinsics")
@pytest.mark.parametrize("t", SIZES)
def test_arithmetic_gives_the_cpus_bits(t):
    cases, inputs = list((_integer_cases if t[0] == "i" else _float_cases)(t)), _inputs(t)
    expected = _on_the_cpu(t, cases, inputs)
    header = "define ptx_kernel void @f(ptr %in, ptr %out) {\n"
    header += "%thread = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()"
    found = torch.zeros_like(torch.from_numpy(expected))
    Program(ptx_of(_function(header, t, cases))).run(torch.from_numpy(inputs), found, block=COUNT)
    bits = f"u{SIZES[t]}"
    wrong = (found.numpy().view(bits) != expected.view(bits)) & ~(
        found.isnan().numpy() & (expected != expected)
    )
    assert [case for case, line in zip(cases, wrong, strict=True) if line.any()] == []


def _gives(code, threads=64, **launch):
    """%r0 of each thread after `code`."""
    found = torch.zeros(threads, dtype=torch.int32)
    Program.around(code + "; st.global.b32 [%rd0], %r0").run(found, block=threads, **launch)
    return [value % 2**32 for value in found.tolist()]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("div.rn.f32 %r0, 0f00000000, 0f00000000", 0x7FFFFFFF),
        ("mov.f32 %r0, 0fFFC00001", 0xFFC00001),
        ("cvt.rn.f16.f32 %rs0, 0fFFC00000; cvt.u32.u16 %r0, %rs0", 0x7FFF),
        ("cvt.rn.f16.f32 %rs0, 0f3F801000; cvt.f32.f16 %r0, %rs0", 0x3F800000),
        ("cvt.rn.f16.f32 %rs0, 0f33000001; cvt.u32.u16 %r0, %rs0", 1),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7FFFFFFF),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x80000000),
        ("max.f32 %r0, 0f7FC00000, 0f3F800000", 0x3F800000),
        ("fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0f00000001", 0x3F801001),
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 999", 0xFFFFFFFF),
        ("prmt.b32 %r0, 0x33228100, 0x77665544, 0x9174", 0xFF817744),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A),
        ("bfe.s32 %r0, 0x80000000, 28, 8", 0xFFFFFFF8),
        ("bfi.b32 %r0, 0xFF, 0x10000001, 4, 4", 0x100000F1),
        ("mov.b32 %r1, {1, 2}; mov.b32 {_, %rs0}, %r1; mov.b32 %r0, {%rs0, 3}", 0x30002),
    ],
)
def test_what_only_ptx_defines(code, expected):
    assert _gives(code, 1) == [expected]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %r9, 5, 31, -1", lambda t: t ^ 5),
        ("shfl.sync.down.b32 %r0, %r9, 3, 31, -1", lambda t: t + 3 * (t % 32 < 29)),
        ("shfl.sync.up.b32 %r0, %r9, 3, 0, -1", lambda t: t - 3 * (t % 32 >= 3)),
        ("shfl.sync.idx.b32 %r0, %r9, 2, 0x101F, -1", lambda t: t // 16 * 16 + 2),
        (
            "setp.lt.u32 %p0, %r9, 35; vote.sync.ballot.b32 %r0, %p0, -1",
            lambda t: 7 if t > 31 else 2**32 - 1,
        ),
        (
            "setp.lt.u32 %p0, %r9, 35; vote.sync.all.pred %p1, %p0, -1; selp.b32 %r0, 1, 0, %p1",
            lambda t: t < 32,
        ),
    ],
)
def test_lanes_exchange_values(code, expected):
    assert _gives(code) == [expected(thread) for thread in range(64)]


def test_threads_that_diverge_meet_again():
    """Each counts its own Collatz steps, and then takes the count of a thread in the other warp."""

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    code = """add.u32 %r1, %r9, 1; mov.b32 %r2, 0;
        head: setp.eq.u32 %p0, %r1, 1; @%p0 bra done;
        and.b32 %r3, %r1, 1; setp.eq.u32 %p1, %r3, 1; @%p1 bra odd; shr.u32 %r1, %r1, 1;
        next: add.u32 %r2, %r2, 1; bra.uni head;
        done: st.shared.b32 [%rd1], %r2; bar.sync 0; ld.shared.b32 %r0, [%rd2]; bra.uni end;
        odd: mad.lo.u32 %r1, %r1, 3, 1; bra.uni next;
        end: mov.b32 %r0, %r0"""
    assert _gives(code) == [steps((thread ^ 32) + 1) for thread in range(64)]
