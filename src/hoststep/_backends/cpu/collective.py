"""The native allreduce, over memory that all ranks have mapped.

Each rank owns a region: a header and two slots. Ranks move in lockstep. In a step, a rank reads
the slots that the others filled in the step before, fills its own other slot, and raises its
counter. It starts the next step when every counter has caught up, so two slots are enough.

A small tensor takes two steps: stage it, then sum all of it. A large one is sliced, and passes
through in chunks. Step n stages the other ranks' slices of chunk n, sums and stages this rank's
slice of chunk n-1, and collects the others' sums of chunk n-2.

The first step also posts the call's signature. All ranks compare all signatures before any of
them writes to a tensor, so a disagreement costs exactly one step on each, and they stay in step.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from hoststep._backends.cpu import builtin, jit, loops, waiting
from hoststep._backends.cpu.float_mode import ieee_mode
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Function, module
from hoststep._backends.words import word_fields
from hoststep._ir import Kernel

DIRECTORY = "/dev/shm"
SLOT_BYTES = 2**20
_HEADER_BYTES = 4096
REGION_BYTES = _HEADER_BYTES + 2 * SLOT_BYTES
MOST_RANKS = 256
# Slicing takes one more step, and saves each rank summing all of every other's data.
_SLICED_FROM_BYTES = 32 * 1024

# Words of a header. The signatures, one for each slot, arrive in the counter's cache line.
_COUNTER, _SIGNATURES = 0, 1
_FAILURE = 2 * waiting.SLEEPERS  # In rank 0's header only.

DONE, STALLED, WOKEN, DISAGREED, UNAVAILABLE = range(5)
"""What a call returns. After STALLED or WOKEN, `resume` carries on with the same arguments.

WOKEN follows a sleep until a peer made the call, in which the caller's data may have gone.
"""

_IDLE, _CLOSED = 0, -1  # Values of `step`.


class _State(ctypes.Structure):
    """One rank's private record."""

    _fields_ = word_fields("step", "base", "rank", "ranks", "spin", "libc", "addresses", "stream")


class _Plan(ctypes.Structure):
    """One kind of call. Without a kernel, it only stages its bytes for the others to read."""

    _fields_ = word_fields("state", "tag", "itemsize", "kernel", "sliced_from")


class _Span(NamedTuple):
    """Bytes of the caller's tensor."""

    address: str
    length: str


class _Steps:
    """Writes @resume, which takes steps until the call is over or a peer is late."""

    def __init__(self, target: Target) -> None:
        self.code = code = waiting.Returning("resume", "ptr %plan, ptr %data, i64 %elements")
        self.target = target
        self.state = state = code.get("%plan", _Plan.state, "ptr")
        self.base = code.get(state, _State.base, "ptr")
        self.rank, self.ranks = code.get(state, _State.rank), code.get(state, _State.ranks)
        self.libc = code.get(state, _State.libc, "ptr")
        self.addresses = code.get(state, _State.addresses, "ptr")
        self.itemsize = code.get("%plan", _Plan.itemsize)
        self.signature = ("%elements", code.get("%plan", _Plan.tag))
        self.tensor = _Span("%data", code.integer("mul", "%elements", self.itemsize))
        self.sliced = code.integer(
            "icmp sge", self.tensor.length, code.get("%plan", _Plan.sliced_from)
        )
        # A slot has room for one slice of each rank.
        self.room = code.integer("and", code.integer("udiv", SLOT_BYTES, self.ranks), -CACHE_LINE)
        all_rooms = code.integer("mul", self.room, self.ranks)
        self.chunk_bytes = code.choose(self.sliced, all_rooms, SLOT_BYTES)
        chunks = code.divide_up(self.tensor.length, self.chunk_bytes)
        self.chunks = code.call("i64", "llvm.smax.i64", ("i64", chunks), ("i64", 1))
        last_step = code.integer("add", self.chunks, code.let(f"zext i1 {self.sliced} to i64"))
        with code.forever():
            self.take_step(last_step)

    def take_step(self, last_step: str) -> None:
        code = self.code
        step = code.get(self.state, _State.step)
        code.give_if(code.integer("icmp eq", step, _CLOSED), UNAVAILABLE)
        counter = self.region(self.rank)
        clock = code.let(f"load atomic i64, ptr {counter} monotonic, align 8")
        self.filling = code.integer("and", clock, 1)
        self.filled = code.integer("xor", self.filling, 1)
        with code.when(code.integer("icmp eq", step, 0)):
            for word, value in enumerate(self.signature):
                code.write("i64", value, self.posted(self.rank, self.filling), word)
        with code.when(code.integer("icmp sgt", step, 0)):
            self.each_peer(lambda peer: self.wait_for(peer, clock, step))
        with code.when(code.integer("icmp eq", step, 1)):
            self.each_peer(self.compare_with)

        with code.when(self.sliced):
            self.with_chunk(step, 2, self.collect_slices)
            self.with_chunk(step, 1, self.sum_slice)
            self.with_chunk(step, 0, self.stage_slices)
        with code.when(code.let(f"xor i1 {self.sliced}, true")):
            self.with_chunk(step, 1, lambda chunk: self.sum(chunk, 0))
            self.with_chunk(step, 0, lambda chunk: self.stage(chunk, 0))

        with code.when(code.integer("icmp eq", step, last_step)):
            self.finish(DONE)
        self.set_step(code.integer("add", step, 1))
        following = code.integer("add", clock, 1)
        code.do(f"call void @raise_counter(ptr {self.libc}, ptr {counter}, i64 {following})")

    def set_step(self, step: str | int) -> None:
        self.code.set(self.state, _State.step, step)

    def finish(self, status: int) -> None:
        self.set_step(_IDLE)
        self.code.give(status)

    def each_peer(self, visit: Callable[[str], None]) -> None:
        """Each rank starts with its neighbour, so that they do not all read the same region."""
        code = self.code
        with code.loop(1, self.ranks) as distance:
            visit(code.integer("urem", code.integer("add", self.rank, distance), self.ranks))

    def wait_for(self, peer: str, clock: str, step: str) -> None:
        code = self.code
        arrived = code.let(
            f"call i64 @await_counter(ptr {self.libc}, ptr {self.region(peer)}, i64 {clock}, "
            f"i64 {code.get(self.state, _State.spin)})"
        )
        code.give_if(code.integer("icmp eq", arrived, waiting.NOT_REACHED), STALLED)
        with code.when(code.integer("icmp eq", step, 1)):
            code.give_if(code.integer("icmp eq", arrived, waiting.REACHED_ASLEEP), WOKEN)

    def compare_with(self, peer: str) -> None:
        code = self.code
        for word, value in enumerate(self.signature):
            theirs = code.read("i64", self.posted(peer, self.filled), word)
            with code.when(code.integer("icmp ne", theirs, value)):
                self.finish(DISAGREED)

    def region(self, rank: str) -> str:
        return self.code.element(f"[{REGION_BYTES} x i8]", self.base, rank)

    def posted(self, rank: str, slot: str) -> str:
        signatures = self.code.element("i64", self.region(rank), _SIGNATURES)
        return self.code.element(f"[{len(self.signature)} x i64]", signatures, slot)

    def slot(self, rank: str, slot: str, room_of: str | int) -> str:
        code = self.code
        slots = code.element("i8", self.region(rank), _HEADER_BYTES)
        start = code.element(f"[{SLOT_BYTES} x i8]", slots, slot)
        return code.element("i8", start, code.integer("mul", room_of, self.room))

    def part(self, whole: _Span, index: str, size: str) -> _Span:
        """The last parts are short or empty."""
        code = self.code
        start = code.smaller(code.integer("mul", index, size), whole.length)
        length = code.smaller(size, code.integer("sub", whole.length, start))
        return _Span(code.element("i8", whole.address, start), length)

    def slice(self, chunk: _Span, rank: str) -> _Span:
        code = self.code
        lines = code.divide_up(chunk.length, code.integer("mul", self.ranks, CACHE_LINE))
        return self.part(chunk, rank, code.integer("mul", lines, CACHE_LINE))

    def with_chunk(self, step: str, lag: int, visit: Callable[[_Span], None]) -> None:
        index = self.code.integer("sub", step, lag)
        with self.code.when(self.code.integer("icmp ult", index, self.chunks)):
            visit(self.part(self.tensor, index, self.chunk_bytes))

    def copy(self, destination: str, source: str, length: str) -> None:
        memcpy = waiting.libc_function(self.code, self.libc, "memcpy")
        self.code.let(f"call ptr {memcpy}(ptr {destination}, ptr {source}, i64 {length})")

    def stage(self, span: _Span, room_of: str | int) -> None:
        """The staging kernel takes the whole cache lines, and memcpy the rest."""
        code = self.code
        slot = self.slot(self.rank, self.filling, room_of)
        streamed = code.integer("and", span.length, -CACHE_LINE)
        for index, address in enumerate((span.address, slot)):
            code.write("ptr", address, self.addresses, index)
        self.run(code.get(self.state, _State.stream, "ptr"), code.integer("udiv", streamed, 4))
        self.copy(
            code.element("i8", slot, streamed),
            code.element("i8", span.address, streamed),
            code.integer("sub", span.length, streamed),
        )

    def run(self, kernel: str, elements: str) -> None:
        self.code.do(
            f"call void {kernel}(ptr {self.addresses}, i64 0, i64 {elements}, "
            "ptr null, ptr null, i32 0, i32 0, ptr null, ptr null)"
        )

    def sum(self, span: _Span, room_of: str | int) -> None:
        code = self.code
        kernel = code.get("%plan", _Plan.kernel, "ptr")
        with code.when(code.let(f"icmp ne ptr {kernel}, null")):
            self.each_peer(
                lambda peer: code.write(
                    "ptr", self.slot(peer, self.filled, room_of), self.addresses, peer
                )
            )
            for own_term_or_total in (self.rank, self.ranks):
                code.write("ptr", span.address, self.addresses, own_term_or_total)
            with ieee_mode(code, self.target):
                self.run(kernel, code.integer("udiv", span.length, self.itemsize))

    def stage_slices(self, chunk: _Span) -> None:
        self.each_peer(lambda peer: self.stage(self.slice(chunk, peer), peer))

    def sum_slice(self, chunk: _Span) -> None:
        mine = self.slice(chunk, self.rank)
        self.sum(mine, self.rank)
        self.stage(mine, self.rank)

    def collect_slices(self, chunk: _Span) -> None:
        def collect(peer: str) -> None:
            theirs = self.slice(chunk, peer)
            self.copy(theirs.address, self.slot(peer, self.filled, peer), theirs.length)

        self.each_peer(collect)


def _begin() -> Function:
    """Refuses if another call is under way, the endpoint is closed or the group has failed."""
    code = waiting.Returning("begin", "ptr %plan, ptr %data, i64 %elements")
    state = code.get("%plan", _Plan.state, "ptr")
    code.give_if(code.integer("icmp ne", code.get(state, _State.step), _IDLE), UNAVAILABLE)
    word = code.element("i64", code.get(state, _State.base, "ptr"), _FAILURE)
    failure = code.let(f"load atomic i64, ptr {word} monotonic, align 8")
    code.give_if(code.integer("icmp ne", failure, 0), UNAVAILABLE)
    code.give(code.let("call i64 @resume(ptr %plan, ptr %data, i64 %elements)"))
    return code


def source(target: Target) -> str:
    counters = waiting.raise_function(target), waiting.await_function(target)
    return module(_begin(), _Steps(target).code, *counters)


_Call = Callable[[bytes, int, int], int]


@cache
def _entry_points(target: Target) -> tuple[_Call, _Call]:
    addresses = jit.load(source(target), target)
    begin, resume = (builtin.without_gil(addresses[name], target) for name in ("begin", "resume"))
    return begin, resume


class Endpoint:
    """One rank's side of the shared regions. Use it from one thread at a time.

    `begin` and `resume` take a plan, the address of dense data and its number of elements.
    """

    def __init__(
        self, memory: torch.Tensor, rank: int, target: Target, staging: Kernel, spin_seconds: float
    ) -> None:
        """`memory` is the bytes of every rank's region, zero at first. `staging` copies words."""
        self._regions = memory.view(-1, REGION_BYTES)
        self._target = target
        ranks = len(self._regions)
        self._libc = waiting.libc_table()
        self._addresses = (ctypes.c_void_p * (ranks + 1))()
        self._state = _State(
            base=memory.data_ptr(),
            rank=rank,
            ranks=ranks,
            spin=round(spin_seconds * 1e9),
            libc=ctypes.addressof(self._libc),
            addresses=ctypes.addressof(self._addresses),
            stream=loops.compiled(staging, target)["stores"],
        )
        self.begin, self.resume = _entry_points(target)

    def sum_plan(self, tag: int, kernel: Kernel) -> bytes:
        """Ranks disagree unless they pass the same tag and number of elements."""
        stores = loops.compiled(kernel, self._target)["stores"]
        itemsize = kernel.buffers[0].dtype.itemsize
        return bytes(
            _Plan(ctypes.addressof(self._state), tag, itemsize, stores, _SLICED_FROM_BYTES)
        )

    def staging_plan(self, tag: int, itemsize: int) -> bytes:
        """For at most SLOT_BYTES, which `staged` then shows. With no itemsize, it only compares."""
        return bytes(_Plan(ctypes.addressof(self._state), tag, itemsize, 0, SLOT_BYTES + 1))

    def staged(self, length: int) -> torch.Tensor:
        """A row of bytes from each rank, valid until the next call."""
        start = _HEADER_BYTES + (self.counters()[self._state.rank] - 1) % 2 * SLOT_BYTES
        return self._regions[:, start : start + length]

    def counters(self) -> list[int]:
        """How many steps each rank has taken."""
        return self._regions.view(torch.int64)[:, _COUNTER].tolist()

    @property
    def failure(self) -> int:
        """A word that all ranks share. Once it is not zero, no call begins."""
        return int(self._regions.view(torch.int64)[0, _FAILURE])

    @failure.setter
    def failure(self, code: int) -> None:
        self._regions.view(torch.int64).data[0, _FAILURE] = code

    def close(self) -> None:
        """Lets go of the memory. Calls then return UNAVAILABLE without touching it."""
        self._state.step = _CLOSED
        del self._regions
