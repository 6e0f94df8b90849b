"""The host collector: any env, with one jitted action call per step."""

import functools
import time
from typing import Any

import jax
import numpy as np

from upswing.collect.collector import Collected, CollectorState, at_step
from upswing.core.clock import Clock
from upswing.core.programs import Program, as_key
from upswing.core.rollout import Rollout
from upswing.core.seeding import env_seeds
from upswing.core.spaces import Arrays
from upswing.envs.contract import Fault, Transition, blaming, check_values
from upswing.envs.source import Source
from upswing.networks.policy import Policy


@functools.partial(jax.jit, static_argnums=0)
def _draw_noise(shape: tuple[int, int], policy: Policy, key: Any) -> Any:
    # The same split as in the compiled collector, so that both draw the same actions.
    return policy.noise(jax.random.split(as_key(key), 3)[0], shape)


@functools.partial(jax.jit, static_argnums=0)
def _sample(structure: Any, leaves: list[Any], observation: Arrays, noise: Any) -> tuple[Any, Arrays]:
    """The policy comes as a plain list, because flattening a module would take longer than this call."""
    policy = jax.tree.unflatten(structure, leaves)
    action = policy.distribution(observation).sample(noise)
    return action, policy.to_env(action)


@functools.partial(jax.jit, static_argnums=0)
def _distributions(shape: tuple[int, int], policy: Policy, observation: Arrays) -> Any:
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), policy.distribution(observation))


class HostCollector:
    def __init__(self, source: Source, policy: Policy, lanes: int, steps: int, clock: Clock) -> None:
        self.source, self.steps, self.clock = source, steps, clock
        self._noise = Program(_draw_noise, clock, (steps, lanes))
        self._sample = Program(_sample, clock, jax.tree.structure(policy))
        self._distributions = Program(_distributions, clock, (steps, lanes))
        self.pool = source.open_pool(lanes)

    def start(self, key: np.ndarray) -> CollectorState:
        with blaming(self.source.name, "at the start"):
            observation = self.pool.reset(env_seeds(key, self.pool.lanes))
            check_values(self.source.layouts.observation, None, observation)
            return CollectorState(observation, self.pool.save())

    def restore(self, state: CollectorState) -> bool:
        if state.saved_envs is not None:
            with blaming(self.source.name, "while resuming"):
                self.pool.restore(state.saved_envs)
        return state.saved_envs is not None

    def collect(self, policy: Policy, state: CollectorState, key: np.ndarray, step: int) -> Collected:
        with self.clock.measure("acting"):
            leaves, noise = jax.device_put(jax.tree.leaves(policy)), jax.device_get(self._noise(policy, key))
            observation, rows, env_seconds = state.arrays, [], 0.0
            # Equinox builds a new object at each lookup of a method.
            in_env_types = policy.in_env_types
            for index in range(self.steps):
                action, legal = self._sample(leaves, observation, [part[index] for part in noise])
                legal = in_env_types(legal)
                started = time.perf_counter()
                moved = self._step(legal, step, index)
                env_seconds += time.perf_counter() - started
                rows.append((observation, tuple(map(np.asarray, action)), moved[1:]))
                observation = moved.observation
            self.clock.add("env", env_seconds)
            seen, action, (final, reward, *flags, valid) = jax.tree.map(lambda *steps: np.array(steps), *rows)
            distribution = self._distributions(policy, seen)
        rollout = Rollout(seen, action, distribution, reward.astype(np.float32), flags[0], flags[1], final, valid)
        with blaming(self.source.name, f"after step {step + int(valid.sum())}"):
            return Collected(CollectorState(observation, self.pool.save()), rollout, self.pool.take_info().means())

    def close(self) -> None:
        self.pool.close()

    def _step(self, actions: Arrays, step: int, index: int) -> Transition:
        try:
            moved = self.pool.step(actions)
            restarted = () if moved.observation is moved.final_observation else (moved.observation,)
            check_values(self.source.layouts.observation, moved.reward, moved.final_observation, *restarted)
        except Fault as fault:
            when = at_step(step, index, fault.lane or 0, self.pool.lanes)
            raise fault.at(self.source.name, when) from fault.__cause__
        return moved
