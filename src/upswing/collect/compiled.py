"""The compiled collector: one scan over a JAX env."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upswing.collect.collector import Collected, CollectorState, at_step
from upswing.core.clock import Clock
from upswing.core.programs import as_key
from upswing.core.rollout import Rollout
from upswing.core.spaces import MASK
from upswing.envs.contract import Fault, find_fault
from upswing.envs.info import InfoTotals
from upswing.envs.jax_env import CompiledEnv, EnvState
from upswing.envs.open import OpenEnv
from upswing.envs.spec import NO_LEGAL_ACTION
from upswing.envs.tracing import EnvProgram
from upswing.networks.history import History
from upswing.networks.policy import Policy


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def reset_envs(env: CompiledEnv, lanes: int, recall: History, key: Any) -> EnvState:
    state = jax.vmap(env.reset)(jax.random.split(as_key(key), lanes))
    return state._replace(view=recall.begin(state.observation)) if recall else state


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan_envs(
    env: CompiledEnv, steps: int, policy: Policy, state: EnvState, key: Any, correlation: Any
) -> tuple[EnvState, Rollout, Any]:
    lanes, recall = len(state.elapsed), policy.history
    noise_key, step_key, reset_key = jax.random.split(as_key(key), 3)

    def advance(state: EnvState, drawn: Any) -> tuple[EnvState, Any]:
        noise, step_keys, reset_keys = drawn
        view = state.view or state.observation
        distribution, memory = policy.respond(policy.encoder.centred(view))
        action = distribution.sample(noise)
        moved, outcome = jax.vmap(env.step)(step_keys, state, policy.to_env(action))
        done = outcome.terminated | outcome.truncated

        def restart() -> EnvState:
            choose = jax.vmap(lambda ended, new, old: jax.tree.map(functools.partial(jnp.where, ended), new, old))
            return choose(done, jax.vmap(env.reset)(reset_keys), moved)

        following = jax.lax.cond(jnp.any(done), restart, lambda: moved)
        final = recall.follow(view, moved.observation, memory)
        if recall:
            following = following._replace(view=recall.restart(final, following.observation, done))
        return following, (view, action, distribution, outcome, final)

    shape = (steps, lanes)
    noise = policy.noise(noise_key, shape, correlation=correlation)
    drawn = noise, jax.random.split(step_key, shape), jax.random.split(reset_key, shape)
    state, (observation, action, distribution, outcome, final) = jax.lax.scan(advance, state, drawn)
    reward, terminated, truncated, info = outcome
    valid = jnp.ones(shape, bool)
    return state, Rollout(observation, action, distribution, reward, terminated, truncated, final, valid), info


class CompiledCollector:
    def __init__(self, source: OpenEnv, policy: Policy, lanes: int, steps: int, clock: Clock) -> None:
        self.source, self.clock = source, clock
        self._reset = EnvProgram(reset_envs, clock, source.traced, lanes, policy.history)
        self.scan = EnvProgram(scan_envs, clock, source.traced, steps)

    def start(self, key: np.ndarray) -> CollectorState:
        return CollectorState(self._reset(key))

    def restore(self, state: CollectorState, columns: Iterable[str] = ()) -> bool:
        return True

    def collect(
        self, policy: Policy, state: CollectorState, key: np.ndarray, step: int, correlation: Any = None
    ) -> Collected:
        # Acting is fused with the env's step, so its time cannot be told apart.
        with self.clock.measure("env"):
            return self.inspect(self.scan(policy, state.arrays, key, correlation), step)

    def inspect(self, scanned: tuple[EnvState, Rollout, dict[str, Any]], step: int) -> Collected:
        """Check what a scan gave, and total its `info`."""
        arrays, rollout, info = scanned
        reward = np.asarray(rollout.reward)
        layout = self.source.layouts.observation
        if fault := find_fault(layout, reward, rollout.observation, rollout.final_observation):
            (time, lane, *_), problem = fault
            raise Fault(problem, lane).at(self.source.name, at_step(step, time, lane, reward.shape[1]))
        if MASK in rollout.observation:
            for time, lane in np.argwhere(
                ~self.source.layouts.action.allows_any(np.asarray(rollout.observation[MASK]))
            ):
                raise Fault(NO_LEGAL_ACTION, lane).at(self.source.name, at_step(step, time, lane, reward.shape[1]))
        totals = InfoTotals()
        for name, values in info.items():
            done = np.asarray(rollout.terminated) | np.asarray(rollout.truncated)
            totals.add_batch(name, np.asarray(values), np.asarray(rollout.valid), done)
        return Collected(CollectorState(arrays), rollout, totals.means())

    def close(self) -> None:
        """A compiled env holds nothing."""
