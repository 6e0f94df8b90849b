"""Gymnasium spaces as a flat list of named arrays, which is how the rest of the library sees them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from upswing.core.leaves import Leaf, Place, Role, ShapeError, read_leaves
from upswing.core.types import Table

Arrays = dict[str, Any]
"""A value of a space, or a batch of them: one array per leaf, by the leaf's name."""

MASK, MEMORY, STATE = "/mask", "/memory", "/state"
"""Keys stored beside an observation's leaves: the action mask, the recurrent state, and a multi-agent `state()`."""
MASK_KEY = "action_mask"
"""The key under which envs give the action mask, in an observation or in `info`."""


@dataclass(frozen=True)
class Layout:
    """A space as a flat list of leaves, with Dict keys in sorted order. It converts values to and from `Arrays`."""

    leaves: tuple[Leaf, ...]

    @classmethod
    def of(cls, space: object, role: Role, keys: Sequence[str] = ()) -> "Layout":
        """The layout of `space`, or of the parts that `keys` name (`a.b` for a nested key)."""
        return cls(read_leaves(space, role, keys))

    def without(self, other: "Layout") -> "Layout":
        return Layout(tuple(leaf for leaf in self.leaves if leaf not in other.leaves))

    def zeros(self, *batch: int) -> Arrays:
        return {leaf.name: np.zeros((*batch, *leaf.shape), leaf.working_dtype) for leaf in self.leaves}

    def write(self, value: object, into: Arrays, row: int) -> None:
        """Copy one nested observation into a row of a batch."""
        for leaf in self.leaves:
            array = leaf.pick(value)
            # A bare number for a Box of shape (1,), or the reverse, is common and means only one thing.
            if array.shape != leaf.shape:
                if not array.size == leaf.size == 1:
                    raise ShapeError(f"'{leaf.name}' has shape {array.shape}, but its space has shape {leaf.shape}")
                array = array.reshape(leaf.shape)
            into[leaf.name][row] = array

    def split(self, values: object, count: int) -> Arrays:
        """Copy a nested batch of `count` observations, as a vector env gives it, into one array per leaf."""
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

    def rows(self, arrays: Arrays) -> Sequence[Any]:
        """`join_row` of each row. A plain array is its own rows."""
        first = self.leaves[0]
        if not first.path and (first.discrete or first.shape):
            return arrays[first.name]
        return [self.join_row(arrays, row) for row in range(len(arrays[first.name]))]

    def in_own_types(self, actions: Arrays) -> Arrays:
        """Writable NumPy copies of a batch of actions, each in its space's dtype."""
        arrays = {}
        for leaf, dtype in self._own_types:
            array: np.ndarray = np.array(actions[leaf.name], dtype)
            if leaf.dtype == "float64":
                # A range can be too narrow to hold any float32.
                array = array.clip(np.reshape(leaf.low, leaf.shape), np.reshape(leaf.high, leaf.shape))
            arrays[leaf.name] = array
        return arrays

    @cached_property
    def _own_types(self) -> list[tuple[Leaf, type]]:
        return [(leaf, np.dtype(leaf.dtype).type) for leaf in self.leaves]

    def find_fault(self, arrays: Arrays) -> tuple[tuple[int, ...], str] | None:
        """The batch index and a description of the first value that is not finite or not in its discrete space."""
        for leaf in self.leaves:
            array = np.asarray(arrays[leaf.name])
            if leaf.discrete:
                good = (array >= np.reshape(leaf.low, leaf.shape)) & (array <= np.reshape(leaf.high, leaf.shape))
            elif array.dtype.kind != "f" or math.isfinite(np.vdot(array, array)):
                continue
            else:
                good = np.isfinite(array)
            if np.count_nonzero(good) < good.size:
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
        """The number of options of all discrete elements together, which is the length of an action mask."""
        return sum(self.choices)

    def read_mask(self, mask: Any, rows: int | None = None) -> np.ndarray:
        """A mask over these actions as one flat row, or as `rows` of them. It may come as one array per choice."""
        wanted = f"It needs {self.options} entries, each true or false: the options of each choice, side by side"
        mask = [mask[key] for key in sorted(mask)] if isinstance(mask, dict) else mask
        try:
            shapes = [np.shape(part)[-1:] for part in mask] if isinstance(mask, tuple | list) else None
            by_choice = shapes is not None and shapes == [(count,) for count in self.choices]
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

    def columns(self, role: Role) -> list[str]:
        """A name for each element, as in a record or a log: `action`, `observation[2]` or `observation.level`."""
        return [f"{role}.{name}" if leaf.path else name for leaf in self.leaves for name in leaf.element_names]

    def to_json(self) -> list[Table]:
        return [asdict(leaf) for leaf in self.leaves]

    @classmethod
    def from_json(cls, leaves: list[Table]) -> "Layout":
        frozen = [{key: tuple(v) if isinstance(v, list) else v for key, v in leaf.items()} for leaf in leaves]
        return cls(tuple(Leaf(**fields) for fields in frozen))  # type: ignore[arg-type]

    def __str__(self) -> str:
        return ", ".join(
            f"{leaf.name} {'discrete' if leaf.discrete else 'box'}{list(leaf.choices if leaf.discrete else leaf.shape)}"
            for leaf in self.leaves
        )


@cache
def action_inputs(actions: Layout, name: str) -> Layout:
    """The leaves that hold an action as an input called `name`. Their paths start with "/name", like no env's."""
    leaves = []
    for leaf in actions.leaves:
        leaf = replace(leaf, name=f"{name}.{leaf.name}" if leaf.path else name, path=(f"/{name}", *leaf.path))
        leaves.append(leaf if leaf.discrete else replace(leaf, dtype="float32", low=(), high=()))
    return Layout(tuple(leaves))


def centred(view: Arrays, origins: Arrays) -> Arrays:
    """The view, with each leaf that has an origin made float32 after that is subtracted."""
    result = dict(view)
    for name, origin in origins.items():
        # A JAX array would round a NumPy one that it is subtracted from.
        on_host = isinstance(view[name], np.ndarray)
        result[name] = (view[name] - (np.asarray(origin) if on_host else origin)).astype(np.float32)
    return result


def _nest(items: list[tuple[Place, object]]) -> object:
    if not items[0][0]:
        return items[0][1]
    groups: dict[str | int, list[tuple[Place, object]]] = {}
    for path, array in items:
        groups.setdefault(path[0], []).append((path[1:], array))
    nested = {key: _nest(group) for key, group in groups.items()}
    if isinstance(items[0][0][0], str):
        return nested
    # A part of a Tuple that the layout leaves out keeps its place.
    return tuple(nested.get(index) for index in range(int(items[-1][0][0]) + 1))
