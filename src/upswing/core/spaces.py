"""Gymnasium spaces as a flat list of named arrays, which is how the rest of the library sees them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from upswing.core.errors import EnvError, SettingError, nearest

Arrays = dict[str, Any]
"""A value of a space, or a batch of them: one array per leaf, by the leaf's name."""

MASK, MEMORY, STATE = "/mask", "/memory", "/state"
"""Keys that travel beside an observation's leaves: the legal options, a GRU's state, and a multi-agent `state()`."""
MASK_KEY = "action_mask"
"""What envs call the mask, in an observation or in `info`."""

Role = Literal["observation", "action"]
Place = tuple[str | int, ...]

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
    def signature(self) -> tuple[Any, ...]:
        """What must agree between a policy and an env. The dtype need not."""
        return self.path, self.discrete, self.shape, self.low, self.high

    @property
    def is_integer(self) -> bool:
        return np.dtype(self.dtype).kind != "f"

    @property
    def unbounded_from(self) -> float:
        """The size from which a bound of this leaf stands for no bound."""
        return _UNBOUNDED_INTEGER if self.is_integer else min(_UNBOUNDED_FLOAT, float(np.finfo(self.dtype).max))

    @property
    def element_names(self) -> list[str]:
        if self.size == 1:
            return [self.name]
        return [f"{self.name}[{', '.join(map(str, index))}]" for index in np.ndindex(self.shape)]

    @cached_property
    def choices(self) -> tuple[int, ...]:
        return tuple(int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True))

    @cached_property
    def working_dtype(self) -> np.dtype:
        """The type in which observations of this leaf are kept. Readings keep their digits, and images need none."""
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

    def pick(self, value: Any) -> np.ndarray:
        """This leaf's part of a nested value, as numbers. It may share memory with the value."""
        value = self.find(value)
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


@dataclass(frozen=True)
class Layout:
    """The leaves of a space, with Dict keys in sorted order."""

    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, space: Any, role: Role, keys: Sequence[str] = ()) -> "Layout":
        """The layout of `space`, or of the parts that `keys` name (`a.b` for a nested key)."""
        parts = list(_walk(space, (), role))
        names = [_name(path, role) for path, _ in parts]
        if len(set(names)) < len(names):
            raise EnvError(f"Two parts of the {role} space have the same dotted name. Rename the key with a dot in it.")
        for key in keys:
            if not any(_covers(key, name) for name in names):
                raise SettingError(f"The observation has no key '{key}'. {nearest(key, names)}")
        chosen = [
            part for part, name in zip(parts, names, strict=True) if not keys or any(_covers(k, name) for k in keys)
        ]
        return cls(tuple(_leaf(path, part, role) for path, part in chosen))

    def without(self, other: "Layout") -> "Layout":
        return Layout(tuple(leaf for leaf in self.leaves if leaf not in other.leaves))

    def zeros(self, *batch: int) -> Arrays:
        return {leaf.name: np.zeros((*batch, *leaf.shape), leaf.working_dtype) for leaf in self.leaves}

    def write(self, value: Any, into: Arrays, row: int) -> None:
        """Copy one nested observation into a row of a batch."""
        for leaf in self.leaves:
            array = leaf.pick(value)
            # A bare number for a Box of shape (1,), or the reverse, is common and means only one thing.
            if array.shape != leaf.shape:
                if not array.size == leaf.size == 1:
                    raise ShapeError(f"'{leaf.name}' has shape {array.shape}, but its space has shape {leaf.shape}")
                array = array.reshape(leaf.shape)
            into[leaf.name][row] = array

    def split(self, values: Any, count: int) -> Arrays:
        """Copy a nested batch of `count` observations, in the form that vector envs give."""
        arrays = {}
        for leaf in self.leaves:
            array, shape = leaf.pick(values), (count, *leaf.shape)
            if array.shape != shape and not (leaf.size == 1 and array.shape == (count,)):
                raise ShapeError(f"'{leaf.name}' has shape {array.shape}, but a batch of {count} has shape {shape}")
            arrays[leaf.name] = array.reshape(shape).astype(leaf.working_dtype)
        return arrays

    def join(self, arrays: Arrays) -> Any:
        """The nested value, of dicts and tuples, that the arrays stand for."""
        if not self.leaves[0].path:
            return arrays[self.leaves[0].name]
        return _nest([(leaf.path, arrays[leaf.name]) for leaf in self.leaves])

    def join_row(self, arrays: Arrays, row: int) -> Any:
        """One value of a batch, as its space's `sample` gives it: a scalar for Discrete, an array otherwise."""
        return self.join({x.name: arrays[x.name][row if x.discrete else (row, ...)] for x in self.leaves})

    def find_fault(self, arrays: Arrays) -> tuple[tuple[int, ...], str] | None:
        """The batch index and a description of the first value that no network should be given."""
        for leaf in self.leaves:
            array = np.asarray(arrays[leaf.name])
            if leaf.discrete:
                good = (array >= np.reshape(leaf.low, leaf.shape)) & (array <= np.reshape(leaf.high, leaf.shape))
            else:
                good = np.isfinite(array)
            if not good.all():
                index = tuple(np.argwhere(~good)[0].tolist())
                problem = ", which is outside its discrete space" if leaf.discrete else ""
                return index[: array.ndim - len(leaf.shape)], f"'{leaf.name}' holds {array[index]}{problem}"
        return None

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of options of each discrete element."""
        return tuple(count for leaf in self.leaves if leaf.discrete for count in leaf.choices)

    @property
    def options(self) -> int:
        return sum(self.choices)

    def read_mask(self, mask: Any, rows: int | None = None) -> np.ndarray:
        """A mask over these actions as one flat row, or as `rows` of them. It may come as one array per choice."""
        wanted = f"It needs {self.options} entries, each true or false: the options of each choice, side by side"
        mask = [mask[key] for key in sorted(mask)] if isinstance(mask, dict) else mask
        try:
            by_choice = isinstance(mask, tuple | list) and [np.shape(x)[-1:] for x in mask] == [
                (n,) for n in self.choices
            ]
            array = np.concatenate(mask, axis=-1) if by_choice and len(mask) > 1 else np.asarray(mask)
        except ValueError:
            raise ShapeError(f"the mask is ragged. {wanted}") from None
        # Logits of 0 and −∞, or a list of the legal actions, would otherwise pass for the opposite mask.
        if array.dtype != bool and not (array.dtype.kind in "fiu" and ((array == 0) | (array == 1)).all()):
            raise ShapeError(f"the mask is {mask!r:.60}. {wanted}")
        if array.size == self.options:
            return array.reshape(-1).astype(bool)
        if rows is None or array.shape[:1] != (rows,) or array.size != rows * self.options:
            raise ShapeError(f"the mask has shape {array.shape}. {wanted}")
        return array.reshape(rows, -1).astype(bool)

    def allows_any(self, mask: np.ndarray) -> np.ndarray:
        """For each row of masks, whether every choice has a legal option."""
        starts = np.cumsum([0, *self.choices[:-1]])
        return np.asarray(np.logical_or.reduceat(mask, starts, axis=-1).all(axis=-1))

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(leaf) for leaf in self.leaves]

    @classmethod
    def from_json(cls, leaves: list[dict[str, Any]]) -> "Layout":
        frozen = [{key: tuple(v) if isinstance(v, list) else v for key, v in leaf.items()} for leaf in leaves]
        return cls(tuple(Leaf(**fields) for fields in frozen))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return ", ".join(
            f"{leaf.name} {'discrete' if leaf.discrete else 'box'}{list(leaf.choices if leaf.discrete else leaf.shape)}"
            for leaf in self.leaves
        )


def _name(path: Place, role: Role) -> str:
    return ".".join(map(str, path)) or role


def _covers(key: str, name: str) -> bool:
    return name == key or name.startswith(key + ".")


def _walk(space: Any, path: Place, role: Role) -> Iterator[tuple[Place, Any]]:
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


def _leaf(path: Place, space: Any, role: Role) -> Leaf:
    from gymnasium import spaces

    low: Any
    high: Any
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


def _unsupported(path: Place, space: Any, role: Role) -> str:
    where = f"'{_name(path, role)}' in the {role} space" if path else f"The {role} space"
    fix = " Choose the other keys with the setting observation_keys." if path and role == "observation" else ""
    return (
        f"{where} is a {type(space).__module__.partition('.')[0]} {type(space).__name__}, which is not supported. "
        f"Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple, with at least one element.{fix}"
    )


def _nest(items: list[tuple[Place, Any]]) -> Any:
    if not items[0][0]:
        return items[0][1]
    groups: dict[str | int, list[tuple[Place, Any]]] = {}
    for path, array in items:
        groups.setdefault(path[0], []).append((path[1:], array))
    nested: Mapping[str | int, Any] = {key: _nest(group) for key, group in groups.items()}
    if isinstance(items[0][0][0], str):
        return nested
    # A part of a Tuple that the layout leaves out keeps its place.
    return tuple(nested.get(index) for index in range(int(items[-1][0][0]) + 1))
