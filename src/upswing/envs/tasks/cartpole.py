"""Balance a pole by pushing its cart left or right (Barto, Sutton and Anderson 1983)."""

import math

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from upswing.envs.tasks.common import Step, symmetric_box

_DT, _GRAVITY, _PUSH = 0.02, 9.8, 10.0
_MASS, _POLE_MASS, _HALF_LENGTH = 1.1, 0.1, 0.5
_MAX_POSITION, _MAX_ANGLE = 2.4, math.radians(12)


class CartPole:
    """The state and the observation are (position, velocity, angle, angular velocity)."""

    observation_space = symmetric_box(2 * _MAX_POSITION, math.inf, 2 * _MAX_ANGLE, math.inf)
    action_space: spaces.Discrete = spaces.Discrete(2)

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)
        return state, state

    def step(self, key: PRNGKeyArray, state: Array, action: Array) -> Step:
        _, velocity, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        lever = _POLE_MASS * _HALF_LENGTH / _MASS
        drive = (2 * action - 1) * _PUSH / _MASS + lever * spin**2 * sin
        spin_rate = (_GRAVITY * sin - drive * cos) / (4 / 3 * _HALF_LENGTH - lever * cos**2)
        state = state + _DT * jnp.stack([velocity, drive - lever * spin_rate * cos, spin, spin_rate])
        fallen = (jnp.abs(state[0]) > _MAX_POSITION) | (jnp.abs(state[2]) > _MAX_ANGLE)
        return state, state, 1.0, fallen, False
