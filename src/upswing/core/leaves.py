"""Leaves, the single arrays that a Gymnasium space is made of, and reading a space as a list of them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from upswing.core.errors import EnvError, MissingKeyError, nearest

Role = Literal["observation", "action"]
Place = tuple[str | int, ...]
"""The Dict keys and Tuple indices that lead to a leaf."""

# Envs write "no bound" as the largest float or integer about as often as they write it as infinity.
_UNBOUNDED_FLOAT, _UNBOUNDED_INTEGER = 1e30, 2**31 - 128
_EXACT_IN_FLOAT32 = 2**24


class ShapeError(EnvError):
    """A value that does not have the form of its space."""


@dataclass(frozen=True)
class Leaf:
    """One array of a space. A discrete element takes the integers from its `low` to its `high`."""

    name: str
    path: Place
    discrete: bool
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def signature(self) -> tuple[object, ...]:
        """What must agree between a policy's leaf and an env's. The dtype need not."""
        return self.path, self.discrete, self.shape, self.low, self.high

    @property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @property
    def unbounded_from(self) -> float:
        """The magnitude from which a bound of this leaf means that there is no bound."""
        return _UNBOUNDED_INTEGER if self.is_integer else min(_UNBOUNDED_FLOAT, float(np.finfo(self.dtype).max))

    @property
    def element_names(self) -> list[str]:
        if self.size == 1:
            return [self.name]
        return [f"{self.name}[{', '.join(map(str, index))}]" for index in np.ndindex(self.shape)]

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of options of each element of a discrete leaf."""
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @cached_property
    def working_dtype(self) -> np.dtype:
        """The dtype in which observations are kept. It is float64 if the space needs that, unless it is an image."""
        if self.discrete or self.dtype in ("uint8", "bool"):
            return np.dtype("int32" if self.discrete else "uint8")
        return np.dtype("float32" if np.can_cast(self.dtype, "float32") or len(self.shape) > 2 else "float64")

    def find(self, value: Any) -> Any:
        """This leaf's part of a nested value."""
        try:
            for key in self.path:
                value = value[key]
        except (KeyError, IndexError, TypeError):
            raise ShapeError(f"'{self.name}' is missing from the observation") from None
        return value

    def pick(self, value: object) -> np.ndarray:
        """This leaf's part of a nested value, as numbers. It may share memory with the value."""
        value = self.find(value)
        if type(value) is np.ndarray and value.dtype == self.working_dtype:
            return value
        try:
            array = np.asarray(value)
            if array.dtype == object:
                # A pandas row with a bool among its numbers, for one.
                array = np.array(array.tolist())
        except ValueError:
            raise ShapeError(f"'{self.name}' is ragged, not an array of shape {self.shape}") from None
        if array.dtype.kind not in "fiub":
            raise ShapeError(f"'{self.name}' is not an array of numbers: {value!r:.60}")
        if self.discrete and array.dtype.kind == "f" and (array != np.round(array)).any():
            raise ShapeError(f"'{self.name}' is discrete, but holds {value!r:.60}")
        if self.working_dtype == np.uint8 and array.dtype not in (np.uint8, bool):
            # These are kept as bytes, which would hide a NaN, a fraction or an overflow.
            lost = array != np.clip(np.round(array.astype(float)), 0, 255)
            if lost.any():
                raise ShapeError(f"'{self.name}' holds {array[lost][0]}, but its space is {self.dtype}")
        return array


def read_leaves(space: object, role: Role, keys: Sequence[str]) -> tuple[Leaf, ...]:
    """The leaves of `space` or, if there are `keys`, of the parts that they name. An unsupported space is an error."""
    found = list(_walk(space, (), role))
    parts = {_name(path, role): (path, part) for path, part in found}
    if len(parts) < len(found):
        raise EnvError(f"Two parts of the {role} space have the same dotted name. Rename the key with a dot in it.")
    for key in keys:
        if not any(_covers(key, name) for name in parts):
            error = MissingKeyError(f"The observation has no key '{key}'. {nearest(key, parts)}")
            error.key = key
            raise error
    chosen = (name for name in parts if not keys or any(_covers(key, name) for key in keys))
    return tuple(_leaf(*parts[name], role) for name in chosen)


def _name(path: Place, role: Role) -> str:
    return ".".join(map(str, path)) or role


def _covers(key: str, name: str) -> bool:
    return name == key or name.startswith(key + ".")


def _walk(space: object, path: Place, role: Role) -> Iterator[tuple[Place, object]]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict) and space.spaces:
        if not all(isinstance(key, str) for key in space.spaces):
            raise EnvError(f"The {role} space has a Dict with keys {list(space.spaces)}. Use strings as keys.")
        for key in sorted(space.spaces):
            yield from _walk(space[key], (*path, key), role)
    elif isinstance(space, spaces.Tuple) and space.spaces:
        for index, part in enumerate(space.spaces):
            yield from _walk(part, (*path, index), role)
    else:
        yield path, space


def _leaf(path: Place, space: object, role: Role) -> Leaf:
    from gymnasium import spaces

    low: ArrayLike
    high: ArrayLike
    if isinstance(space, spaces.Box):
        # Observations are normalised by their statistics, so only an action needs its bounds.
        low, high = (space.low.astype(float), space.high.astype(float)) if role == "action" else ((), ())
    elif isinstance(space, spaces.Discrete):
        low, high = space.start, int(space.start) + int(space.n) - 1
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start.astype(int) + space.nvec.astype(int) - 1
    elif isinstance(space, spaces.MultiBinary):
        low, high = np.zeros(space.shape, int), np.ones(space.shape, int)
    else:
        raise EnvError(_unsupported(path, space, role))
    shape, discrete = tuple(int(n) for n in space.shape or ()), not isinstance(space, spaces.Box)
    if 0 in shape:
        raise EnvError(_unsupported(path, space, role))
    bounds = (tuple(np.ravel(bound).tolist()) for bound in (low, high))
    leaf = Leaf(_name(path, role), path, discrete, shape, np.dtype(space.dtype).name, *bounds)
    reach = _EXACT_IN_FLOAT32 if leaf.is_integer and not discrete else leaf.unbounded_from
    if any(low > reach or high < -reach for low, high in zip(leaf.low, leaf.high, strict=True)):
        raise EnvError(
            f"'{leaf.name}' in the {role} space has a range wholly beyond ±{reach:.3g}, which 32-bit numbers cannot "
            "follow. Move the range to zero, and apply the offset inside the env."
        )
    return leaf


def _unsupported(path: Place, space: object, role: Role) -> str:
    where = f"'{_name(path, role)}' in the {role} space" if path else f"The {role} space"
    fix = " Choose the other keys with the setting observation_keys." if path and role == "observation" else ""
    return (
        f"{where} is a {type(space).__module__.partition('.')[0]} {type(space).__name__}, which is not supported. "
        f"Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, with at least one element.{fix}"
    )
