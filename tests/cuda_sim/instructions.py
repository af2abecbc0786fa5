"""Turns a statement into a Python function of (registers, threads)."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.cuda_sim.arithmetic import PRED, TYPES, U32, U64, cast, operation, resize, unsigned
from tests.cuda_sim.errors import Fault, Unsupported
from tests.cuda_sim.memory import WARP, WINDOWS

SPECIAL = re.compile(r"%n?(tid|ctaid)\.[xyz]|%laneid")
_NUMBER = re.compile(r"0[fd]([0-9A-F]{8}|[0-9A-F]{16})|(-?(?:0x[0-9A-Fa-f]+|[1-9]\d*|0))U?")
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\d+))?\]")
_ACCESS = re.compile(
    r"(ld|st)(?:\.volatile)?(?:\.(global|shared|local|param))?(?:\.(?:ca|cg|cs))?(\.nc)?"
    r"(?:\.v([24]))?\.([bsuf](?:8|16|32|64))"
)
_CVTA = re.compile(r"cvta(\.to)?\.(global|shared|local|param)\.u64")
_SHUFFLE = re.compile(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
_VOTE = re.compile(r"vote\.sync\.(?:(all|any|uni)\.pred|ballot\.b32)")
_I64 = TYPES["s64"]


class Instruction(NamedTuple):
    run: Callable
    reads: list[str]
    writes: list[str]
    text: str
    waits_for: str | None = None
    """"block", or the operand that holds a mask of lanes."""


def _parts(operand):
    return [part.strip() for part in operand.strip("{}").split(",")]


class Decoder:
    """Numbers and the addresses of variables become registers that hold constants."""

    def __init__(self, register_bits, addresses):
        self._bits, self._addresses = register_bits, addresses
        self.constants = {}

    def source(self, operand, dtype, may_be_wider=False):
        """The name of the register to read."""
        bits = 1 if dtype is PRED else 8 * dtype.itemsize
        if held := self._bits.get(operand) or (SPECIAL.fullmatch(operand) and 32):
            if held != bits and not (may_be_wider and held > bits > 1):
                raise Unsupported(f"{operand} does not have {bits} bits")
            return operand
        if operand in self._addresses:
            number = self._addresses[operand]
        elif match := _NUMBER.fullmatch(operand):
            if dtype.kind == "f" and len(match[1] or "") != bits // 4:
                raise Unsupported(f"{operand} is not a float of {bits} bits")
            number = int(match[1], 16) if match[1] else int(match[2], 0)
        else:
            raise Unsupported(f"unknown operand {operand}")
        self.constants[name := f"{operand}:{bits}"] = np.full(
            1, number % (1 << bits), unsigned(dtype)
        )
        return name

    def _target(self, operand, dtype, may_be_wider=False):
        if operand not in self._bits:
            raise Unsupported(f"{operand} is not a declared register")
        return self.source(operand, dtype, may_be_wider)

    def decode(self, statement):
        opcode, operands = statement.opcode, statement.operands
        try:
            if match := _ACCESS.fullmatch(opcode):
                parts = self._access(*match.groups(), *operands)
            elif match := _CVTA.fullmatch(opcode):
                parts = self._convert_address(*match.groups(), *operands)
            elif match := _SHUFFLE.fullmatch(opcode):
                parts = self._shuffle(match[1], *operands)
            elif match := _VOTE.fullmatch(opcode):
                parts = self._vote(match[1], *operands)
            elif opcode in ("bar.sync", "barrier.sync", "barrier.sync.aligned") and operands == [
                "0"
            ]:
                parts = (lambda _, threads: threads.meet("block")), [], [], "block"
            elif opcode == "bar.warp.sync":
                mask = self.source(*operands, U32)
                parts = (lambda _, threads: threads.meet("warp")), [mask], [], mask
            elif opcode in ("mov.b32", "mov.b64") and "{" in statement.text:
                parts = self._pack(TYPES[opcode[4:]], *operands)
            else:
                parts = self._compute(opcode, *operands)
        except Unsupported as error:
            raise Unsupported(f"{error}, in `{statement.text}`") from None
        return Instruction(*parts[:3], statement.text, *parts[3:])

    def _compute(self, opcode, *operands):
        function, result, types = operation(opcode)
        if len(operands) != 1 + len(types):
            raise Unsupported(f"{opcode} takes {1 + len(types)} operands")
        converts = opcode.startswith("cvt.")
        target = self._target(operands[0], result, converts)
        sources = [self.source(*pair, converts) for pair in zip(operands[1:], types, strict=True)]
        typed = list(zip(sources, types, strict=True))
        bits = self._bits[target]

        def follow_undefined(registers, threads):
            masks = [threads.undefined.get(name) for name in sources]
            if all(mask is None for mask in masks):
                return threads.mark(target, None)
            a, *others = (np.False_ if mask is None else mask for mask in masks)
            if opcode.startswith("selp."):
                a = np.where(registers[sources[2]], a, others[0]) | others[1]
            elif opcode in ("and.pred", "or.pred"):  # One defined operand may settle it.
                x, y = (registers[name] == (opcode == "and.pred") for name in sources)
                a = a & others[0] | a & y | others[0] & x
            else:
                for mask in others:
                    a = a | mask
            return threads.mark(target, a)

        def convert(registers, threads):
            if threads.undefined:
                follow_undefined(registers, threads)
            value = cast(resize(registers[sources[0]], 8 * types[0].itemsize), types[0])
            registers[target] = resize(function(value), bits)

        def compute(registers, threads):
            if threads.undefined:
                follow_undefined(registers, threads)
            registers[target] = function(*[cast(registers[name], type) for name, type in typed])

        return convert if converts else compute, sources, [target]

    def _pack(self, whole, target, source):
        packs = source.startswith("{")
        pieces = _parts(source if packs else target)
        piece = TYPES[f"u{8 * whole.itemsize // len(pieces)}"]
        if packs:
            target, pieces = self._target(target, whole), [self.source(p, piece) for p in pieces]

            def pack(registers, threads):
                masks = [threads.undefined[name] for name in pieces if name in threads.undefined]
                threads.mark(target, np.any(masks, 0) if masks else None)
                columns = np.broadcast_arrays(*(cast(registers[name], piece) for name in pieces))
                registers[target] = np.stack(columns, 1).view(whole)[:, 0]

            return pack, pieces, [target]
        source = self.source(source, whole)
        kept = {i: self._target(name, piece) for i, name in enumerate(pieces) if name != "_"}

        def unpack(registers, threads):
            value = cast(registers[source], whole)
            for index, name in kept.items():
                registers[name] = (value >> 8 * piece.itemsize * index).astype(piece)
                threads.mark(name, threads.undefined.get(source))

        return unpack, [source], list(kept.values())

    def _convert_address(self, to, space, target, source):
        window = WINDOWS.get(space, 0)
        return self._compute("sub.u64" if to else "add.u64", target, source, str(window))

    def _access(self, kind, space, read_only, count, type, *operands):
        data, place = operands if kind == "ld" else reversed(operands)
        if not (match := _ADDRESS.fullmatch(place)):
            raise Unsupported(f"unknown address {place}")
        short = space in ("shared", "local") and self._bits.get(match[1]) == 32
        pointer = U32 if short else U64
        base, offset = self.source(match[1], pointer), int(match[2] or 0)
        dtype = TYPES[type] if type[0] == "s" else unsigned(TYPES[type])
        stored, count = unsigned(dtype), int(count or 1)
        names = [
            (self._target if kind == "ld" else self.source)(p, stored, True) for p in _parts(data)
        ]
        if len(names) != count or count * stored.itemsize > 16:
            raise Unsupported("no such vector")

        def locate(registers, threads):
            threads.need(base, "an address")
            addresses = cast(registers[base], pointer).astype(_I64) + offset
            name = space
            if name is None:
                window = int(addresses[0]) >> 56 << 56
                name = next((key for key, start in WINDOWS.items() if start == window), "global")
                addresses = addresses - WINDOWS.get(name, 0)
            if name == "global":
                widths = threads.counts.loads if kind == "ld" else threads.counts.stores
                widths[count * stored.itemsize] += len(threads.active)
            return threads.spaces[name], addresses

        def load(registers, threads):
            memory, addresses = locate(registers, threads)
            values, unwritten = memory.load(addresses, stored, count, threads, bool(read_only))
            for index, name in enumerate(names):
                registers[name] = resize(values[:, index].view(dtype), self._bits[name])
                threads.mark(name, None if unwritten is None else unwritten[:, index])

        def store(registers, threads):
            memory, addresses = locate(registers, threads)
            values = np.empty((len(threads.active), count), stored)
            for index, name in enumerate(names):
                threads.need(name, "a stored value")
                values[:, index] = cast(resize(registers[name], 8 * stored.itemsize), stored)
            memory.store(addresses, values, threads)

        return (load, [base], names) if kind == "ld" else (store, [base, *names], [])

    def _shuffle(self, mode, targets, *operands):
        target, _, in_range = targets.partition("|")
        writes = [self._target(target, U32)] + ([self._target(in_range, PRED)] if in_range else [])
        value, step, limits, mask = reads = [self.source(name, U32) for name in operands]

        def shuffle(registers, threads):
            threads.need(step, "a shuffle's lane")
            lane = threads.active % WARP
            b, c = (cast(registers[name], U32).astype(_I64) for name in (step, limits))
            b, segment = b & 31, c >> 8 & 31
            first, bound = lane & segment, lane & segment | c & 31 & ~segment
            wanted = {
                "up": lane - b,
                "down": lane + b,
                "bfly": lane ^ b,
                "idx": first | b & ~segment,
            }[mode]
            inside = wanted >= bound if mode == "up" else wanted <= bound
            wanted = np.where(inside, wanted, lane)
            others = threads.active - lane + wanted
            defined = threads.spread(~threads.undefined.get(value, np.False_))[others]
            defined &= cast(registers[mask], U32) >> wanted & 1 == 1
            registers[target] = threads.spread(cast(registers[value], U32))[others]
            threads.mark(target, ~defined)
            if in_range:
                registers[in_range] = inside
                threads.mark(in_range, None)
            threads.meet("shuffle")

        return shuffle, reads, writes, mask

    def _vote(self, mode, target, flag, mask):
        target = self._target(target, PRED if mode else U32)
        flag, mask = self.source(flag, PRED), self.source(mask, U32)

        def vote(registers, threads):
            threads.need(flag, "a vote")
            ayes, noes = (
                threads.warp_bits(threads.spread(side))[threads.active] & cast(registers[mask], U32)
                for side in (registers[flag], ~registers[flag])
            )
            outcomes = {"all": noes == 0, "any": ayes != 0, "uni": (ayes == 0) | (noes == 0)}
            registers[target] = outcomes.get(mode, ayes)
            threads.mark(target, None)
            threads.meet("vote")

        return vote, [flag, mask], [target], mask


def arrived(instruction, waiting, registers, threads):
    """Of the threads waiting at a barrier, shuffle or vote, those that all partners have joined."""
    missing = threads.alive.copy()
    missing[waiting] = False
    if instruction.waits_for == "block":
        return ~missing.reshape(-1, threads.stride).any(1)[waiting // threads.stride]
    masks = registers[instruction.waits_for]
    masks = cast(masks if len(masks) == 1 else masks[waiting], U32)
    if not (masks >> waiting % WARP & 1).all():
        raise Fault(f"a thread is not in its own mask, in `{instruction.text}`")
    return threads.warp_bits(missing)[waiting] & masks == 0
