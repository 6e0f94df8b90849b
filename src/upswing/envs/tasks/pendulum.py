"""Swing a rod up and hold it there, with a motor too weak to lift it in one go."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from upswing.envs.tasks.common import Step, symmetric_box, wrap_angle

_DT, _GRAVITY, _MAX_SPEED, _MAX_TORQUE = 0.05, 10.0, 8.0, 2.0


class Pendulum:
    """The state is (angle from upright, angular velocity). The rod has unit mass and length."""

    observation_space = symmetric_box(1, 1, _MAX_SPEED)
    action_space = symmetric_box(_MAX_TORQUE)

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([jnp.pi, 1])
        return state, self._observe(state)

    def step(self, key: PRNGKeyArray, state: Array, action: Array) -> Step:
        angle, speed = state
        torque = jnp.clip(action[0], -_MAX_TORQUE, _MAX_TORQUE)
        reward = -(wrap_angle(angle) ** 2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = jnp.clip(speed + _DT * (1.5 * _GRAVITY * jnp.sin(angle) + 3 * torque), -_MAX_SPEED, _MAX_SPEED)
        state = jnp.stack([angle + _DT * speed, speed])
        return state, self._observe(state), reward, False, False

    def _observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])
