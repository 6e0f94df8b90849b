"""The host collector: any env of one agent."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from upswing.collect.collector import Collected, CollectorState, at_step
from upswing.collect.lanes import Lanes
from upswing.core.clock import Clock
from upswing.core.seeding import env_seeds
from upswing.core.spaces import Arrays
from upswing.envs.contract import Fault, Transition, blaming, check_values
from upswing.envs.info import InfoColumns
from upswing.envs.lone_pool import LonePool
from upswing.envs.open import OpenEnv
from upswing.envs.placement import open_pool
from upswing.networks.policy import Policy


class Hosted:
    """What collectors on a pool have in common."""

    def __init__(self, source: OpenEnv, envs: int, steps: int, clock: Clock) -> None:
        self.source, self.steps, self.clock = source, steps, clock
        self._copies = open_pool(source, envs)
        self.pool: Any = LonePool(self._copies) if envs == 1 and source.fixed_lanes is None else self._copies
        self._columns = InfoColumns()

    def restore(self, state: CollectorState, columns: Iterable[str] = ()) -> bool:
        self._columns = InfoColumns(columns)
        if state.saved_envs is not None:
            with blaming(self.source.name, "while resuming"):
                self.pool.restore(state.saved_envs)
        return state.saved_envs is not None

    def begin_rollout(self, step: int) -> None:
        self._copies.when = f"in the rollout after step {step:,}"

    def collected(self, arrays: Any, rollout: Any, step: int) -> Collected:
        with blaming(self.source.name, f"after step {step}"):
            state, info = CollectorState(arrays, self.pool.save()), self._columns.means(self.pool.take_info())
        lines = self.source.restarts.take_lines()
        if self.source.restarts.allowed:
            info["env_restarts"] = float(len(lines))
        return Collected(state, rollout, info, lines)

    def close(self) -> None:
        self.pool.close()


class HostCollector(Hosted):
    def __init__(self, source: OpenEnv, policy: Policy, lanes: int, steps: int, clock: Clock) -> None:
        super().__init__(source, lanes, steps, clock)
        self._lanes = Lanes(policy, lanes, steps, clock)

    def start(self, key: np.ndarray) -> CollectorState:
        with blaming(self.source.name, "at the start"):
            observation = self.pool.reset(env_seeds(key, self.pool.lanes))
            check_values(self.source.layouts.observation, None, observation)
            return CollectorState(self._lanes.history.begin(observation), self.pool.save())

    def collect(
        self, policy: Policy, state: CollectorState, key: np.ndarray, step: int, correlation: Any = None
    ) -> Collected:
        lanes, env_seconds = self._lanes, 0.0
        self.begin_rollout(step)
        with self.clock.measure("acting"):
            lanes.begin(policy, state.arrays, key, correlation)
            for index in range(self.steps):
                actions = lanes.act()
                started = time.perf_counter()
                moved = self._step(actions, step, index)
                env_seconds += time.perf_counter() - started
                lanes.record(moved)
            self.clock.add("env", env_seconds)
            rollout = lanes.rollout()
        return self.collected(lanes.view, rollout, step + int(rollout.valid.sum()))

    def _step(self, actions: Arrays, step: int, index: int) -> Transition:
        try:
            moved = self.pool.step(actions)
            restarted = () if moved.observation is moved.final_observation else (moved.observation,)
            check_values(self.source.layouts.observation, moved.reward, moved.final_observation, *restarted)
        except Fault as fault:
            when = at_step(step, index, fault.lane or 0, self.pool.lanes)
            raise fault.at(self.source.name, when) from fault.__cause__
        return moved
