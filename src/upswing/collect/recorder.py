"""Acting for one learning group in host envs, with one compiled call a step, and recording its rollout."""

import functools

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array, PyTree

from upswing.core.clock import Clock
from upswing.core.programs import Program, as_key
from upswing.core.rollout import Rollout
from upswing.core.spaces import Arrays
from upswing.envs.contract import Flags, Transition
from upswing.maths.distributions import Joint, RawAction
from upswing.networks.policy import Memory, Policy


@functools.partial(jax.jit, static_argnums=0)
def _draw_noise(shape: tuple[int, int], policy: Policy, key: Array, correlation: Array | None) -> tuple[Array, ...]:
    # The same split as in the compiled collector, so that both draw the same actions.
    return policy.noise(jax.random.split(as_key(key), 3)[0], shape, correlation=correlation)


@functools.partial(jax.jit, static_argnums=0)
def _sample(structure: PyTreeDef, leaves: list[Array], view: Arrays, noise: PyTree) -> tuple[RawAction, Arrays, Memory]:
    """Sample an action. The policy comes as a plain list, because flattening it would take longer than this call."""
    policy = jax.tree.unflatten(structure, leaves)
    distribution, memory = policy.respond(view)
    action = distribution.sample(noise)
    return action, policy.to_env(action), memory


@functools.partial(jax.jit, static_argnums=0)
def _distributions(shape: tuple[int, int], policy: Policy, view: Arrays) -> Joint:
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), policy.distribution(view))


class RolloutRecorder:
    """Records rollouts of policies built like `like`. Call `begin`, `act` and `record` at each step, and `rollout`."""

    def __init__(self, like: Policy, lanes: int, steps: int, clock: Clock) -> None:
        self._history = like.history
        self._draw_noise = Program(_draw_noise, clock, (steps, lanes))
        self._sample = Program(_sample, clock, jax.tree.structure(like))
        self._distributions = Program(_distributions, clock, (steps, lanes))

    def begin(self, policy: Policy, view: Arrays, key: np.ndarray, correlation: float | None) -> None:
        self._policy, self.view = policy, view
        self._leaves = jax.device_put(jax.tree.leaves(policy))
        self._noise = jax.device_get(self._draw_noise(policy, key, correlation))
        # Equinox builds a new object at each lookup of a method.
        self._in_env_types = policy.in_env_types
        self._centred = jax.device_get(policy.encoder).centred
        self._rows: list[PyTree] = []

    def act(self) -> Arrays:
        noise = [part[len(self._rows)] for part in self._noise]
        self._action, legal, self._memory = self._sample(self._leaves, self._centred(self.view), noise)
        return self._in_env_types(legal)

    def record(self, transition: Transition) -> None:
        following, final = transition.observation, transition.final_observation
        if self._history:
            final = self._history.follow(self.view, final, self._memory)
            following = self._history.restart(final, following, transition.starts_anew)
        self._rows.append((self.view, tuple(map(np.asarray, self._action)), final, transition[2:]))
        self.view = following

    def rollout(self) -> Rollout:
        view, action, final, outcome = jax.tree.map(lambda *steps: np.array(steps), *self._rows)
        (reward, terminated, truncated, valid), self._rows = outcome, []
        valid = _without_dropped(valid, terminated | truncated)
        distribution = self._distributions(self._policy, self._centred(view))
        return Rollout(view, action, distribution, reward.astype(np.float32), terminated, truncated, final, valid)


def _without_dropped(valid: Flags, done: Flags) -> Flags:
    """Turn the rows of each dropped episode into padding. Such an episode ends in a row that is not valid."""
    valid = valid.copy()
    for time, lane in np.argwhere(done & ~valid):
        ends = np.flatnonzero(done[:time, lane])
        valid[ends[-1] + 1 if len(ends) else 0 : time, lane] = False
    return valid
