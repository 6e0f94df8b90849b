"""A function of one row, as a list of NumPy calls that take a whole batch. It needs no JAX, so a worker can run it.

Every value has one more leading axis than it had in the function: the batch, or a length of 1 if all rows share it.
No call mixes the rows, and each row has a matrix product of its own. So a row's result is the same, to the last bit,
whichever rows are beside it.
"""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from upswing.core.spaces import Arrays

Values = list[Any]
"""Every array of a program, by its slot."""
_NEUTRAL: dict[object, int] = {np.add: 0, np.multiply: 1}


class Operation(NamedTuple):
    function: Callable[..., np.ndarray]
    pick: Callable[[Values], Sequence[np.ndarray]]
    """Gives the arguments."""
    result: int

    @classmethod
    def of(cls, function: Callable[..., np.ndarray], slots: Sequence[int], result: int) -> "Operation":
        return cls(
            function, itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1)), result
        )


@dataclass(frozen=True)
class NumpyProgram:
    values: Values
    """The arrays that all rows share, and None in the other slots."""
    inputs: dict[str, tuple[int, np.dtype]]
    operations: list[Operation]
    outputs: dict[str, int]
    repeated: frozenset[int]
    """The shared arrays to repeat for each row, since NumPy takes twice as long to broadcast them."""
    _workspaces: dict[int, "_Workspace"] = field(default_factory=dict)

    def __call__(self, inputs: Arrays, /) -> Arrays:
        if (rows := len(next(iter(inputs.values())))) not in self._workspaces:
            self._workspaces[rows] = _Workspace(self, inputs, rows)
        workspace = self._workspaces[rows]
        return workspace.quietly(workspace.fill, inputs)

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling would part a workspace's views from their arrays.
        return NumpyProgram, (self.values, self.inputs, self.operations, self.outputs, self.repeated)


class _Workspace:
    """A program's arrays for one number of rows. Filling them again is a third quicker than making new ones."""

    def __init__(self, program: NumpyProgram, example: Arrays, rows: int) -> None:
        # NumPy is slower with a dtype that has been through a pickle, so each is looked up again by its type.
        values: Values = [None if x is None else x.view(x.dtype.type) for x in program.values]
        values = [x.repeat(rows, 0) if slot in program.repeated else x for slot, x in enumerate(values)]
        for name, (slot, dtype) in program.inputs.items():
            values[slot] = np.zeros((rows, 1, *example[name].shape[1:]), dtype.type)
        # This does for every call what `np.errstate` would do for one, at less cost.
        self.quietly = contextvars.copy_context().run
        self.quietly(np.seterr, "ignore")
        self._calls: list[tuple[Callable[..., object], object, object, np.ndarray]] = []
        for operation in program.operations:
            self.quietly(self._add, operation, values, operation.pick(program.values))
        self._inputs = [(name, values[slot][:, 0]) for name, (slot, _) in program.inputs.items()]
        self._outputs = [(name, values[slot][:, 0]) for name, slot in program.outputs.items()]

    def _add(self, operation: Operation, values: Values, shared: Sequence[np.ndarray | None]) -> None:
        """Make the operation's result, and note the call that fills it again.

        A view needs none, so whether a function gives one must not depend on the data.
        """
        function, arguments = operation.function, operation.pick(values)
        out = values[operation.result] = function(*arguments)
        if function in _NEUTRAL:
            # Adding shared zeros, or multiplying by shared ones, leaves the other argument as it is.
            for own, other in zip(arguments, reversed(shared), strict=True):
                if other is not None and own.shape == out.shape and (other == _NEUTRAL[function]).all():
                    values[operation.result] = own
                    return
        if isinstance(function, np.ufunc):
            self._calls.append((function, arguments[0], arguments[1] if function.nin == 2 else None, out))
        elif not np.may_share_memory(arguments[0], out):
            self._calls.append((_call_into, function, arguments, out))

    def fill(self, inputs: Arrays) -> Arrays:
        for name, array in self._inputs:
            array[...] = inputs[name]
        for function, first, second, out in self._calls:
            if second is None:
                function(first, out=out)
            else:
                function(first, second, out=out)
        outputs = {}
        for name, array in self._outputs:
            outputs[name] = array.copy()
        return outputs


def _call_into(function: Callable[..., np.ndarray], arguments: Sequence[np.ndarray], out: np.ndarray) -> None:
    out[...] = function(*arguments)


# As in JAX, an overflow or a NaN is only a value.
@np.errstate(all="ignore")
def run(operations: list[Operation], values: Values) -> None:
    for function, pick, result in operations:
        values[result] = function(*pick(values))


def unless_zero(*arguments: np.ndarray, slots: list[int], operations: list[Operation]) -> np.ndarray:
    """Run operations on the arguments in `slots`, unless the first is all zeros. They would then give zeros too."""
    if not np.count_nonzero(arguments[0]):
        return arguments[0].copy()
    values = [*map(dict(zip(slots, arguments, strict=True)).get, range(operations[-1].result + 1))]
    run(operations, values)
    return np.asarray(values[-1])


def reciprocal_root(x: np.ndarray) -> np.ndarray:
    return np.reciprocal(np.sqrt(x))


def logistic(x: np.ndarray) -> np.ndarray:
    return np.reciprocal(1 + np.exp(-x))


def to_integer(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As in XLA, a value out of range becomes the nearest integer. NumPy's would wrap around."""
    return x.astype(np.float64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def select(which: np.ndarray, if_false: np.ndarray, if_true: np.ndarray) -> np.ndarray:
    return np.where(which, if_true, if_false)


def broadcast(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    result = np.empty((len(x), *shape), x.dtype)
    result[...] = x
    return result


def transpose(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """A copy, since the order of a sum depends on how its terms lie in memory."""
    return np.ascontiguousarray(x.transpose(axes))


def concatenate(*parts: np.ndarray, axis: int) -> np.ndarray:
    rows = max(map(len, parts))
    return np.concatenate([part if len(part) == rows else part.repeat(rows, axis=0) for part in parts], axis)


def take(x: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    return x.take(indices.ravel(), axis, mode="clip")
