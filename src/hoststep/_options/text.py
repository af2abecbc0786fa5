"""Reads options that a config file or a command line gives as text."""

import ast
import math
from typing import Any

_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}


def _literal(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() | None as value):
            return value
        case ast.Name(word) if word.lower() in _WORDS:
            return _WORDS[word.lower()]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _literal(operand) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(_literal, items))
    raise ValueError


def has_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_text, value))
    return isinstance(value, str)


def from_text(value: Any) -> Any:
    """The number, flag, None or tuple that text spells. Any other text stays as it is."""
    if isinstance(value, list | tuple):
        return tuple(map(from_text, value))
    if not isinstance(value, str):
        return value
    try:
        return _literal(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError):
        return value
