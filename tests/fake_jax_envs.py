"""JAX envs whose every value is known, and stand-ins for both generations of gymnax."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from fake_envs import Counter


class JaxCounter:
    """`Counter`, with a NaN in the field `spoil` at step `at`."""

    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, length=3, pay=1.0, spoil=None, at=100):
        self.length, self.pay, self.spoil, self.at = length, pay, spoil, at

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, state, action):
        count = state + 1.0
        values = {"observation": count[None], "reward": self.pay * count}
        if self.spoil:
            values[self.spoil] = jnp.where(count == self.at, jnp.nan, values[self.spoil])
        end = count == self.length
        return count, *values.values(), end, False, {"count": count, "is_success": end, "label": "text"}


class RandomGoal(JaxCounter):
    """Two-step episodes, which observe and pay a number drawn at the reset."""

    def reset(self, key):
        goal = jax.random.uniform(key, (1,))
        return {"goal": goal, "time": 0}, goal

    def step(self, key, state, action):
        time = state["time"] + 1
        return state | {"time": time}, state["goal"], state["goal"][0], False, time == 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GymnaxState:
    time: int
    count: float


@dataclasses.dataclass(frozen=True)
class GymnaxParams:
    max_steps_in_episode: int = 5
    goal: int = 3


class OldGymnax:
    """As in gymnax 0.0.9: one flag for both ends, and spaces that are methods and not Gymnasium's."""

    default_params = GymnaxParams()

    def observation_space(self, params):
        return SimpleNamespace(low=0, high=jnp.array([10.0]), shape=(1,), dtype=jnp.float32)

    def action_space(self, params):
        return SimpleNamespace(n=2, shape=(), dtype=jnp.int32)

    def reset_env(self, key, params):
        return jnp.zeros(1), GymnaxState(0, 0.0)

    def step_env(self, key, state, action, params):
        state = GymnaxState(state.time + 1, state.count + 1)
        return state.count[None], state, state.count, self.is_terminal(state, params), {"discount": 1.0}

    def is_terminal(self, state, params):
        return (state.count >= params.goal) | (state.time >= params.max_steps_in_episode)

    def step(self, key, state, action, params=None):
        raise AssertionError("step resets by itself, and loses the final observation")


class NewGymnax(OldGymnax):
    """As in gymnax 1.x: `step_env` reports termination alone."""

    def is_terminal(self, state, params):
        return state.count >= params.goal

    def is_truncated(self, state, params):
        return state.time >= params.max_steps_in_episode
