"""Values as people type them: Python and JSON literals, and numbers whose digits are grouped in thousands."""

import ast
import contextlib
import json
import re
from collections.abc import Iterable
from typing import Self

_NOT_FINITE = ("nan", "inf", "infinity")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'’\s]\d{3})+")


class MaybeGrouped(float):
    """A TOML number such as 100.000, which is a hundred to some and a hundred thousand to others."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def toml_float(text: str) -> float:
    """Parse a float in a TOML file, keeping its text if the point might be a thousands separator."""
    return MaybeGrouped(text) if _GROUPED.fullmatch(text) else float(text)


def with_plain_floats(value: object) -> object:
    """`value` with each `MaybeGrouped` in it made a plain float, as the user's code should get it."""
    if type(value) is dict:
        return {name: with_plain_floats(item) for name, item in value.items()}
    if type(value) is list:
        return list(map(with_plain_floats, value))
    return float(value) if isinstance(value, MaybeGrouped) else value


def as_typed(value: object) -> object:
    """`value` as the user wrote it."""
    return value.text if isinstance(value, MaybeGrouped) else value


def refuse_grouped(value: object) -> None:
    """Raise a `ValueError` for a count that seems to have thousands separators."""
    if isinstance(text := as_typed(value), str) and _GROUPED.fullmatch(text := text.strip()):
        plain = int(re.sub(r"[^\d-]", "", text))
        raise ValueError(f"a number takes no thousands separator but _. If {text} means {plain}, write {plain:_}")


def refuse_grouped_list(text: str) -> None:
    """As `refuse_grouped`, for a list. 64,128 is two numbers, but nobody writes the numbers 1 and 24 as 1,024."""
    if ",0" in text:
        refuse_grouped(text)


def python_literal(text: str) -> object:
    """As `ast.literal_eval`, with the names that Python prints for numbers that are not finite."""

    class NotFinite(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return ast.Constant(float(node.id)) if node.id.lower() in _NOT_FINITE else node

    return ast.literal_eval(NotFinite().visit(ast.parse(text.strip(), mode="eval")))


def parse_pairs(items: Iterable[object]) -> dict[str, object]:
    """A table from JSON objects and `name=value` items. A value that is not a literal is text."""
    table: dict[str, object] = {}
    for item in map(str, items):
        if item.lstrip().startswith("{"):
            table |= json.loads(item)
            continue
        name, equals, text = item.partition("=")
        if not equals or not name.strip().isidentifier():
            raise ValueError("write name=value, or a JSON object")
        refuse_grouped_list(text)
        table[name.strip()] = _literal(text)
    return table


def _literal(text: str) -> object:
    for parse in (json.loads, python_literal):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text
