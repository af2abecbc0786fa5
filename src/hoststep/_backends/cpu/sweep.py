"""What every sweep over a range of one tensor shares: its leaves, and the shape of its loops.

A sweep is a function that takes PARAMETERS. `addresses` and `scalars` are arrays in the kernel's
order. `carry` is scratch memory for the range, which only the sweeps of a split kernel use.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from hoststep._backends.cpu import carrying, jit, strided
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Function
from hoststep._backends.lowering import Lanes, stored_type
from hoststep._backends.row import Row
from hoststep._ir import (
    BLOCK,
    BOOL,
    I32,
    SUM_LANES,
    TENSOR_REDUCTIONS,
    Buffer,
    Kernel,
    Value,
    reachable,
    walk,
)

PARAMETERS = (
    "ptr %addresses, i64 %start, i64 %stop, ptr %scalars, ptr %sums, i32 %ordinal, "
    "i32 %first_index, ptr %carry, ptr %strides"
)

Steps = tuple[tuple[int, int], ...]
"""For each buffer whose strides a sweep follows itself: its place, and its step along a line."""

_NARROW = 8
_INPUTS: dict[Value, frozenset[Value]] = {}


def _knows_blocks(kernel: Kernel) -> bool:
    return bool(kernel.maxima) or any(b.per_block for b in (*kernel.loaded, *kernel.stores))


def steps_in_place(row: Row) -> Steps:
    """Nothing if the row has no strides, or its buffers must be gathered."""
    kernel, strides = row.kernel, row.strides
    if not strides:
        return ()
    steps = tuple(
        (place, strided.padded(strides, of_buffer)[0])
        for place, of_buffer in enumerate(strides.of_buffers)
        if of_buffer and kernel.buffers[place] in kernel.walked
    )
    # A line must not end inside anything that the loops take whole.
    if kernel.by_line:
        whole = row.plane[1]
    elif _knows_blocks(kernel):
        whole = BLOCK
    elif any(buffer.streaming for buffer in kernel.stores):
        whole = CACHE_LINE
    else:
        whole = SUM_LANES if kernel.reductions else 1
    in_place = not strided.padded(strides, strides.sizes)[0] % (whole or 1) and all(
        step == 1 or (step == 0 and kernel.buffers[place] not in kernel.stores)
        for place, step in steps
    )
    return steps if in_place else ()


def inputs_of(root: Value) -> frozenset[Value]:
    """What a value is computed from within one block, apart from what is the same throughout."""

    def is_known(value: Value) -> bool:
        if value.op in TENSOR_REDUCTIONS:
            _INPUTS[value] = frozenset()
        elif value.op in ("index", "block_max") or (value.op == "load" and not value.attr.uniform):
            _INPUTS[value] = frozenset([value])
        return value in _INPUTS

    for value in walk([root], is_known):
        _INPUTS[value] = frozenset().union(*(_INPUTS[argument] for argument in value.args))
    return _INPUTS[root]


def _is_per_block(value: Value) -> bool:
    inputs = inputs_of(value)
    return bool(inputs) and all(
        one.op == "block_max" or (one.op == "load" and one.attr.per_block) for one in inputs
    )


class Elements(Lanes):
    """`width` elements from `start + offset`. Given apart, they let vectors share index work."""

    def __init__(self, owner: "Sweep", start: str, width: int, offset: int = 0) -> None:
        super().__init__(owner.code, width, owner.target.native_half, lambda _, v: self._input(v))
        self._owner, self._start = owner, start
        self.offset = offset
        self.index = owner.code.integer("add", start, offset)
        self._first = self if width == 1 else Elements(owner, start, 1)

    def know(self, value: Value, operand: str) -> None:
        self._known[value] = operand

    def _is_scalar_work(self, value: Value) -> bool:
        """The scalar units have nothing else to do. Vectors of a line may straddle two blocks."""
        return self.width > 1 and not self._owner.kernel.by_line and _is_per_block(value)

    def _is_whole(self, value: Value) -> bool:
        return super()._is_whole(value) or self._is_scalar_work(value)

    def _lower(self, value: Value) -> str:
        if self._is_scalar_work(value):
            return self.splat(self._first[value], value.type)
        if value.op == "select" and value.args[0].op == "rarely":
            # Or LLVM would select after narrowing to 16 bits, and have to narrow the mask too.
            return self._code.let(f"freeze {self.type(value.type)} {super()._lower(value)}")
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
                start = self._code.let(f"trunc i64 {self._start} to i32")
                return self._ramp(self._code.let(f"add i32 %first_index, {start}"))
            case "load" if value.attr.per_block and self.width > 1:
                return self._load_straddling(value)
            case "load":
                return self.load(value.attr, self._owner.address(value.attr, self.index))
        raise NotImplementedError(f"{value.op} cannot be used here")

    def load(self, buffer: Buffer, address: str) -> str:
        loaded = self._code.let(f"load {self.type(stored_type(buffer))}, ptr {address}, align 1")
        return self.from_stored(loaded, buffer)

    def _ramp(self, start: str) -> str:
        ramp = ", ".join(f"i32 {self.offset + lane}" for lane in range(self.width))
        offsets = f"<{ramp}>" if self.width > 1 else self.offset
        return self._code.let(f"add {self.type(I32)} {self.splat(start, I32)}, {offsets}")

    def _load_straddling(self, load: Value) -> str:
        code, type = self._code, self.type(load.type)
        last = Elements(self._owner, self._start, 1, self.width - 1)
        early, late = (self.splat(end[load], load.type) for end in (self._first, last))
        places = self._ramp(
            code.let(f"trunc i64 {code.integer('urem', self._start, BLOCK)} to i32")
        )
        within = code.let(f"icmp ult {self.type(I32)} {places}, {self.splat(str(BLOCK), I32)}")
        return code.let(f"select {self.type(BOOL)} {within}, {type} {early}, {type} {late}")


class Sweep:
    """One sweep under construction, which works out `roots`."""

    def __init__(
        self, name: str, kernel: Kernel, target: Target, steps: Steps, roots: Iterable[Value]
    ) -> None:
        header = jit.header("internal void" if kernel.by_line else "void", name, PARAMETERS)
        if kernel.maxima:  # A block's vectors spill, and each would straddle two cache lines.
            header += f" alignstack({CACHE_LINE})"
        self.code = code = Function(header)
        self.kernel = kernel
        self.target = target
        self.loads = reachable(roots, "load")
        self._bases = {
            buffer: code.read("ptr", "%addresses", slot)
            for slot, buffer in enumerate(kernel.buffers)
        }
        self._walkers = {
            kernel.buffers[place]: (
                strided.Walker(code, place, self._bases[kernel.buffers[place]]),
                step,
            )
            for place, step in steps
        }
        self.scalars = {
            name: code.read("double", "%scalars", slot) for slot, name in enumerate(kernel.scalars)
        }
        self.shared: dict[Value, str] = {}
        """The same in all lanes: reductions, and loads for a tensor, a block or a line."""
        for buffer, base in self._bases.items():
            if buffer.uniform and buffer in kernel.loaded:
                self._share(buffer, base)

    def _share(self, buffer: Buffer, address: str) -> None:
        self.shared[buffer.load()] = Elements(self, "%start", 1).load(buffer, address)

    def share_block(self, start: str) -> None:
        for load in self.loads:
            if load.attr.per_block:
                self._share(load.attr, self.address(load.attr, start))

    def varies(self, value: Value) -> bool:
        """Whether it can differ between the lanes of a vector."""
        constant = [buffer for buffer, (_, step) in self._walkers.items() if not step]
        return any(
            one.op == "index"
            or (one.op == "load" and not one.attr.per_block and one.attr not in constant)
            for one in inputs_of(value)
        )

    def gate(self) -> str:
        return "true" if self.kernel.gate is None else Elements(self, "%start", 1)[self.kernel.gate]

    def address(self, buffer: Buffer, index: str) -> str:
        if buffer not in self._bases and buffer.name == carrying.CARRY:
            offset = self.code.integer("sub", index, "%start")
            return self.code.element(stored_type(buffer), "%carry", offset)
        if buffer.per_block:
            index = self.code.integer("udiv", index, BLOCK)
        return self.code.element(stored_type(buffer), self._bases[buffer], index)

    def store(self, lanes: Elements, buffers: Iterable[Buffer]) -> None:
        for load in self.loads:  # Before any store can change what they see.
            lanes[load]
        for buffer in buffers:
            self.write(buffer, lanes, self.kernel.stores[buffer])

    def write(self, buffer: Buffer, lanes: Elements, value: Value) -> None:
        index, width, stored = lanes.index, lanes.width, lanes.to_stored(value, buffer)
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

    def prefetch(self, index: str, width: int) -> None:
        """Asks for each array's cache lines ahead of `width` elements."""
        for buffer in dict.fromkeys(load.attr for load in self.loads):
            if buffer.per_block or buffer.uniform or buffer in self._walkers:
                continue
            for distance in range(0, width * buffer.dtype.itemsize, CACHE_LINE):
                here = self.address(buffer, index)
                ahead = self.code.element("i8", here, distance + self.target.prefetch_bytes)
                self.code.prefetch(ahead)

    def span(self, start: str, stop: str, width: int, visit: Callable[[Elements], None]) -> None:
        """Visits whole vectors, then the remaining elements, with the same graph."""
        code = self.code
        in_vectors = code.integer("and", code.integer("sub", stop, start), -width)
        remainder = code.integer("add", start, in_vectors)
        with code.loop(start, remainder, width) as index:
            self.prefetch(index, width)
            visit(Elements(self, index, width))
        self.remainder(remainder, stop, width, visit)

    def remainder(
        self, start: str, stop: str, width: int, visit: Callable[[Elements], None]
    ) -> None:
        """Visits fewer than `width` elements. Lines are often short, so they get narrow vectors."""
        code = self.code
        if width > _NARROW and (self._walkers or self.kernel.by_line):
            end = code.integer(
                "add", start, code.integer("and", code.integer("sub", stop, start), -_NARROW)
            )
            with code.loop(start, end, _NARROW) as index:
                visit(Elements(self, index, _NARROW))
            start = end
        with code.loop(start, stop) as index:
            visit(Elements(self, index, 1))

    @contextmanager
    def each_run(self) -> Iterator[tuple[str, str]]:
        """Loops over the parts of the range in which every buffer is an array or one value."""
        if not self._walkers:
            yield "%start", "%stop"
            return
        code, walkers = self.code, [walker for walker, _ in self._walkers.values()]
        with strided.each_run(code, walkers) as (start, length, addresses):
            for (buffer, (_, step)), address in zip(self._walkers.items(), addresses, strict=True):
                if step:
                    bias = code.integer("sub", 0, start)
                    self._bases[buffer] = code.element(stored_type(buffer), address, bias)
                else:
                    self._share(buffer, address)
            yield start, code.integer("add", start, length)

    def blocks(self, visit: Callable[[str, str], None]) -> None:
        """Visits each block, or each run at once if the kernel knows no blocks."""
        code = self.code
        with self.each_run() as (first, stop):
            if not _knows_blocks(self.kernel):
                visit(first, stop)
                return
            with code.loop(first, stop, BLOCK) as start:
                self.share_block(start)
                visit(start, code.smaller(code.integer("add", start, BLOCK), stop))
