"""Runs a kernel. All threads at one place in the code run together, as numpy vectors."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from tests.cuda_sim import memory
from tests.cuda_sim.arithmetic import PRED, TYPES, cast, unsigned
from tests.cuda_sim.errors import Fault, Unsupported
from tests.cuda_sim.instructions import SPECIAL, Decoder, arrived
from tests.cuda_sim.threads import Threads

THREADS_AT_ONCE = 1 << 14
MOST_STEPS = 2_000_000
"""A launch that runs more basic blocks than this is taken to hang."""


@dataclass(eq=False)
class _Block:
    """A basic block. One that waits for other threads does so in its first instruction."""

    instructions: list = field(default_factory=list)
    condition: str | None = None
    successors: list = field(default_factory=list)
    """With a condition: where to go if it holds, and if not. Without any, the thread ends."""
    ending: str = ""
    reads: list = field(default_factory=list)
    writes: list = field(default_factory=list)
    rank: int = 0


def _basic_blocks(entry, decoder):
    labelled = {label: _Block() for label in entry.body if isinstance(label, str)}
    first = block = _Block()

    def go_on(following):
        if not block.ending:
            block.successors = [following]
        return following

    for statement in entry.body:
        if isinstance(statement, str):
            block = go_on(labelled[statement])
            continue
        after = None
        if statement.guard:
            guarded, after = _Block(), _Block()
            block.condition = decoder.source(statement.guard.lstrip("!"), PRED)
            block.successors = [after, guarded] if "!" in statement.guard else [guarded, after]
            block.ending, block = statement.text, guarded
        if statement.opcode in ("bra", "bra.uni", "ret", "exit", "trap"):
            if not set(statement.operands) <= labelled.keys():
                raise Unsupported(f"no such label, in `{statement.text}`")
            block.successors = [labelled[label] for label in statement.operands]
            block.ending = statement.opcode
            after = after or _Block()
        else:
            instruction = decoder.decode(statement)
            if instruction.waits_for and block.instructions:
                block = go_on(_Block())
            block.instructions.append(instruction)
        if after:
            block = go_on(after)
    return first


def _in_order(head, members=None):
    """Blocks before those they lead to, and each loop in one piece.

    Running the earliest block first then brings threads together again after they diverge.
    """
    found, low, stack, components = {}, {}, [], []
    path = [(head, iter(head.successors))]
    found[head] = low[head] = 0
    stack.append(head)
    while path:  # Tarjan's strongly connected components, without the edges into `head`.
        block, successors = path[-1]
        for other in successors:
            if other is head or (members is not None and other not in members):
                continue
            if other not in found:
                found[other] = low[other] = len(found)
                stack.append(other)
                path.append((other, iter(other.successors)))
                break
            if other in low:
                low[block] = min(low[block], found[other])
        else:
            path.pop()
            if path:
                low[path[-1][0]] = min(low[path[-1][0]], low[block])
            if low[block] == found[block]:
                components.append(component := stack[stack.index(block) :])
                del stack[-len(component) :]
                for member in component:
                    del low[member]
    return [
        block
        for component in reversed(components)
        for block in (_in_order(component[0], set(component)) if component[1:] else component)
    ]


class Kernel:
    def __init__(self, entry):
        self.name, self.bounds = entry.name, entry.bounds
        self.variables = {
            space: [variable for variable in entry.variables if variable.space == space]
            for space in memory.WINDOWS
        }
        addresses = {
            name: region.start
            for variables in self.variables.values()
            for name, region in memory.lay_out(variables).items()
        }
        decoder = Decoder(entry.register_bits, addresses)
        self._blocks = _in_order(_basic_blocks(entry, decoder))
        self._constants, self._bits = decoder.constants, entry.register_bits
        for rank, block in enumerate(self._blocks):
            reads, writes = set(), set()
            for instruction in block.instructions:
                reads.update(name for name in instruction.reads if name not in writes)
                writes.update(instruction.writes)
            reads |= {block.condition} - writes - {None}
            block.rank, block.reads, block.writes = rank, list(reads), list(writes)
        self._carried = {name for block in self._blocks for name in block.reads}
        for block in self._blocks:
            block.writes = [name for name in block.writes if name in self._carried]

    def bytes_of(self, space):
        return sum(variable.size or 0 for variable in self.variables[space])

    def run(self, grid, block, dynamic_bytes, arguments, regions, counts):
        """`arguments` holds each parameter's bytes, and `regions` the memory that exists."""
        layouts = {
            space: list(memory.lay_out(variables, dynamic_bytes).values())
            for space, variables in self.variables.items()
        }
        common = {
            "global": memory.Global(regions),
            "param": memory.Parameters(layouts["param"], arguments),
        }
        at_once = THREADS_AT_ONCE // prod(block)
        for first in reversed(range(0, prod(grid), at_once)):
            threads = Threads(grid, block, range(first, min(first + at_once, prod(grid))), counts)
            threads.spaces = common | {
                space: memory.Private(space, layouts[space], threads.count, sharers)
                for space, sharers in (("shared", threads.stride), ("local", 1))
                if layouts[space]
            }
            try:
                with np.errstate(all="ignore"):
                    self._run(threads)
            except Fault as fault:
                raise Fault(f"kernel {self.name}: {fault}") from None

    def _run(self, threads):
        registers, undefined = dict(self._constants), {}
        for name in self._carried - registers.keys():
            if SPECIAL.fullmatch(name):
                registers[name] = threads.special(name)
            else:
                registers[name] = np.zeros(1, TYPES.get(f"u{self._bits[name]}", PRED))
                undefined[name] = np.ones(threads.count, bool)
        waiting = {0: threads.active}
        for _ in range(MOST_STEPS):
            if not waiting:
                return
            block = self._choose(waiting, registers, threads)
            for successor, group in self._execute(block, registers, undefined, threads):
                if len(group):
                    there = waiting.get(successor.rank)
                    merged = group if there is None else np.sort(np.concatenate((there, group)))
                    waiting[successor.rank] = merged
        raise Fault("it does not end")

    def _choose(self, waiting, registers, threads):
        """Takes the earliest threads that can run out of `waiting`, and makes them active."""
        for rank in sorted(waiting):
            block, group = self._blocks[rank], waiting.pop(rank)
            if block.instructions and block.instructions[0].waits_for:
                ready = arrived(block.instructions[0], group, registers, threads)
                if not ready.all():
                    waiting[rank], group = group[~ready], group[ready]
            if len(group):
                threads.active = group
                return block
        places = " and ".join(f"`{self._blocks[rank].instructions[0].text}`" for rank in waiting)
        raise Fault(f"threads wait for each other at different instructions: {places}")

    def _execute(self, block, registers, undefined, threads):
        """Gives each successor with the threads that go there."""
        active = threads.active
        everyone = len(active) == threads.count
        own = {name: registers[name] for name in block.reads}
        if not everyone:
            own = {name: x if len(x) == 1 else x[active] for name, x in own.items()}
        threads.undefined = {}
        for name in undefined.keys() & block.reads:
            threads.mark(name, undefined[name][active])
        try:
            for instruction in block.instructions:
                instruction.run(own, threads)
        except Fault as fault:
            raise Fault(f"{fault}, in `{instruction.text}`") from None
        branches = block.condition is not None
        threads.counts.instructions += len(active) * (len(block.instructions) + branches)
        for name in block.writes:
            value = cast(own[name], unsigned(own[name].dtype))
            if not everyone:
                merged = np.empty(threads.count, value.dtype)
                merged[:], merged[active] = registers[name], value
                value = merged
            registers[name] = value
            if name in threads.undefined:
                unknown = undefined.setdefault(name, np.zeros(threads.count, bool))
                unknown[active] = threads.undefined[name]
            elif name in undefined:
                undefined[name][active] = False
        if branches:
            threads.need(block.condition, f"`{block.ending}`")
            taken = threads.each(own[block.condition])
            return zip(block.successors, (active[taken], active[~taken]), strict=True)
        if block.ending == "trap":
            raise Fault("it reached a trap")
        if not block.successors:
            threads.alive[active] = False
        return [(successor, active) for successor in block.successors]
