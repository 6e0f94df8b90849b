"""Rock an underpowered car out of a valley (Moore 1990)."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from upswing.envs.tasks.common import Step, symmetric_box

_LEFT, _RIGHT, _MAX_SPEED, _GRAVITY = -1.2, 0.6, 0.07, 0.0025


class _Valley:
    """The state and the observation are (position, velocity)."""

    observation_space = spaces.Box(np.array([_LEFT, -_MAX_SPEED], "f"), np.array([_RIGHT, _MAX_SPEED], "f"))

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])
        return state, state

    def _drive(self, state: Array, thrust: Array, goal: float) -> tuple[Array, Array]:
        velocity = jnp.clip(state[1] + thrust - _GRAVITY * jnp.cos(3 * state[0]), -_MAX_SPEED, _MAX_SPEED)
        position = jnp.clip(state[0] + velocity, _LEFT, _RIGHT)
        velocity = jnp.where(position <= _LEFT, jnp.maximum(velocity, 0), velocity)
        return jnp.stack([position, velocity]), (position >= goal) & (velocity >= 0)


class MountainCar(_Valley):
    action_space: spaces.Discrete = spaces.Discrete(3)

    def step(self, key: PRNGKeyArray, state: Array, action: Array) -> Step:
        state, arrived = self._drive(state, 0.001 * (action - 1), goal=0.5)
        return state, state, -1.0, arrived, False


class MountainCarContinuous(_Valley):
    action_space = symmetric_box(1)

    def step(self, key: PRNGKeyArray, state: Array, action: Array) -> Step:
        state, arrived = self._drive(state, 0.0015 * jnp.clip(action[0], -1, 1), goal=0.45)
        return state, state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived, False
