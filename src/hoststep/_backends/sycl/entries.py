"""A kernel's entry points, as LLVM IR for one work-item. All take PARAMETERS.

"partial_sums" and "stores" run a group for each chunk, and "add_up" one for each row. Addresses
stay integers until they are used: SPIR-V's pointers are typed, and LLVM must guess the types.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from hoststep._backends.llvm_text import Function, module
from hoststep._backends.lowering import TYPES, Lanes, stored_type
from hoststep._backends.sycl.records import CHUNK, GROUP, Field, scalar_slots
from hoststep._ir import BLOCK, Buffer, Kernel, Value, reachable

PARAMETERS = "i64 %table, i64 %records, i64 %rows, i64 %sums, i64 %partial_sums"

# OpenCL's built-ins, by their mangled names.
_GROUP_ID = "_Z12get_group_idj"
_LOCAL_ID = "_Z12get_local_idj"
_BARRIER = "_Z7barrierj"
_GROUP_SUM = "_Z21work_group_reduce_addd"
_GROUP_MAX = "_Z21work_group_reduce_maxi"
_GLOBAL_FENCE = 2
_WORD = 8


class _Entry(Function):
    """A work-item's function, with access to the device's memory."""

    def __init__(self, name: str) -> None:
        group_size = f"!reqd_work_group_size !{{i32 {GROUP}, i32 1, i32 1}}"
        super().__init__(f"define spir_kernel void @{name}({PARAMETERS}) {group_size}")
        self.group = self.call("i64", _GROUP_ID, ("i32", 0))
        self.item = self.call("i64", _LOCAL_ID, ("i32", 0))
        self.leads = self.integer("icmp eq", self.item, 0)

    def offset(self, base: str | int, index: str | int, size: str | int = _WORD) -> str:
        return self.integer("add", base, self.integer("mul", index, size))

    def _pointer(self, base: str, index: str | int, size: int) -> str:
        pointer = self.let(f"inttoptr i64 {self.offset(base, index, size)} to ptr addrspace(1)")
        return f"ptr addrspace(1) {pointer}"

    def fetch(self, type: str, base: str, index: str | int, size: int = _WORD) -> str:
        return self.let(f"load {type}, {self._pointer(base, index, size)}")

    def put(self, type: str, value: str, base: str, index: str | int, size: int = _WORD) -> None:
        self.do(f"store {type} {value}, {self._pointer(base, index, size)}")

    def field(self, row: str, field: Field, type: str = "i64") -> str:
        return self.fetch(type, self.offset("%records", row, _WORD * len(Field)), field.value)

    def accumulate(self, variable: str, term: str) -> None:
        so_far = self.read("double", variable)
        self.write("double", self.let(f"fadd double {so_far}, {term}"), variable)

    def put_group_sums(self, running: Iterable[str], base: str) -> None:
        """Adds each variable up over the group, into consecutive words."""
        for slot, variable in enumerate(running):
            total = self.call("double", _GROUP_SUM, ("double", self.read("double", variable)))
            with self.when(self.leads):
                self.put("double", total, base, slot)


class _Chunk:
    """The group's chunk: finds its row, and visits it block by block."""

    def __init__(self, code: _Entry, kernel: Kernel, roots: Iterable[Value]) -> None:
        self._code = code
        self._kernel = kernel
        self._loads = reachable(roots, "load")
        self.row = row = self._find_row()
        addresses, scalars, self._strides = (
            code.offset("%table", code.field(row, field))
            for field in (Field.ADDRESSES, Field.SCALARS, Field.STRIDES)
        )
        self._bases = {
            buffer: code.fetch("i64", addresses, slot) for slot, buffer in enumerate(kernel.buffers)
        }
        self._scalars = {
            (name, type): code.fetch(TYPES[type], scalars, slot)
            for slot, (name, type) in enumerate(scalar_slots(kernel))
        }
        self._dimensions = code.field(row, Field.DIMENSIONS)
        self._ordinal = code.field(row, Field.ORDINAL, "i32")
        self._first_index = code.field(row, Field.FIRST_INDEX, "i32")
        self._places: dict[Buffer, str] = {}
        self.known: dict[Value, str] = {}
        """Loads and reductions that have been made."""

    def _find_row(self) -> str:
        """The first row that ends after the chunk, by bisection."""
        code = self._code
        low, high = code.variable("i64", 0), code.variable("i64", code.integer("sub", "%rows", 1))
        with code.forever() as found:
            first, last = code.read("i64", low), code.read("i64", high)
            code.leave_unless(code.integer("icmp slt", first, last), found)
            middle = code.integer("lshr", code.integer("add", first, last), 1)
            beyond = code.integer("icmp sge", code.group, code.field(middle, Field.END_CHUNK))
            following = code.integer("add", middle, 1)
            code.write("i64", code.choose(beyond, following, first), low)
            code.write("i64", code.choose(beyond, last, middle), high)
        return code.read("i64", low)

    def _locate(self, index: str, block_start: str) -> dict[Buffer, str]:
        """Where the element is in each buffer. With no dimensions, all of `index` is left over."""
        code, buffers = self._code, self._kernel.buffers
        rest = code.variable("i64", index)
        walked = {buffer: code.variable("i64", 0) for buffer in buffers if not buffer.per_block}
        with code.loop(0, self._dimensions) as dimension:
            words = code.offset(self._strides, dimension, _WORD * (1 + len(buffers)))
            size, undivided = code.fetch("i64", words, 0), code.read("i64", rest)
            quotient = code.integer("udiv", undivided, size)
            position = code.integer("sub", undivided, code.integer("mul", quotient, size))
            code.write("i64", quotient, rest)
            for buffer, place in walked.items():
                stride = code.fetch("i64", words, 1 + buffers.index(buffer))
                code.write("i64", code.offset(code.read("i64", place), position, stride), place)
        left_over = code.read("i64", rest)
        return dict.fromkeys(buffers, code.integer("udiv", block_start, BLOCK)) | {
            buffer: code.integer("add", code.read("i64", place), left_over)
            for buffer, place in walked.items()
        }

    def _lanes(self, index: str) -> Lanes:
        code = self._code

        def leaf(lanes: Lanes, value: Value) -> str:
            match value.op:
                case "scalar":
                    return self._scalars[value.attr, value.type]
                case "ordinal":
                    return self._ordinal
                case "index":
                    low_bits = code.let(f"trunc i64 {index} to i32")
                    return code.let(f"add i32 {self._first_index}, {low_bits}")
            return self.known[value]

        # fp16 is optional in SPIR-V, and so are its subnormals.
        return Lanes(code, 1, native_half=False, leaf=leaf)

    @contextmanager
    def elements(self) -> Iterator[tuple[Lanes, str]]:
        """Yields the item's element, with every load made, and whether it is inside the tensor.

        A reduction needs the whole group, so items past the end repeat the last element.
        """
        code = self._code
        in_row = code.integer("sub", code.group, code.field(self.row, Field.FIRST_CHUNK))
        start = code.offset(code.field(self.row, Field.START), in_row, CHUNK)
        stop = code.smaller(code.integer("add", start, CHUNK), code.field(self.row, Field.STOP))
        with code.loop(start, stop, BLOCK) as block_start:
            own = code.integer("add", block_start, code.item)
            index = code.smaller(own, code.integer("sub", stop, 1))
            self._places = self._locate(index, block_start)
            lanes = self._lanes(index)
            for load in self._loads:
                loaded = code.fetch(stored_type(load.attr), *self.place(load.attr))
                self.known[load] = lanes.from_stored(loaded, load.attr)
            yield lanes, code.integer("icmp slt", own, stop)

    def place(self, buffer: Buffer) -> tuple[str, str, int]:
        """The current element's base, index and size."""
        return self._bases[buffer], self._places[buffer], buffer.dtype.itemsize


def _partial_sums(kernel: Kernel) -> Function:
    code = _Entry("partial_sums")
    chunk = _Chunk(code, kernel, kernel.sums)
    running = [code.variable("double", "0.0") for _ in kernel.sums]
    with chunk.elements() as (lanes, inside), code.when(inside):
        for variable, total in zip(running, kernel.sums, strict=True):
            code.accumulate(variable, lanes[total.args[0]])
    code.put_group_sums(running, code.offset("%partial_sums", code.group, _WORD * len(running)))
    return code


def _add_up(kernel: Kernel) -> Function:
    """No atomics, so that a sum is the same at every run."""
    code = _Entry("add_up")
    first = code.integer("add", code.field(code.group, Field.FIRST_CHUNK), code.item)
    running = [code.variable("double", "0.0") for _ in kernel.sums]
    with code.loop(first, code.field(code.group, Field.END_CHUNK), GROUP) as chunk:
        partial = code.offset("%partial_sums", chunk, _WORD * len(running))
        for slot, variable in enumerate(running):
            code.accumulate(variable, code.fetch("double", partial, slot))
    code.put_group_sums(running, code.offset("%sums", code.field(code.group, Field.SUMS)))
    return code


def _stores(kernel: Kernel) -> Function:
    code = _Entry("stores")
    chunk = _Chunk(code, kernel, kernel.stores.values())
    for slot, total in enumerate(kernel.sums):
        sums = code.offset("%sums", code.field(chunk.row, Field.SUMS))
        chunk.known[total] = code.fetch("double", sums, slot)
    with chunk.elements() as (lanes, inside):
        if kernel.maxima or any(buffer.per_block for buffer in kernel.stores):
            # Items read what others write: per-block values, and the last element.
            code.call("void", _BARRIER, ("i32", _GLOBAL_FENCE))
        for peak in kernel.maxima:
            chunk.known[peak] = code.call("i32", _GROUP_MAX, ("i32", lanes[peak.args[0]]))
        stored = {buffer: lanes.to_stored(value, buffer) for buffer, value in kernel.stores.items()}
        for per_block, condition in (False, inside), (True, code.leads):
            with code.when(condition):
                for buffer, value in stored.items():
                    if buffer.per_block == per_block:
                        code.put(stored_type(buffer), value, *chunk.place(buffer))
    return code


def needed(kernel: Kernel) -> dict[str, Callable[[Kernel], Function]]:
    """What writes each of a kernel's entry points, by name."""
    of_sums = {"partial_sums": _partial_sums, "add_up": _add_up} if kernel.sums else {}
    return {**of_sums, **({"stores": _stores} if kernel.stores else {})}


def source(kernel: Kernel) -> str:
    return module(*(write(kernel) for write in needed(kernel).values()))
