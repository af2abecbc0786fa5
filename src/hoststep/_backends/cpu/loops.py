"""A kernel's loops over a range of one tensor, in explicit vectors.

Each pass is a function, called "sums" or "stores", that takes _PARAMETERS. `addresses` and
`scalars` are arrays in the kernel's order. `start` is a multiple of BLOCK. The "sums" pass
writes the range's sums to `sums`; the "stores" pass reads the whole tensor's from there.
`carry` is scratch memory for the range, which only the passes of a split kernel use.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial, reduce

from hoststep._backends.cpu import carrying, jit
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Function, module
from hoststep._backends.lowering import Lanes, stored_type
from hoststep._ir import BLOCK, BOOL, F64, I32, Buffer, Kernel, Value, reachable

_PARAMETERS = (
    "ptr %addresses, i64 %start, i64 %stop, ptr %scalars, ptr %sums, i32 %ordinal, "
    "i32 %first_index, ptr %carry"
)
_SUM_LANES = 16  # The same on every target, or sums would round differently.


@cache
def _inputs(value: Value) -> frozenset[Value]:
    """What `value` is computed from, within one block, apart from constants and scalars."""
    if value.op in ("load", "index", "block_max"):
        return frozenset([value])
    return frozenset().union(*map(_inputs, value.args))


def _is_per_block(value: Value) -> bool:
    inputs = _inputs(value)
    return bool(inputs) and all(
        one.op == "block_max" or (one.op == "load" and one.attr.per_block) for one in inputs
    )


def _is_from_bytes(value: Value) -> bool:
    return all(one.op == "load" and one.attr.dtype.itemsize == 1 for one in _inputs(value))


class _Elements(Lanes):
    """`width` elements from `start + offset`. Given apart, they let vectors share index work."""

    def __init__(self, owner: "_Pass", start: str, width: int, offset: int = 0) -> None:
        super().__init__(owner.code, width, owner.target.native_half, lambda _, v: self._input(v))
        self._owner, self._start = owner, start
        self.offset = offset
        self.index = owner.code.integer("add", start, offset)
        self._first = self if width == 1 else _Elements(owner, start, 1)

    def assume_false(self, conditions: Iterable[Value]) -> None:
        self._known |= dict.fromkeys(conditions, "zeroinitializer")

    def larger(self, left: str, right: str) -> str:
        """Of two I32s, as unsigned numbers."""
        type, name = self.type(I32), f"v{self.width}i32" if self.width > 1 else "i32"
        return self._code.call(type, f"llvm.umax.{name}", (type, left), (type, right))

    def _lower(self, value: Value) -> str:
        if self.width > 1 and _is_per_block(value):  # The scalar units have nothing else to do.
            return self.splat(self._first[value], value.type)
        return super()._lower(value)

    def _input(self, value: Value) -> str:
        if value in self._owner.shared:
            return self.splat(self._owner.shared[value], value.type)
        match value.op:
            case "scalar":
                return self.from_double(self._owner.scalars[value.attr], value.type)
            case "finished_sum":
                return self[value.attr]
            case "ordinal":
                return self.splat("%ordinal", I32)
            case "index":
                return self._indices()
            case "load":
                type, address = stored_type(value.attr), self._owner.address(value.attr, self.index)
                loaded = self._code.let(f"load {self.type(type)}, ptr {address}, align 1")
                return self.from_stored(loaded, value.attr)
        raise NotImplementedError(f"{value.op} cannot be used here")

    def _indices(self) -> str:
        code = self._code
        start = code.let(f"add i32 %first_index, {code.let(f'trunc i64 {self._start} to i32')}")
        ramp = ", ".join(f"i32 {self.offset + lane}" for lane in range(self.width))
        offsets = f"<{ramp}>" if self.width > 1 else self.offset
        return code.let(f"add {self.type(I32)} {self.splat(start, I32)}, {offsets}")


class _Pass:
    """What the two passes share: leaves, prefetching and the shape of the loops."""

    def __init__(self, name: str, kernel: Kernel, target: Target, roots: Iterable[Value]) -> None:
        header = jit.header("void", name, _PARAMETERS)
        if kernel.maxima:  # A block's vectors spill, and each would straddle two cache lines.
            header += f" alignstack({CACHE_LINE})"
        self.code = code = Function(header)
        self.kernel = kernel
        self.target = target
        self.loads = reachable(roots, "load")
        self.bases = {
            buffer: code.read("ptr", "%addresses", slot)
            for slot, buffer in enumerate(kernel.buffers)
        }
        self.scalars = {
            name: code.read("double", "%scalars", slot) for slot, name in enumerate(kernel.scalars)
        }
        # Values that are the same in all lanes: reductions and per-block loads.
        self.shared: dict[Value, str] = {}

    def address(self, buffer: Buffer, index: str) -> str:
        if buffer.name == carrying.CARRY:
            offset = self.code.integer("sub", index, "%start")
            return self.code.element(stored_type(buffer), "%carry", offset)
        if buffer.per_block:
            index = self.code.integer("udiv", index, BLOCK)
        return self.code.element(stored_type(buffer), self.bases[buffer], index)

    def store(self, lanes: _Elements, buffers: Iterable[Buffer]) -> None:
        for load in self.loads:  # Before any store can change what they see.
            lanes[load]
        for buffer in buffers:
            stored = lanes.to_stored(self.kernel.stores[buffer], buffer)
            self.write(buffer, lanes.index, lanes.width, stored)

    def write(self, buffer: Buffer, index: str, width: int, stored: str) -> None:
        type, manner = stored_type(buffer), "align 1"
        if width > 1:
            type = f"<{width} x {type}>"
            # Streaming a part of a line made a step up to four times as slow as a plain store.
            if buffer.streaming and width * buffer.dtype.itemsize >= CACHE_LINE:
                manner = f"align {CACHE_LINE}, !nontemporal !{{i32 1}}"
        self.code.do(f"store {type} {stored}, ptr {self.address(buffer, index)}, {manner}")

    def finish(self) -> None:
        if any(buffer.streaming for buffer in self.kernel.stores):
            self.code.do("fence seq_cst")  # Streaming stores are weakly ordered.

    def prefetch(self, index: str, offset: int = 0) -> None:
        """Asks for lines ahead of `index + offset`, in each buffer where that starts a line."""
        for buffer in dict.fromkeys(load.attr for load in self.loads):
            distance = offset * buffer.dtype.itemsize
            if not buffer.per_block and distance % CACHE_LINE == 0:
                here = self.address(buffer, index)
                ahead = self.code.element("i8", here, distance + self.target.prefetch_bytes)
                self.code.prefetch(ahead)

    def span(self, start: str, stop: str, width: int, visit: Callable[[_Elements], None]) -> None:
        """Visits whole vectors, then the remaining elements one by one, with the same graph."""
        code = self.code
        remainder = code.integer("and", stop, -width)
        with code.loop(start, remainder, width) as index:
            for offset in range(0, width, CACHE_LINE // 8):
                self.prefetch(index, offset)
            visit(_Elements(self, index, width))
        with code.loop(remainder, stop) as index:
            visit(_Elements(self, index, 1))

    def blocks(self, visit: Callable[[str, str], None]) -> None:
        """Visits each block, or the whole range at once if the kernel knows no blocks."""
        if not self.kernel.maxima and not any(buffer.per_block for buffer in self.kernel.buffers):
            visit("%start", "%stop")
            return
        code = self.code
        with code.loop("%start", "%stop", BLOCK) as start:
            for load in self.loads:
                if load.attr.per_block:
                    self.shared.pop(load, None)
                    self.shared[load] = _Elements(self, start, 1)[load]
            visit(start, code.smaller(code.integer("add", start, BLOCK), "%stop"))


def _add_term(code: Function, lanes: Lanes, so_far: str, term: Value) -> str:
    type = lanes.type(F64)
    if term.op == "mul" and all(factor.op == "convert" for factor in term.args):
        # The product of two widened floats is exact, so fusing it changes no bit.
        name = "llvm.fmuladd." + (f"v{lanes.width}f64" if lanes.width > 1 else "f64")
        return code.call(type, name, *((type, lanes[f]) for f in term.args), (type, so_far))
    return code.let(f"fadd {type} {so_far}, {lanes[term]}")


def _sums_pass(kernel: Kernel, target: Target, storing: bool) -> Function:
    stores = kernel.stores if storing else {}
    writer = _Pass("sums", kernel, target, [*kernel.sums, *stores.values()])
    code = writer.code
    vector = f"<{_SUM_LANES} x double>"
    running = {
        total: {
            1: code.variable("double", "0.0"),
            _SUM_LANES: code.variable(vector, "zeroinitializer"),
        }
        for total in kernel.sums
    }

    def add(lanes: _Elements) -> None:
        type = lanes.type(F64)
        for total, by_width in running.items():
            so_far = code.read(type, by_width[lanes.width])
            code.write(type, _add_term(code, lanes, so_far, total.args[0]), by_width[lanes.width])
        writer.store(lanes, stores)

    writer.blocks(lambda start, stop: writer.span(start, stop, _SUM_LANES, add))
    if storing:
        writer.finish()
    for slot, by_width in enumerate(running.values()):
        in_lane_order = code.call(
            "double",
            f"llvm.vector.reduce.fadd.v{_SUM_LANES}f64",
            ("double", code.read("double", by_width[1])),
            (vector, code.read(vector, by_width[_SUM_LANES])),
        )
        code.write("double", in_lane_order, "%sums", slot)
    return code


class _StoresPass(_Pass):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__("stores", kernel, target, kernel.stores.values())
        for slot, total in enumerate(kernel.sums):
            self.shared[total] = self.code.read("double", "%sums", slot)
        self.per_element = [buffer for buffer in kernel.stores if not buffer.per_block]
        self.blocks(self._block_with_maxima if kernel.maxima else self._plain_block)
        self.finish()

    def _block_with_maxima(self, start: str, stop: str) -> None:
        """The plain loops take a short block, and what is left of one after a lost bet."""
        code, width = self.code, self.target.width
        resume = code.variable("i64", start)
        maxima = {peak: code.variable("i32") for peak in self.kernel.maxima}
        with code.when(code.integer("icmp eq", code.integer("sub", stop, start), BLOCK)):
            self._store_while_ordinary(start, resume, maxima)
        rest = code.read("i64", resume)
        with code.when(code.integer("icmp ne", rest, stop)):
            with code.when(code.integer("icmp eq", rest, start)):
                running = self._start_maxima()
                self.span(start, stop, width, partial(self._raise_maxima, running))
                self._finish_maxima(running, maxima)
            self.shared |= {peak: code.read("i32", slot) for peak, slot in maxima.items()}
            self._store_span(rest, stop)
        self.shared |= {peak: code.read("i32", slot) for peak, slot in maxima.items()}
        self._store_per_block(start)

    def _plain_block(self, start: str, stop: str) -> None:
        self._store_span(start, stop)
        self._store_per_block(start)

    def _store_span(self, start: str, stop: str) -> None:
        streamed = [b for b in self.per_element if b.streaming and not self.kernel.maxima]
        width = max([self.target.width, *(CACHE_LINE // b.dtype.itemsize for b in streamed)])
        self.span(start, stop, width, lambda lanes: self.store(lanes, self.per_element))

    def _store_while_ordinary(self, start: str, resume: str, maxima: dict[Value, str]) -> None:
        """Stores a whole block and advances `resume`, up to where something rare happens.

        It is unrolled, so that what waits for the block's maxima is not computed twice. Bets on
        which the maxima rest are checked before any store, and the others before each pair's.
        """
        code, width = self.code, self.target.width
        bets = reachable(self.kernel.stores.values(), "rarely")
        early = reachable(self.kernel.maxima, "rarely")
        late = [bet for bet in bets if bet not in early]
        vectors = [_Elements(self, start, width, offset) for offset in range(0, BLOCK, width)]
        running = self._start_maxima()
        for lanes in vectors:
            lanes.assume_false(bets)
            self._raise_maxima(running, lanes)
            self._take_roots(lanes)
        self._finish_maxima(running, maxima)
        with ExitStack() as ordinary:
            ordinary.enter_context(code.when(self._never(early, vectors)))
            for first, second in zip(vectors[::2], vectors[1::2], strict=True):
                self.prefetch(start, first.offset)
                self.prefetch(start, second.offset)
                ordinary.enter_context(code.when(self._never(late, [first, second])))
                self._store_pair(first, second)
                code.write("i64", code.integer("add", second.index, width), resume)

    def _take_roots(self, lanes: _Elements) -> None:
        """Now, while the divider is idle. Without the store, LLVM would move each to its use."""
        for root in reachable(self.kernel.stores.values(), "sqrt"):
            if _inputs(root) and not reachable([root], "block_max"):
                type = lanes.type(root.type)
                self.code.do(f"store volatile {type} {lanes[root]}, ptr {self.code.variable(type)}")

    def _never(self, bets: Iterable[Value], vectors: Sequence[_Elements]) -> str:
        """Whether all of `bets` are false in these neighbouring vectors."""
        lost = "false"
        for bet in bets:
            lost = self.code.let(f"or i1 {lost}, {self._ever(bet.args[0], vectors)}")
        return self.code.let(f"xor i1 {lost}, true")

    def _ever(self, condition: Value, vectors: Sequence[_Elements]) -> str:
        code, lanes = self.code, vectors[0]
        if _is_from_bytes(condition):  # In one wide vector, LLVM compares bytes as bytes.
            lanes = _Elements(self, lanes.index, lanes.width * len(vectors))
            vectors = [lanes]
        elif condition.op == "above_unsigned" and not _inputs(condition.args[1]):
            # This is free where a block_max takes the same maximum.
            value, limit = condition.args
            largest = reduce(lanes.larger, (each[value] for each in vectors))
            limits = _Elements(self, lanes.index, 1)
            return code.let(f"icmp ugt i32 {self._largest_lane(largest)}, {limits[limit]}")
        type, somewhere = lanes.type(BOOL), "zeroinitializer"
        for each in vectors:
            somewhere = code.let(f"or {type} {somewhere}, {each[condition]}")
        return code.call("i1", f"llvm.vector.reduce.or.v{lanes.width}i1", (type, somewhere))

    def _store_pair(self, first: _Elements, second: _Elements) -> None:
        """One shuffle narrows two vectors to 16 bits, for less than truncating each."""
        code, width = self.code, 2 * first.width
        halves = [buffer for buffer in self.per_element if buffer.dtype.itemsize == 2]
        for lanes in first, second:
            self.store(lanes, [buffer for buffer in self.per_element if buffer not in halves])
        type, evens = f"<{width} x i16>", ", ".join(f"i32 {2 * lane}" for lane in range(width))
        for buffer in halves:
            low, high = (
                code.let(f"bitcast {lanes.type(I32)} {lanes[self.kernel.stores[buffer]]} to {type}")
                for lanes in (first, second)
            )
            both = code.let(f"shufflevector {type} {low}, {type} {high}, <{width} x i32> <{evens}>")
            self.write(buffer, first.index, width, both)

    def _start_maxima(self) -> dict[Value, str]:
        vector = f"<{self.target.width} x i32>"
        return {peak: self.code.variable(vector, "zeroinitializer") for peak in self.kernel.maxima}

    def _raise_maxima(self, running: dict[Value, str], lanes: _Elements) -> None:
        """A single element goes to the first lane."""
        code, type = self.code, lanes.type(I32)
        for peak, slot in running.items():
            code.write(type, lanes.larger(code.read(type, slot), lanes[peak.args[0]]), slot)

    def _finish_maxima(self, running: dict[Value, str], maxima: dict[Value, str]) -> None:
        for peak, slot in running.items():
            vector = self.code.read(f"<{self.target.width} x i32>", slot)
            self.shared[peak] = self._largest_lane(vector)
            self.code.write("i32", self.shared[peak], maxima[peak])

    def _largest_lane(self, vector: str) -> str:
        width = self.target.width
        name = f"llvm.vector.reduce.umax.v{width}i32"
        return self.code.call("i32", name, (f"<{width} x i32>", vector))

    def _store_per_block(self, start: str) -> None:
        buffers = [buffer for buffer in self.kernel.stores if buffer.per_block]
        if buffers:
            self.store(_Elements(self, start, 1), buffers)


def source(kernel: Kernel, target: Target, split: bool = False) -> str:
    """LLVM IR with the passes that `kernel` has. With `split`, as `carrying.split` has them."""
    halves = carrying.split(kernel) if split else None
    first, second = halves or (kernel, kernel)
    passes = [_sums_pass(first, target, storing=halves is not None)] if kernel.sums else []
    if kernel.stores:
        passes.append(_StoresPass(second, target).code)
    return module(*passes)


@cache
def compiled(kernel: Kernel, target: Target, split: bool = False) -> dict[str, int]:
    """The address of each pass, by name."""
    return jit.load(source(kernel, target, split), target)
