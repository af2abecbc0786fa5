"""Finds in a function's bytecode what it may read besides its arguments."""

import dis
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, Literal

Step = tuple[Callable[[Any, Any], Any], Any]
"""getattr and a name, or getitem and a key."""


@dataclass
class Path:
    """A variable and what is looked up in it at once, as in `config.rates["fast"]`."""

    scope: Literal["global", "local"]
    name: str
    steps: list[Step] = field(default_factory=list)
    is_compared: bool = False
    """It is an operand of `is`."""
    is_pattern: bool = False
    """It is the class of a `case`."""


@dataclass
class Reads:
    paths: list[Path] = field(default_factory=list)
    attributes: set[str] = field(default_factory=set)
    """Those that are on no path, so that the code does not show whose they are."""
    imports: set[tuple[str, int]] = field(default_factory=set)
    """Each module's name, with its count of leading dots."""
    written_globals: set[str] = field(default_factory=set)
    tests_flags: bool = False
    """It has `is True` or `is False`."""

    def has_global(self, *names: str) -> bool:
        return any(path.scope == "global" and path.name in names for path in self.paths)


_OF_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"
_Token = Path | dis.Instruction


def _is_constant(token: _Token) -> bool:
    return not isinstance(token, Path) and token.opname in ("LOAD_CONST", "LOAD_SMALL_INT")


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, bool]]:
    """Each, with whether a jump leads to it."""
    is_target = False
    for instruction in dis.get_instructions(code):
        is_target |= instruction.is_jump_target
        if instruction.opname != "EXTENDED_ARG":
            yield instruction, is_target
            is_target = False


def _tokens(code: CodeType, known: frozenset[str]) -> list[_Token]:
    """The instructions, with each run of them that makes up a path replaced by that."""
    tokens: list[_Token] = []
    straight = 0  # How many of the last tokens always run one after another.
    for instruction, is_target in _instructions(code):
        op, name = instruction.opname, instruction.argval
        straight = 0 if is_target else straight
        before, last = [None, None, *tokens[len(tokens) - min(straight, 2) :]][-2:]
        subscripts = op == "BINARY_SUBSCR" or (op == "BINARY_OP" and instruction.argrepr == "[]")
        if op in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(last, Path):
            last.steps.append((getattr, name))
            continue
        if subscripts and isinstance(before, Path) and last is not None and _is_constant(last):
            assert not isinstance(last, Path)
            before.steps.append((operator.getitem, last.argval))
            tokens.pop()
            straight -= 1
            continue
        if op in ("LOAD_GLOBAL", "LOAD_NAME"):
            tokens.append(Path("global", name))
        elif op.startswith(("LOAD_FAST", "LOAD_DEREF")) and name in known:
            tokens.append(Path("local", name))
        else:
            if "LOAD_FAST" in op and isinstance(name, tuple):  # It loads two variables.
                tokens += [Path("local", one) for one in name if one in known]
            tokens.append(instruction)
        straight += 1
    return tokens


def _note_identity_test(found: Reads, left: _Token, right: _Token) -> None:
    constants = [x.argval for x in (left, right) if not isinstance(x, Path) and _is_constant(x)]
    found.tests_flags |= any(isinstance(value, bool) for value in constants)
    is_one_token = isinstance(right, Path) or right.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    for operand in (left, right) if is_one_token and not constants else ():
        if isinstance(operand, Path):
            operand.is_compared = True


def _scan(code: CodeType, known: frozenset[str], found: Reads) -> None:
    tokens = _tokens(code, known)
    for place, token in enumerate(tokens):
        if isinstance(token, Path):
            found.paths.append(token)
        elif token.opname in _OF_ATTRIBUTES:
            found.attributes.add(token.argval)
        elif token.opname == "IMPORT_NAME":
            dots = getattr(tokens[place - 2], "argval", 0)
            found.imports.add((token.argval, dots if isinstance(dots, int) else 0))
        elif token.opname == "STORE_GLOBAL":
            found.written_globals.add(token.argval)
            found.paths.append(Path("global", token.argval))
        elif token.opname == "MATCH_CLASS" and isinstance(kind := tokens[place - 2], Path):
            kind.is_pattern = True
        elif token.opname == "IS_OP":
            _note_identity_test(found, *tokens[place - 2 : place])
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            _scan(inner, known.intersection(inner.co_freevars), found)


def _assigned(code: CodeType) -> set[str]:
    names: set[str] = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")):
            name = instruction.argval
            names.update(name if isinstance(name, tuple) else [name])
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return names.union(*map(_assigned, inner))


@lru_cache(1024)
def reads_of(code: CodeType, arguments: tuple[str, ...] = ()) -> Reads:
    """Paths start at globals, at variables of its closure, and at these arguments."""
    known = frozenset((*code.co_freevars, *arguments))
    rebound = known & _assigned(code) if known else known
    found = Reads([Path("local", name) for name in sorted(rebound)])
    _scan(code, known - rebound, found)
    return found
