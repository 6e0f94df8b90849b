"""Something that acts in a batch of host envs and learns nothing: a policy under evaluation, or an opponent."""

import functools
from typing import Any

import jax
import numpy as np

from upswing.core.clock import Clock
from upswing.core.programs import Program, as_key
from upswing.core.spaces import Arrays, Layout
from upswing.envs.random_actions import random_actions
from upswing.networks.history import History
from upswing.networks.policy import Policy


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decide(structure: Any, sample: bool, leaves: list[Any], view: Arrays, key: Any) -> tuple[Arrays, Any]:
    return jax.tree.unflatten(structure, leaves).decide(view, as_key(key) if sample else None)


class Player:
    """It plays policies that are built like `like`. With none, it takes uniformly random legal actions."""

    def __init__(self, like: Policy | None, actions: Layout, sample: bool, clock: Clock) -> None:
        self.actions, self.history = actions, like.history if like else History(1, 0)
        self._decide = like and Program(_decide, clock, jax.tree.structure(like), sample)
        self._memory = None

    def take(self, policy: Policy | None, view: Arrays) -> None:
        self.view = view
        if policy:
            self._leaves, self._in_env_types = jax.device_put(jax.tree.leaves(policy)), policy.in_env_types
            self._centred = jax.device_get(policy.encoder).centred

    def act(self, key: np.ndarray) -> Arrays:
        if not self._decide:
            return random_actions(self.actions, self.view, np.random.default_rng(key))
        actions, self._memory = self._decide(self._leaves, self._centred(self.view), key)
        return self._in_env_types(actions)

    def see(self, observation: Arrays, restarts: np.ndarray) -> None:
        if self.history:
            observation = self.history.restart(
                self.history.follow(self.view, observation, self._memory), observation, restarts
            )
        self.view = observation
