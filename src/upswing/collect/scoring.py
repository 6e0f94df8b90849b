"""Whole episodes for evaluation. Every episode that starts is played to its end, so short ones are not favoured."""

import functools
import logging
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upswing.core.clock import Clock
from upswing.core.programs import Program, as_key
from upswing.core.seeding import env_seeds
from upswing.core.spaces import Arrays
from upswing.envs.contract import Fault, Pool, blaming, check_values, find_fault
from upswing.envs.jax_env import CompiledEnv
from upswing.envs.source import Source
from upswing.networks.policy import Policy

_LANES = 10
Round = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Each lane's return, its length, and whether it was cut at the cap."""


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    capped: int
    """How many episodes were cut because they did not end."""

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def standard_error(self) -> float | None:
        count = len(self.returns)
        return float(np.std(self.returns, ddof=1)) / math.sqrt(count) if count > 1 else None

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.3g} (standard error)"
        return f"{self.mean_return:.6g}{error} over {len(self.returns)} episodes"


@functools.partial(jax.jit, static_argnums=(0, 1))
def _play_compiled(env: CompiledEnv, sample: bool, policy: Policy, seeds: Any, cap: Any) -> Any:
    def episode(seed: Any) -> Any:
        key = as_key(jnp.stack([jnp.zeros_like(seed), seed]))

        def advance(loop: Any) -> Any:
            state, total, *_ = loop
            step_key, action_key = jax.random.split(jax.random.fold_in(key, state.elapsed + 1))
            action = policy.decide(state.observation, key=action_key if sample else None)
            state, outcome = env.step(step_key, state, {name: array[0] for name, array in action.items()})
            return state, total + outcome.reward, outcome.terminated | outcome.truncated, outcome.reward

        def goes_on(loop: Any) -> Any:
            """An episode also stops at a value that is not finite, which the caller then finds."""
            state, _, done, reward = loop
            finite = jnp.stack([jnp.isfinite(array).all() for array in (reward, *state.observation.values())])
            return ~done & (state.elapsed < cap) & finite.all()

        start = env.reset(jax.random.fold_in(key, 0)), jnp.float32(0), jnp.bool(False), jnp.float32(0)
        state, total, done, reward = jax.lax.while_loop(goes_on, advance, start)
        return (total, state.elapsed, ~done), reward, state.observation

    return jax.vmap(episode)(seeds)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decide(structure: Any, sample: bool, leaves: list[Any], observation: Arrays, key: Any) -> Arrays:
    return jax.tree.unflatten(structure, leaves).decide(observation, key=as_key(key) if sample else None)


def _in_episode(step: int) -> str:
    return f"at step {step} of an evaluation episode"


class Scorer:
    """Plays episodes on envs of its own, which it makes when first asked."""

    def __init__(self, source: Source, policy: Policy, max_steps: int, clock: Clock, sample: bool = False) -> None:
        self.source, self.clock, self.cap = source, clock, source.time_limit or max_steps
        self._pool: Pool | None = None
        self._warned = False
        if source.kind == "compiled":
            self._program = Program(_play_compiled, clock, source.compiled, sample)
        else:
            self._program = Program(_decide, clock, jax.tree.structure(policy), sample)

    def score(self, policy: Policy, episodes: int, key: np.ndarray) -> Evaluation:
        with self.clock.measure("evaluating"), blaming(self.source.name, "in an evaluation"):
            if self.source.kind != "compiled" and self._pool is None:
                self._pool = self.source.open_pool(min(episodes, _LANES))
            lanes = self._pool.lanes if self._pool else _LANES
            seeds = env_seeds(key, episodes + lanes)
            play = self._host_round if self._pool else self._compiled_round
            rounds = [play(policy, seeds[i : i + lanes], episodes - i) for i in range(0, episodes, lanes)]
            returns, lengths, capped = (np.concatenate(column)[:episodes] for column in zip(*rounds, strict=True))
        if capped.any() and not self._warned:
            self._warned = True
            logging.getLogger("upswing").warning(
                f"{capped.sum()} of {episodes} evaluation episodes had not ended after {self.cap} steps and were cut "
                "there. Set max_episode_steps to give the env a time limit, or eval_max_steps to move this cap."
            )
        return Evaluation(returns.tolist(), lengths.tolist(), int(capped.sum()))

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _compiled_round(self, policy: Policy, seeds: list[int], wanted: int) -> Round:
        played, reward, last = jax.device_get(self._program(policy, np.array(seeds, np.uint32), np.int32(self.cap)))
        if fault := find_fault(self.source.layouts.observation, reward, last):
            raise Fault(fault[1]).at(self.source.name, _in_episode(played[1][fault[0]]))
        return played

    def _host_round(self, policy: Policy, seeds: list[int], wanted: int) -> Round:
        assert self._pool
        leaves, observation = jax.device_put(jax.tree.leaves(policy)), self._pool.reset(seeds)
        check_values(self.source.layouts.observation, None, observation)
        returns, lengths, active = np.zeros(len(seeds)), np.zeros(len(seeds), int), np.arange(len(seeds)) < wanted
        in_env_types = policy.in_env_types
        for time in range(self.cap):
            actions = self._program(leaves, observation, np.array([seeds[0], time], np.uint32))
            with blaming(self.source.name, _in_episode(time + 1)):
                moved = self._pool.step(in_env_types(actions), active)
                check_values(self.source.layouts.observation, moved.reward, moved.observation)
            returns += np.where(active, moved.reward, 0)
            lengths += active
            observation, active = moved.observation, active & ~(moved.terminated | moved.truncated)
            if not active.any():
                break
        return returns, lengths, active
