"""One policy's side of a rollout on host envs: a jitted action call per step, and the record of what followed."""

import functools
from typing import Any

import jax
import numpy as np

from upswing.core.clock import Clock
from upswing.core.programs import Program, as_key
from upswing.core.rollout import Rollout
from upswing.core.spaces import Arrays
from upswing.envs.contract import Transition
from upswing.networks.policy import Policy


@functools.partial(jax.jit, static_argnums=0)
def _draw_noise(shape: tuple[int, int], policy: Policy, key: Any, correlation: Any) -> Any:
    # The same split as in the compiled collector, so that both draw the same actions.
    return policy.noise(jax.random.split(as_key(key), 3)[0], shape, correlation=correlation)


@functools.partial(jax.jit, static_argnums=0)
def _sample(structure: Any, leaves: list[Any], view: Arrays, noise: Any) -> tuple[Any, Arrays, Any]:
    """The policy comes as a plain list, because flattening a module would take longer than this call."""
    policy = jax.tree.unflatten(structure, leaves)
    distribution, memory = policy.respond(view)
    action = distribution.sample(noise)
    return action, policy.to_env(action), memory


@functools.partial(jax.jit, static_argnums=0)
def _distributions(shape: tuple[int, int], policy: Policy, view: Arrays) -> Any:
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), policy.distribution(view))


class Lanes:
    """A rollout is `begin`, then `act` and `record` for each step, then `rollout`."""

    def __init__(self, like: Policy, lanes: int, steps: int, clock: Clock) -> None:
        self.history = like.history
        self._draw_noise = Program(_draw_noise, clock, (steps, lanes))
        self._sample = Program(_sample, clock, jax.tree.structure(like))
        self._distributions = Program(_distributions, clock, (steps, lanes))

    def begin(self, policy: Policy, view: Arrays, key: np.ndarray, correlation: Any) -> None:
        self._policy, self.view = policy, view
        self._leaves = jax.device_put(jax.tree.leaves(policy))
        self._noise = jax.device_get(self._draw_noise(policy, key, correlation))
        # Equinox builds a new object at each lookup of a method.
        self._in_env_types = policy.in_env_types
        self._centred = jax.device_get(policy.encoder).centred
        self._rows: list[Any] = []

    def act(self) -> Arrays:
        noise = [part[len(self._rows)] for part in self._noise]
        self._action, legal, self._memory = self._sample(self._leaves, self._centred(self.view), noise)
        return self._in_env_types(legal)

    def record(self, moved: Transition) -> None:
        following, final = moved.observation, moved.final_observation
        if self.history:
            final = self.history.follow(self.view, final, self._memory)
            following = self.history.restart(final, following, moved.restarts)
        self._rows.append((self.view, tuple(map(np.asarray, self._action)), final, moved[2:]))
        self.view = following

    def rollout(self) -> Rollout:
        seen, action, final, (reward, *flags, valid) = jax.tree.map(lambda *steps: np.array(steps), *self._rows)
        self._rows = []
        valid = _without_dropped(valid, flags[0] | flags[1])
        distribution = self._distributions(self._policy, self._centred(seen))
        return Rollout(seen, action, distribution, reward.astype(np.float32), flags[0], flags[1], final, valid)


def _without_dropped(valid: np.ndarray, done: np.ndarray) -> np.ndarray:
    """An episode that was given up ends in a row that is not valid. Its earlier rows become filler too."""
    valid = valid.copy()
    for time, lane in np.argwhere(done & ~valid):
        ends = np.flatnonzero(done[:time, lane])
        valid[ends[-1] + 1 if len(ends) else 0 : time, lane] = False
    return valid
