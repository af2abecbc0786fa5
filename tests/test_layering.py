"""Imports point only down the list of rooms in docs/architecture.md."""

import ast
from pathlib import Path

import pytest

import hoststep

PACKAGE = Path(hoststep.__file__).parent
ROOMS = [
    "_cli",
    "deepspeed",
    "distributed",
    "_optimizers",
    "_optim",
    "_step",
    "_state",
    "_probe",
    "_options",
    "_placement",
    "_kernels",
    "_backends",
    "_formats",
    "_ir",
]
# Kernels and back ends vary independently, and a back end knows of no format.
STRANGERS = {"_backends": {"_formats"}, "_kernels": {"_backends"}}
ONLY_IMPORTERS = {"llvmlite": "_backends", "dpctl": "_backends", "rich": "_cli", "numpy": None}


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names)


def violations(room, source):
    allowed = set(ROOMS[ROOMS.index(room) :]) - STRANGERS.get(room, set())
    for name in imported_names(source):
        top, _, rest = name.partition(".")
        inward = top == "hoststep" and rest.partition(".")[0] not in allowed
        # The command line is a user of the public names.
        public = room == "_cli" and not rest.startswith("_")
        if not top or (inward and not public) or ONLY_IMPORTERS.get(top, room) != room:
            yield name


def test_every_package_is_a_room():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(ROOMS)


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_imports_only_what_is_below_it(room):
    found = {
        f"{path.name}: {name}"
        for path in (PACKAGE / room).rglob("*.py")
        for name in violations(room, path.read_text(encoding="utf-8"))
    }
    assert not found


@pytest.mark.parametrize(
    ("room", "source"),
    [
        ("_placement", "from hoststep._probe.slot import Slot"),
        ("_placement", "def late():\n    from hoststep import _step"),
        ("_placement", "from .._step import slot"),
        ("_step", "from hoststep._optimizers.adam import Adam"),
        ("_step", "import hoststep"),
        ("_step", "import llvmlite.binding"),
        ("_backends", "from hoststep._formats import Nearest"),
    ],
)
def test_the_check_sees_a_wrong_import(room, source):
    assert list(violations(room, source))


@pytest.mark.parametrize("room", ["deepspeed", "distributed"])
def test_public_packages_keep_their_internals_under_underscores(room):
    public = {path.stem for path in (PACKAGE / room).glob("[!_]*.py")}
    assert public <= set(__import__(f"hoststep.{room}", fromlist=["__all__"]).__all__)
