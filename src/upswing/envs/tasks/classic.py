"""JAX versions of Gymnasium's classic-control tasks. Their time limits come from Gymnasium's registry."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, ArrayLike, PRNGKeyArray

Step = tuple[Array, Array, ArrayLike, ArrayLike, ArrayLike]
"""state, observation, reward, terminated, truncated"""


def symmetric_box(*limits: float) -> spaces.Box:
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)


def wrap_angle(angle: Array) -> Array:
    """The same direction, between −π and π."""
    return angle - 2 * jnp.pi * jnp.floor((angle + jnp.pi) / (2 * jnp.pi))


_ACROBOT_DT, _ACROBOT_GRAVITY = 0.2, 9.8
_MAX_SPEEDS = (4 * math.pi, 9 * math.pi)


class Acrobot:
    """Swing a two-link chain above a line, with a motor only at the elbow (Sutton 1996).

    The state is (shoulder angle from hanging, elbow angle, and their velocities).
    """

    observation_space = symmetric_box(1, 1, 1, 1, *_MAX_SPEEDS)
    action_space: spaces.Discrete = spaces.Discrete(3)

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (4,), minval=-0.1, maxval=0.1)
        return state, self._observe(state)

    def step(self, key: PRNGKeyArray, state: Array, action: Array) -> Step:
        def runge_kutta_stage(slope: Array, reach: Array) -> tuple[Array, Array]:
            slope = _rates(state + reach * _ACROBOT_DT * slope, action - 1.0)
            return slope, slope

        _, slopes = jax.lax.scan(runge_kutta_stage, jnp.zeros_like(state), jnp.array([0, 0.5, 0.5, 1], state.dtype))
        moved = state + _ACROBOT_DT / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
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
    outer_weight = 0.5 * _ACROBOT_GRAVITY * jnp.sin(shoulder + elbow)
    f1 = (
        coupling * elbow_speed * (elbow_speed + 2 * shoulder_speed)
        - 1.5 * _ACROBOT_GRAVITY * jnp.sin(shoulder)
        - outer_weight
    )
    f2 = torque - coupling * shoulder_speed**2 - outer_weight
    determinant = m11 * m22 - m12**2
    accelerations = (m22 * f1 - m12 * f2) / determinant, (m11 * f2 - m12 * f1) / determinant
    return jnp.stack([shoulder_speed, elbow_speed, *accelerations])


_CART_DT, _CART_GRAVITY, _PUSH = 0.02, 9.8, 10.0
_MASS, _POLE_MASS, _HALF_LENGTH = 1.1, 0.1, 0.5
_MAX_POSITION, _MAX_ANGLE = 2.4, math.radians(12)


class CartPole:
    """Balance a pole by pushing its cart left or right (Barto, Sutton and Anderson 1983).

    The state and the observation are (position, velocity, angle, angular velocity).
    """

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
        spin_rate = (_CART_GRAVITY * sin - drive * cos) / (4 / 3 * _HALF_LENGTH - lever * cos**2)
        state = state + _CART_DT * jnp.stack([velocity, drive - lever * spin_rate * cos, spin, spin_rate])
        fallen = (jnp.abs(state[0]) > _MAX_POSITION) | (jnp.abs(state[2]) > _MAX_ANGLE)
        return state, state, 1.0, fallen, False


_LEFT, _RIGHT, _CAR_MAX_SPEED, _CAR_GRAVITY = -1.2, 0.6, 0.07, 0.0025


class _Valley:
    """The state and the observation are (position, velocity)."""

    observation_space = spaces.Box(np.array([_LEFT, -_CAR_MAX_SPEED], "f"), np.array([_RIGHT, _CAR_MAX_SPEED], "f"))

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jnp.array([jax.random.uniform(key, minval=-0.6, maxval=-0.4), 0])
        return state, state

    def _drive(self, state: Array, thrust: Array, goal: float) -> tuple[Array, Array]:
        velocity = jnp.clip(state[1] + thrust - _CAR_GRAVITY * jnp.cos(3 * state[0]), -_CAR_MAX_SPEED, _CAR_MAX_SPEED)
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


_ROD_DT, _ROD_GRAVITY, _ROD_MAX_SPEED, _MAX_TORQUE = 0.05, 10.0, 8.0, 2.0


class Pendulum:
    """Swing a rod up and hold it there, with a motor too weak to lift it in one go.

    The state is (angle from upright, angular velocity). The rod has unit mass and length.
    """

    observation_space = symmetric_box(1, 1, _ROD_MAX_SPEED)
    action_space = symmetric_box(_MAX_TORQUE)

    def reset(self, key: PRNGKeyArray) -> tuple[Array, Array]:
        state = jax.random.uniform(key, (2,), minval=-1, maxval=1) * jnp.array([jnp.pi, 1])
        return state, self._observe(state)

    def step(self, key: PRNGKeyArray, state: Array, action: Array) -> Step:
        angle, speed = state
        torque = jnp.clip(action[0], -_MAX_TORQUE, _MAX_TORQUE)
        reward = -(wrap_angle(angle) ** 2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = jnp.clip(
            speed + _ROD_DT * (1.5 * _ROD_GRAVITY * jnp.sin(angle) + 3 * torque), -_ROD_MAX_SPEED, _ROD_MAX_SPEED
        )
        state = jnp.stack([angle + _ROD_DT * speed, speed])
        return state, self._observe(state), reward, False, False

    def _observe(self, state: Array) -> Array:
        return jnp.stack([jnp.cos(state[0]), jnp.sin(state[0]), state[1]])


BUILT_IN: dict[str, type] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
