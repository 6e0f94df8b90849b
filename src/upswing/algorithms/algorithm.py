"""The base class of all algorithms: a frozen dataclass of settings, with a pure `init` and a pure `update`."""

import abc
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self, TypeVar

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree, ScalarLike

from upswing.core.errors import SettingError
from upswing.core.rollout import Rollout
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import AlgorithmSettings
from upswing.settings.fields import settings_of
from upswing.settings.schedule import Schedule

Metrics = dict[str, ScalarLike]
Own = TypeVar("Own", bound="Algorithm")
Floats = dict[str, ScalarLike | None]
Static = tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class Algorithm(AlgorithmSettings, abc.ABC):
    """An algorithm is a pytree. Its float settings are the leaves, and its other settings are static.

    Inside `init` and `update` a float setting such as `self.gamma` is therefore a traced scalar, and a new value of it
    compiles nothing.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        jax.tree_util.register_pytree_node(cls, _flatten, functools.partial(_unflatten, cls))

    @property
    def critic_design(self) -> CriticDesign:
        """The kind of critic to build. By default it learns V(s), with hidden layers of its own."""
        return CriticDesign()

    def create_auxiliary(self, agent: Agent, key: PRNGKeyArray) -> dict[str, PyTree]:
        """More trainable modules or arrays by name, such as an auxiliary head. They become `agent.auxiliary`."""
        return {}

    @abc.abstractmethod
    def init(self, agent: Agent, example: Rollout) -> PyTree:
        """The algorithm's own state, a pytree of arrays. `example` shows the shapes of the rollouts to come."""

    @abc.abstractmethod
    def update(self, agent: Agent, state: PyTree, rollout: Rollout, key: PRNGKeyArray) -> tuple[Agent, PyTree, Metrics]:
        """Learn from one rollout, whose rewards are already scaled."""

    def at(self, progress: float) -> Self:
        """The algorithm with each schedule replaced by its value after the fraction `progress` of the run."""
        return jax.tree.map(lambda x: np.float32(x.at(progress) if isinstance(x, Schedule) else x), self)

    def with_floats(self, values: Mapping[str, ScalarLike]) -> Self:
        """A copy with some of its float settings replaced, perhaps by traced values."""
        (floats,), static = _flatten(self)
        return _unflatten(type(self), static, [{**floats, **values}])


def join_metrics(own: Metrics, built_in: Metrics, reserved: Collection[str] = ()) -> Metrics:
    """Both sets of metrics. An algorithm's `own` may take neither a built-in name nor one that is `reserved`."""
    if taken := [name for name in own if name in built_in or name in reserved]:
        raise SettingError(f"upswing logs {', '.join(taken)} itself, so an algorithm's metric needs another name.")
    return {**own, **built_in}


def _flatten(algorithm: Algorithm) -> tuple[list[Floats], Static]:
    settings = settings_of(type(algorithm)).items()
    floats = {name: getattr(algorithm, name) for name, setting in settings if setting.kind is float}
    return [floats], tuple((name, getattr(algorithm, name)) for name, _ in settings if name not in floats)


def _unflatten(cls: type[Own], static: Static, children: list[Floats]) -> Own:
    """This bypasses the constructor, as JAX advises, since a `__post_init__` could not check traced values."""
    algorithm = object.__new__(cls)
    for name, value in (*static, *children[0].items()):
        object.__setattr__(algorithm, name, value)
    return algorithm
