"""Reading the grid of a sweep, from a table of values or from `NAME=V1,V2` words."""

import contextlib
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from upswing.analysis.sweep import Grid
from upswing.core.errors import SettingError
from upswing.settings.literals import parse_pairs, python_literal, refuse_grouped_list

MOST_POINTS = 400


def parse_grid(sweep: Mapping[str, Iterable[object]] | Sequence[str]) -> Grid:
    words = [sweep] if isinstance(sweep, str) else sweep
    grid: Grid = {}
    for name, given in words.items() if isinstance(words, Mapping) else map(_parse_word, words):
        if name in grid:
            raise SettingError(f"sweep names {name} twice. Give all its values at once, as {name}=V1,V2.")
        if isinstance(given, str) or not isinstance(given, Iterable) or not (values := list(given)):
            raise SettingError(f"sweep needs a list of values for {name}, and got {given!r}.")
        grid[name] = [value.item() if isinstance(value, np.generic) else value for value in values]
        if len(set(map(repr, grid[name]))) < len(values):
            raise SettingError(f"sweep has a value of {name} twice. Commas separate values, and decimals take a point.")
    if (size := math.prod(map(len, grid.values()))) > MOST_POINTS:
        raise SettingError(f"This sweep has {size:,} points, and the most is {MOST_POINTS}. Give fewer values.")
    return grid


def _parse_word(word: str) -> tuple[str, Iterable[object]]:
    name, _, text = (part.strip() for part in str(word).partition("="))
    if not (name.isidentifier() and all(part.strip() for part in text.split(",")[:-1] or [text])):
        raise SettingError(f"sweep takes NAME=V1,V2 with no spaces, such as mass=0.5,1,2, and got '{word}'.")
    try:
        refuse_grouped_list(text)
    except ValueError as error:
        raise SettingError(f"In the sweep of {name}, {error}.") from error
    # A value may be a tuple, with commas of its own.
    with contextlib.suppress(ValueError, SyntaxError):
        if isinstance(values := python_literal(f"[{text}]"), list):
            return name, values
    return name, [parse_pairs([f"{name}={part.strip()}"])[name] for part in text.rstrip(",").split(",")]
