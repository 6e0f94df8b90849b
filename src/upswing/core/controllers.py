"""Controllers: the user's plain Python from an observation to an action, with a separate copy for each env."""

import copy
import functools
import inspect
import logging
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
import numpy as np

from upswing.core import references
from upswing.core.errors import SettingError, UpswingError, describe_exception
from upswing.core.spaces import MASK, MASK_KEY, Arrays, Layout, Leaf, ShapeError, action_inputs

BUILT_IN = references.RANDOM, references.ZERO
"""The controllers that need no code."""
CONTROLLER_INPUT = "controller_action"
"""The name under which a policy that corrects a controller, and its exports, take the controller's action."""
_NO_ARGUMENTS = " Its constructor and its reset() get no arguments. Give them defaults, or name an instance."
_HIDDEN_KEYS = " Beside a policy, it sees only that policy's keys: see observation_keys and critic_keys."


class ControllerError(UpswingError):
    """A controller that raised, or gave something that is no action."""


@dataclass(frozen=True, eq=False)
class Controller:
    """A function, a class with `act`, an instance of one, a reference to any of those, "random" or "zero"."""

    code: object
    may_import: bool = True
    """False if only a policy file names the code, which is then never run."""

    @property
    def name(self) -> str:
        return references.short_name(_unwrapped(self.code))

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.code, str) and self.code in BUILT_IN

    def load(self) -> Any:
        """The code itself, once it is known to have the form of a controller."""
        if not self.may_import or references.is_placeholder(self.code):
            flag = "" if self.may_import else ", or let its file be imported with --allow-code (allow_code=True)"
            raise SettingError(
                f"This policy corrects the controller {self.name}, and cannot act without it. "
                f"Open it with load_policy(path, controller={self.name}){flag}."
            )
        code = references.load(self.code)
        inner = _unwrapped(code)
        if not (hasattr(inner, "act") or (any("__call__" in vars(x) for x in _classes_of(inner)))):
            raise SettingError(
                f"{self.name} is not a controller, which is a function from an observation to an action, or a class "
                "with a method act(observation)."
            )
        return code


class ControllerCopies:
    """One copy of a controller for each lane. Each begins an episode as new: through `reset()`, or by being remade.

    Functions and instances are copied too, because a closure or a global variable may hold an integral.
    """

    def __init__(self, controller: Controller, observations: Layout, actions: Layout, lanes: int) -> None:
        self.name, self._code = controller.name, controller.load()
        self._observations, self._actions, self._warned = observations, actions, False
        self._is_class = inspect.isclass(_unwrapped(self._code))
        self._pickled = None if self._is_class else _pickled_with_globals(self._code)
        if not (self._is_class or self._pickled) and inspect.isfunction(_unwrapped(self._code)):
            problem = f"The controller {self.name} cannot be copied, so all the episodes share any state that it keeps."
            logging.getLogger("upswing").warning(f"{problem} If it keeps any, write it as a class.")
        self.copies: list[Any] = [None] * lanes
        self._unused: list[bytes | None] = [None] * lanes
        self.restart(range(lanes))

    @classmethod
    def begin(
        cls, earlier: Self | None, controller: Controller, observations: Layout, actions: Layout, lanes: int
    ) -> Self:
        """Copies that begin an episode in every lane: the `earlier` ones if there are as many, or else new ones."""
        if earlier is None or len(earlier.copies) != lanes:
            return cls(controller, observations, actions, lanes)
        earlier.restart(range(lanes))
        return earlier

    def restart(self, lanes: Iterable[int]) -> None:
        """Begin an episode in these lanes."""
        for lane in lanes:
            try:
                if self.copies[lane] is None or not (hasattr(self.copies[lane], "reset") or self.is_unchanged(lane)):
                    self._remake(lane)
                if hasattr(self.copies[lane], "reset"):
                    self.copies[lane].reset()
            except Exception as error:
                problem = f"Starting the controller {self.name} failed with {describe_exception(error)}"
                hint = _NO_ARGUMENTS if isinstance(error, TypeError) else ""
                raise ControllerError(f"{problem}.{hint}") from error

    def is_unchanged(self, lane: int) -> bool:
        """Whether a copied function or instance is still as it was made, and so has kept no state."""
        return self._unused[lane] is not None and _pickled(self.copies[lane]) == self._unused[lane]

    def act(self, observation: Arrays, lanes: Iterable[int], earlier: Arrays | None = None) -> Arrays:
        """A batch of legal actions in the env's dtypes. The other lanes keep their `earlier` ones."""
        if earlier is None:
            count = len(self.copies)
            earlier = {x.name: np.tile(np.clip(0, x.low, x.high), (count, 1)) for x in self._actions.leaves}
        raw = {x.name: earlier[x.name].astype(float).reshape(-1, x.size) for x in self._actions.leaves}
        for lane in lanes:
            own = self.copies[lane]
            try:
                action = getattr(own, "act", own)(self._row(observation, lane))
            except Exception as error:
                hint = _HIDDEN_KEYS if isinstance(error, KeyError) and self._observations.leaves[0].path else ""
                problem = f"The controller {self.name} failed with {describe_exception(error)}."
                raise ControllerError(problem + hint) from error
            for leaf in self._actions.leaves:
                raw[leaf.name][lane] = self._read(leaf, action)
        return {leaf.name: self._legal(leaf, raw[leaf.name]) for leaf in self._actions.leaves}

    def _remake(self, lane: int) -> None:
        if self._is_class:
            self.copies[lane] = self._code()
        else:
            self.copies[lane] = cloudpickle.loads(self._pickled) if self._pickled else copy.deepcopy(self._code)
            self._unused[lane] = _pickled(self.copies[lane])

    def _row(self, observation: Arrays, lane: int) -> object:
        """One observation as the env gave it. It is a copy, since a controller may keep it or change it."""
        row = self._observations.join_row({name: x[lane : lane + 1].copy() for name, x in observation.items()}, 0)
        return row | {MASK_KEY: observation[MASK][lane].copy()} if MASK in observation and type(row) is dict else row

    def _read(self, leaf: Leaf, action: object) -> np.ndarray:
        try:
            if (array := leaf.pick(action)).size == leaf.size:
                return array.ravel()
        except ShapeError:
            pass
        raise ControllerError(f"The controller {self.name} gave {action!r:.60}, but the env takes: {self._actions}.")

    def _legal(self, leaf: Leaf, raw: np.ndarray) -> np.ndarray:
        legal = raw.clip(leaf.low, leaf.high)
        if not (np.isfinite(raw).all() and (legal == raw).all()):
            value = raw[(legal != raw) | ~np.isfinite(raw)][0]
            problem = f"The controller {self.name} gave {value:g} for '{leaf.name}', which is outside the action space"
            if leaf.discrete or not np.isfinite(raw).all():
                raise ControllerError(f"{problem}.")
            if not self._warned and not np.allclose(legal, raw):
                self._warned = True
                logging.getLogger("upswing").warning(f"{problem}. Such actions are clipped to its bounds.")
        return (legal.round() if leaf.is_integer else legal).astype(leaf.dtype).reshape(-1, *leaf.shape)


def controller_inputs(actions: Layout) -> Layout:
    """The leaves that are added to an observation for the controller's action, in the order of the action's."""
    return action_inputs(actions, CONTROLLER_INPUT)


def as_inputs(layout: Layout, actions: Arrays) -> Arrays:
    """A batch of a controller's actions, as the arrays of `controller_inputs`."""
    pairs = zip(layout.leaves, controller_inputs(layout).leaves, strict=True)
    return {added.name: actions[leaf.name].astype(added.working_dtype) for leaf, added in pairs}


def _unwrapped(code: object) -> object:
    return _unwrapped(code.func) if isinstance(code, functools.partial) else code


def _classes_of(code: object) -> tuple[type, ...]:
    return (code if inspect.isclass(code) else type(code)).__mro__


def _pickled_with_globals(code: object) -> bytes | None:
    """A function that can be imported would be pickled by name, and its copies would share its global variables."""
    function = _unwrapped(code)
    module = sys.modules.get(function.__module__) if inspect.isfunction(function) else None
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return _pickled(code)
    cloudpickle.register_pickle_by_value(module)
    try:
        return _pickled(code)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _pickled(code: object) -> bytes | None:
    try:
        return cloudpickle.dumps(code)
    except Exception:
        return None
