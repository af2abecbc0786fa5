"""A kernel's loops over a range of one tensor, in explicit vectors.

"sums" writes the range's reductions to %sums, and makes the stores that do not wait for them.
"stores" makes the rest, and reads the whole tensor's reductions from there.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cache, partial, reduce

from hoststep._backends.cpu import carrying, jit, lines, reductions
from hoststep._backends.cpu.sweep import PARAMETERS, Elements, Steps, Sweep, inputs_of
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Function, module
from hoststep._ir import BLOCK, BOOL, I32, SUM_LANES, Kernel, Value, reachable


def _is_from_bytes(value: Value) -> bool:
    return all(one.op == "load" and one.attr.dtype.itemsize == 1 for one in inputs_of(value))


def _summing(kernel: Kernel, target: Target, steps: Steps, storing: bool) -> Function:
    stores = kernel.stores if storing else {}
    sweep = Sweep("sums", kernel, target, steps, [*kernel.reductions, *stores.values()])
    code, gate = sweep.code, sweep.gate()
    running = [reductions.Running(code, reduction) for reduction in kernel.reductions]

    def visit(lanes: Elements) -> None:
        for each in running:
            each.take(lanes)
        if stores:
            with code.when(gate):
                sweep.store(lanes, stores)

    sweep.blocks(lambda start, stop: sweep.span(start, stop, SUM_LANES, visit))
    if storing:
        sweep.finish()
    for slot, each in enumerate(running):
        code.write("double", each.total(), "%sums", slot)
    return code


class _Storing(Sweep):
    def __init__(self, kernel: Kernel, target: Target, steps: Steps) -> None:
        super().__init__("stores", kernel, target, steps, kernel.stores.values())
        self.code.give_back(self.code.let(f"xor i1 {self.gate()}, true"), "void")
        for slot, total in enumerate(kernel.reductions):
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
        vectors = [Elements(self, start, width, offset) for offset in range(0, BLOCK, width)]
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

    def _take_roots(self, lanes: Elements) -> None:
        """Now, while the divider is idle. Without the store, LLVM would move each to its use."""
        for root in reachable(self.kernel.stores.values(), "sqrt"):
            if inputs_of(root) and not reachable([root], "block_max"):
                type = lanes.type(root.type)
                self.code.do(f"store volatile {type} {lanes[root]}, ptr {self.code.variable(type)}")

    def _never(self, bets: Iterable[Value], vectors: Sequence[Elements]) -> str:
        """Whether all of `bets` are false in these neighbouring vectors."""
        lost = "false"
        for bet in bets:
            lost = self.code.let(f"or i1 {lost}, {self._ever(bet.args[0], vectors)}")
        return self.code.let(f"xor i1 {lost}, true")

    def _ever(self, condition: Value, vectors: Sequence[Elements]) -> str:
        code, lanes = self.code, vectors[0]
        if _is_from_bytes(condition):  # In one wide vector, LLVM compares bytes as bytes.
            lanes = Elements(self, lanes.index, lanes.width * len(vectors))
            vectors = [lanes]
        elif condition.op == "above_unsigned" and not inputs_of(condition.args[1]):
            # This is free where a block_max takes the same maximum.
            value, limit = condition.args
            largest = reduce(lanes.larger, (each[value] for each in vectors))
            limits = Elements(self, lanes.index, 1)
            return code.let(f"icmp ugt i32 {self._largest_lane(largest)}, {limits[limit]}")
        type, somewhere = lanes.type(BOOL), "zeroinitializer"
        for each in vectors:
            somewhere = code.let(f"or {type} {somewhere}, {each[condition]}")
        return code.call("i1", f"llvm.vector.reduce.or.v{lanes.width}i1", (type, somewhere))

    def _store_pair(self, first: Elements, second: Elements) -> None:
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

    def _raise_maxima(self, running: dict[Value, str], lanes: Elements) -> None:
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
            self.store(Elements(self, start, 1), buffers)


def source(kernel: Kernel, target: Target, split: bool = False, steps: Steps = ()) -> str:
    """LLVM IR with the functions that `kernel` has. With `split`, as `carrying.split` has them."""
    if kernel.by_line:
        return module(*lines.functions(kernel, target, steps))
    if not kernel.reductions:
        return module(_Storing(kernel, target, steps).code)
    halves = carrying.split(kernel) if split else None
    first, second = halves or (kernel, kernel)
    in_blocks = bool(kernel.maxima) or any(buffer.per_block for buffer in kernel.stores)
    in_one_loop = not kernel.stores_wait and not in_blocks
    sums = _summing(first, target, steps, storing=in_one_loop or halves is not None)
    functions = [sums, reductions.finish(kernel)]
    if not in_one_loop:
        functions.append(_Storing(second, target, steps).code)
        if not kernel.stores_wait:  # The chunk is still in the cache.
            sums.do(f"call void @stores({PARAMETERS}) noinline")
    return module(*functions)


@cache
def compiled(
    kernel: Kernel, target: Target, split: bool = False, steps: Steps = ()
) -> dict[str, int]:
    """The address of each function, by name."""
    return jit.load(source(kernel, target, split, steps), target)
