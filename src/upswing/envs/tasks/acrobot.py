"""Swing a two-link chain above a line, with a motor only at the elbow (Sutton 1996)."""

import math

import jax
import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray

from upswing.envs.tasks.common import Step, symmetric_box, wrap_angle

_DT, _GRAVITY = 0.2, 9.8
_MAX_SPEEDS = (4 * math.pi, 9 * math.pi)


class Acrobot:
    """The state is (shoulder angle from hanging, elbow angle, and their velocities)."""

    observation_space = symmetric_box(1, 1, 1, 1, *_MAX_SPEEDS)
    action_space: spaces.Discrete = spaces.Discrete(3)

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self._observe(state)

    def step(self, key: PRNGKeyArray, state: Array, action: Array) -> Step:
        def runge_kutta_stage(slope: Array, reach: Array) -> tuple[Array, Array]:
            slope = _rates(state + reach * _DT * slope, action - 1.0)
            return slope, slope

        _, slopes = jax.lax.scan(runge_kutta_stage, jnp.zeros_like(state), jnp.array([0, 0.5, 0.5, 1], state.dtype))
        moved = state + _DT / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        limit = jnp.array(_MAX_SPEEDS)
        state = jnp.concatenate([wrap_angle(moved[:2]), jnp.clip(moved[2:], -limit, limit)])
        above = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, self._observe(state), above - 1.0, above, False

    def _observe(self, state: Array) -> Array:
        shoulder, elbow, *speeds = state
        return jnp.stack([jnp.cos(shoulder), jnp.sin(shoulder), jnp.cos(elbow), jnp.sin(elbow), *speeds])


def _rates(state: Array, torque: Array) -> Array:
    """Solve M·q̈ = f for links of unit mass, length and inertia, with their centres of mass halfway along."""
    shoulder, elbow, shoulder_speed, elbow_speed = state
    cos, coupling = jnp.cos(elbow), 0.5 * jnp.sin(elbow)
    m11, m12, m22 = 3.5 + cos, 1.25 + 0.5 * cos, 1.25
    outer_weight = 0.5 * _GRAVITY * jnp.sin(shoulder + elbow)
    f1 = coupling * elbow_speed * (elbow_speed + 2 * shoulder_speed) - 1.5 * _GRAVITY * jnp.sin(shoulder) - outer_weight
    f2 = torque - coupling * shoulder_speed**2 - outer_weight
    determinant = m11 * m22 - m12**2
    accelerations = (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant
    return jnp.stack([shoulder_speed, elbow_speed, *accelerations])
