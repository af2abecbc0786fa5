"""A counter in shared memory that one process raises and others wait for. Linux only.

Raising it is a release and seeing it raised is an acquire, so it carries the writes before it.
"""

import ctypes
import sys

from hoststep._backends.cpu import jit
from hoststep._backends.cpu.targets import Target
from hoststep._backends.llvm_text import Function

NAP_SECONDS = 0.05
"""The longest sleep. After it the caller can look for Ctrl-C, dead peers and its deadline."""

SLEEPERS = 16
"""Words from a counter to the number of processes asleep on it, which has its own cache line."""

NOT_REACHED, REACHED, REACHED_ASLEEP = range(3)
"""What @await_counter returns."""

LIBC_FUNCTIONS = ("syscall", "clock_gettime", "memcpy")

# Both are little-endian, so the futex, which has 32 bits, is the counter's low half.
_FUTEX_SYSCALL = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_CLOCK_MONOTONIC = 1
_LOOKS_PER_CLOCK_READING = 32


def can_wait(target: Target) -> bool:
    return sys.platform == "linux" and target.architecture in _FUTEX_SYSCALL


def libc_table() -> "ctypes.Array[ctypes.c_void_p]":
    """The addresses of LIBC_FUNCTIONS. Native code takes them as `ptr %libc`."""
    libc = ctypes.CDLL(None)
    addresses = [ctypes.cast(getattr(libc, name), ctypes.c_void_p) for name in LIBC_FUNCTIONS]
    return (ctypes.c_void_p * len(addresses))(*addresses)


def libc_function(code: Function, libc: str, name: str) -> str:
    return code.read("ptr", libc, LIBC_FUNCTIONS.index(name))


class Returning(Function):
    """A function whose every path ends in `give`."""

    def __init__(self, name: str, parameters: str) -> None:
        super().__init__(jit.header("i64", name, parameters))
        self.ending = "unreachable"

    def give(self, result: str | int) -> None:
        self.do(f"ret i64 {result}")
        self.place(self.label())

    def give_if(self, condition: str, result: int) -> None:
        self.give_back(condition, f"i64 {result}")


def _futex(code: Function, target: Target, operation: int, value: str | int, timeout: str) -> None:
    code.let(
        f"call i64 (i64, ...) {libc_function(code, '%libc', 'syscall')}"
        f"(i64 {_FUTEX_SYSCALL[target.architecture]}, ptr %counter, i64 {operation}, "
        f"i64 {value}, ptr {timeout})"
    )


def _nanoseconds(code: Function) -> str:
    time = code.variable("[2 x i64]")
    clock = libc_function(code, "%libc", "clock_gettime")
    code.let(f"call i32 {clock}(i32 {_CLOCK_MONOTONIC}, ptr {time})")
    whole_seconds = code.integer("mul", code.read("i64", time), 10**9)
    return code.integer("add", whole_seconds, code.read("i64", time, 1))


def _pause(code: Function, target: Target) -> None:
    if target.architecture == "x86_64":
        code.call("void", "llvm.x86.sse2.pause")
    else:  # Most ARM cores ignore `yield`.
        code.call("void", "llvm.aarch64.isb", ("i32", 15))


def raise_function(target: Target) -> Function:
    """@raise_counter sets the counter, and wakes whoever sleeps on it."""
    parameters = "ptr %libc, ptr %counter, i64 %value"
    code = Function(jit.header("void", "raise_counter", parameters))
    # A sleeper does the same two things in the opposite order. With seq_cst, one sees the other.
    code.do("store atomic i64 %value, ptr %counter seq_cst, align 8")
    sleepers = code.element("i64", "%counter", SLEEPERS)
    asleep = code.let(f"load atomic i64, ptr {sleepers} seq_cst, align 8")
    with code.when(code.integer("icmp ne", asleep, 0)):
        _futex(code, target, _FUTEX_WAKE, 2**31 - 1, "null")
    return code


def await_function(target: Target) -> Function:
    """@await_counter spins for `%spin` ns, then naps once, or until `%value` is reached."""
    code = Returning("await_counter", "ptr %libc, ptr %counter, i64 %value, i64 %spin")

    def return_if_reached(result: int = REACHED) -> None:
        seen = code.let("load atomic i64, ptr %counter acquire, align 8")
        code.give_if(code.integer("icmp sge", seen, "%value"), result)

    return_if_reached()
    deadline = code.integer("add", _nanoseconds(code), "%spin")
    with code.forever() as tired:
        with code.loop(0, _LOOKS_PER_CLOCK_READING):
            _pause(code, target)
            return_if_reached()
        code.leave_unless(code.integer("icmp slt", _nanoseconds(code), deadline), tired)

    sleepers = code.element("i64", "%counter", SLEEPERS)
    code.let(f"atomicrmw add ptr {sleepers}, i64 1 seq_cst")
    seen = code.let("load atomic i64, ptr %counter seq_cst, align 8")
    with code.when(code.integer("icmp slt", seen, "%value")):
        nap = code.variable("[2 x i64]", f"[i64 0, i64 {round(NAP_SECONDS * 1e9)}]")
        _futex(code, target, _FUTEX_WAIT, code.integer("and", seen, 2**32 - 1), nap)
    code.let(f"atomicrmw sub ptr {sleepers}, i64 1 monotonic")
    return_if_reached(REACHED_ASLEEP)
    code.give(NOT_REACHED)
    return code
