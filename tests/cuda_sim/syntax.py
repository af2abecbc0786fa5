"""Reads PTX text into kernels, each a list of statements."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.cuda_sim.errors import Unsupported

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEADER = re.compile(r"\s*\.version (\d+)\.(\d+)\s+\.target sm_(\d+)\s+\.address_size 64\s")
_ENTRY = re.compile(
    r"(?:\.visible\s+)?\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)\{(.*?)^\}", re.S | re.M
)
_VARIABLE = re.compile(
    r"(?:\.visible |\.weak )?(?P<extern>\.extern )?\.(?P<space>param|shared|local)"
    r"(?: \.align (?P<align>\d+))? \.[busf](?P<bits>\d+)(?: \.ptr(?: \.global)? \.align \d+)?"
    r" (?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?"
)
_REGISTERS = re.compile(r"\.reg \.(?:pred|[busf](\d+)) (%?\w+)(?:<(\d+)>)?")
_LABEL = re.compile(r"\s*([\w$]+):")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_BOUND = re.compile(r"\.(\w+)([\d,\s]*)")


class Variable(NamedTuple):
    space: str
    name: str
    size: int | None
    """None for shared memory whose size the launch gives."""
    alignment: int


class Statement(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    text: str


@dataclass
class Entry:
    name: str
    variables: list[Variable]
    bounds: dict[str, tuple[int, ...]]
    """Such as reqntid and maxntid."""
    body: list[Statement | str] = field(default_factory=list)
    """A string is a label."""
    register_bits: dict[str, int] = field(default_factory=dict)


class Module(NamedTuple):
    version: tuple[int, int]
    target: int
    entries: list[Entry]


def parse(text):
    text = _COMMENT.sub("", text)
    if not (header := _HEADER.match(text)):
        raise Unsupported("PTX must begin with .version, .target and .address_size 64")
    text = text[header.end() :]
    shared = [_variable(part) for part in _ENTRY.sub("", text).split(";") if part.strip()]
    entries = [_entry(*match.groups(), shared) for match in _ENTRY.finditer(text)]
    return Module((int(header[1]), int(header[2])), int(header[3]), entries)


def _variable(text):
    if not (match := _VARIABLE.fullmatch(" ".join(text.split()))):
        raise Unsupported(f"unknown declaration: {text.strip()[:200]}")
    width = int(match["bits"]) // 8
    size = None if match["extern"] else width * int(match["count"] or 1)
    return Variable(match["space"], match["name"], size, int(match["align"] or width))


def _entry(name, parameters, directives, body, shared):
    variables = [_variable(part) for part in parameters.split(",") if part.strip()]
    variables += [variable for variable in shared if variable.name in body]
    bounds = {
        kind: tuple(map(int, re.findall(r"\d+", sizes)))
        for kind, sizes in _BOUND.findall(directives)
    }
    if unknown := bounds.keys() - {"reqntid", "maxntid", "minnctapersm", "maxnreg"}:
        raise Unsupported(f"unknown directives: {unknown}")
    entry = Entry(name, variables, bounds)
    for part in body.split(";"):
        part = part.lstrip("{} \t\n")  # LLVM opens a scope only to declare a temporary.
        while label := _LABEL.match(part):
            entry.body.append(label[1])
            part = part[label.end() :].lstrip("{} \t\n")
        if text := " ".join(part.split()):
            _add(entry, text)
    return entry


def _add(entry, text):
    if registers := _REGISTERS.fullmatch(text):
        bits, name, count = registers.groups()
        names = [f"{name}{index}" for index in range(int(count))] if count else [name]
        entry.register_bits |= dict.fromkeys(names, int(bits or 1))
    elif text.startswith("."):
        if not text.startswith(".pragma "):
            entry.variables.append(_variable(text))
    else:
        guard, rest = text[1:].split(" ", 1) if text.startswith("@") else (None, text)
        opcode, _, operands = rest.partition(" ")
        entry.body.append(Statement(opcode, _OPERAND.findall(operands), guard, text))
