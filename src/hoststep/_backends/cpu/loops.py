"""A kernel's loops over a range of one tensor, in explicit vectors.

"sums" writes the range's reductions to %sums, and makes the stores that do not wait for them.
"stores" makes the rest, and reads the whole tensor's reductions from there.
"""

from collections.abc import Iterable
from functools import cache, partial, reduce

from hoststep._backends.cpu import carrying, jit, lines, reductions
from hoststep._backends.cpu.pipeline import Pipeline
from hoststep._backends.cpu.sweep import PARAMETERS, Elements, Steps, Sweep, inputs_of
from hoststep._backends.cpu.targets import CACHE_LINE, Target
from hoststep._backends.llvm_text import Function, module
from hoststep._ir import (
    BLOCK,
    BOOL,
    I32,
    SUM_LANES,
    TENSOR_REDUCTIONS,
    Kernel,
    Value,
    constant,
    reachable,
    select,
    walk,
)

_LAG = 32
"""Elements by which a stage follows the one before it."""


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


def _is_slow(value: Value) -> bool:
    return value.op in ("sqrt", "div")


def _assuming_false(bets: Iterable[Value], roots: list[Value]) -> dict[Value, Value]:
    """What each value comes to if none of `bets` is true."""
    false = constant(False, BOOL)
    simpler = {total: total for total in reachable(roots, *TENSOR_REDUCTIONS)}
    simpler |= dict.fromkeys(bets, false)
    for value in walk(roots, simpler.__contains__):
        arguments = tuple(simpler[argument] for argument in value.args)
        if value.op == "select" and arguments[0] is false:
            simpler[value] = arguments[2]
        elif value.op == "and" and false in arguments:
            simpler[value] = false
        else:
            simpler[value] = Value(value.op, value.type, arguments, value.attr)
    return simpler


def _as_a_limit(condition: Value) -> tuple[Value, Value]:
    """An I32, and what it exceeds where `condition` holds. A block_max may watch the same one."""
    if condition.op == "above_unsigned" and not inputs_of(condition.args[1]):
        return condition.args[0], condition.args[1]
    return select(condition, constant(1, I32), 0), constant(0, I32)


class _Largest:
    """The running maxima of I32s, as unsigned numbers."""

    def __init__(self, code: Function, terms: Iterable[Value], width: int) -> None:
        self._code, self._width, self._type = code, width, f"<{width} x i32>"
        self._slots = {
            t: code.variable(self._type, "zeroinitializer") for t in dict.fromkeys(terms)
        }

    def take(self, lanes: Elements) -> None:
        """A single element goes to the first lane."""
        code, type = self._code, lanes.type(I32)
        name = "llvm.umax." + (f"v{lanes.width}i32" if lanes.width > 1 else "i32")
        for term, slot in self._slots.items():
            larger = code.call(type, name, (type, code.read(type, slot)), (type, lanes[term]))
            code.write(type, larger, slot)

    def of(self, term: Value) -> str:
        lanes = self._type, self._code.read(self._type, self._slots[term])
        return self._code.call("i32", f"llvm.vector.reduce.umax.v{self._width}i32", lanes)


class _Storing(Sweep):
    def __init__(self, kernel: Kernel, target: Target, steps: Steps) -> None:
        super().__init__("stores", kernel, target, steps, kernel.stores.values())
        self.code.give_back(self.code.let(f"xor i1 {self.gate()}, true"), "void")
        for slot, total in enumerate(kernel.reductions):
            self.shared[total] = self.code.read("double", "%sums", slot)
        self.per_element = {b: value for b, value in kernel.stores.items() if not b.per_block}
        self.blocks(self._block_with_maxima if kernel.maxima else self._plain_block)
        self.finish()

    def _plain_block(self, start: str, stop: str) -> None:
        code = self.code
        streamed = [buffer for buffer in self.per_element if buffer.streaming]
        width = max([self.target.width, *(CACHE_LINE // b.dtype.itemsize for b in streamed)])
        pipeline, lag = Pipeline(self, self.per_element, _is_slow), max(_LAG, width)
        all_lags = lag * (pipeline.stages - 1)
        pipeline.make_rings(all_lags + width)
        in_vectors = code.integer("and", code.integer("sub", stop, start), -width)
        with (
            code.when(code.integer("icmp ne", in_vectors, 0)),
            code.loop(0, code.integer("add", in_vectors, all_lags), width) as front,
        ):
            for stage in range(pipeline.stages):
                position = code.integer("sub", front, stage * lag)
                with code.when(code.integer("icmp ult", position, in_vectors)):
                    pipeline.run(stage, start, position, width)
        store = partial(self.store, buffers=self.per_element)
        self.remainder(code.integer("add", start, in_vectors), stop, width, store)
        self._store_per_block(start)

    def _block_with_maxima(self, start: str, stop: str) -> None:
        """Plain loops take a short block, and one in which something rare happens."""
        code, is_left = self.code, self.code.variable("i1", "true")
        maxima = {peak: code.variable("i32") for peak in self.kernel.maxima}
        with code.when(code.integer("icmp eq", code.integer("sub", stop, start), BLOCK)):
            self._store_if_ordinary(start, maxima, is_left)
        with code.when(code.read("i1", is_left)):
            running = _Largest(code, [peak.args[0] for peak in maxima], self.target.width)
            self.span(start, stop, self.target.width, running.take)
            for peak, slot in maxima.items():
                self.shared[peak] = running.of(peak.args[0])
                code.write("i32", self.shared[peak], slot)
            self.span(start, stop, self.target.width, partial(self.store, buffers=self.per_element))
        self.shared |= {peak: code.read("i32", slot) for peak, slot in maxima.items()}
        self._store_per_block(start)

    def _store_if_ordinary(self, start: str, maxima: dict[Value, str], is_left: str) -> None:
        """Bets that nothing rare bears on the maxima, and checks that before it stores."""
        code, width = self.code, self.target.block_width
        bets = reachable(maxima, "rarely")
        simpler = _assuming_false(bets, [*self.kernel.stores.values(), *(b.args[0] for b in bets)])
        stores = {buffer: simpler[value] for buffer, value in self.per_element.items()}
        conditions = [simpler[bet.args[0]] for bet in bets]
        limits = [_as_a_limit(each) for each in conditions if not _is_from_bytes(each)]
        terms = [*(simpler[peak].args[0] for peak in maxima), *(value for value, _ in limits)]
        # Roots are taken early too, while the divider is idle.
        roots = [r for r in reachable(stores.values(), "sqrt") if not reachable([r], "block_max")]
        pipeline = Pipeline(self, stores, first=[*terms, *roots])
        pipeline.make_rings(BLOCK)

        running = _Largest(code, terms, width)
        with code.loop(0, BLOCK, width) as position:
            running.take(pipeline.run(0, start, position, width))
        for peak, slot in maxima.items():
            self.shared[simpler[peak]] = running.of(simpler[peak].args[0])
            code.write("i32", self.shared[simpler[peak]], slot)
        one, block = Elements(self, start, 1), Elements(self, start, BLOCK)
        won = [code.let(f"icmp ule i32 {running.of(value)}, {one[top]}") for value, top in limits]
        for condition in filter(_is_from_bytes, conditions):  # LLVM compares them as bytes.
            lanes = block.type(BOOL), block[condition]
            lost = code.call("i1", f"llvm.vector.reduce.or.v{BLOCK}i1", lanes)
            won.append(code.let(f"xor i1 {lost}, true"))
        with code.when(reduce(code.both, won, "true")):
            with code.loop(0, BLOCK, width) as position:
                pipeline.run(1, start, position, width)
            code.write("i1", "false", is_left)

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
