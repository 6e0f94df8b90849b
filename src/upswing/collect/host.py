"""The host collector: any env of one agent."""

import time
from typing import Any

import numpy as np

from upswing.collect.collector import Collected, CollectorState, at_step
from upswing.collect.lanes import Lanes
from upswing.core.clock import Clock
from upswing.core.seeding import env_seeds
from upswing.core.spaces import Arrays
from upswing.envs.contract import Fault, Transition, blaming, check_values
from upswing.envs.source import Source
from upswing.networks.policy import Policy


class Hosted:
    """What collectors on a pool have in common."""

    def __init__(self, source: Source, envs: int, steps: int, clock: Clock) -> None:
        self.source, self.steps, self.clock = source, steps, clock
        self.pool = source.open_pool(envs)

    def restore(self, state: CollectorState) -> bool:
        if state.saved_envs is not None:
            with blaming(self.source.name, "while resuming"):
                self.pool.restore(state.saved_envs)
        return state.saved_envs is not None

    def collected(self, arrays: Any, rollout: Any, step: int) -> Collected:
        with blaming(self.source.name, f"after step {step}"):
            return Collected(CollectorState(arrays, self.pool.save()), rollout, self.pool.take_info().means())

    def close(self) -> None:
        self.pool.close()


class HostCollector(Hosted):
    def __init__(self, source: Source, policy: Policy, lanes: int, steps: int, clock: Clock) -> None:
        super().__init__(source, lanes, steps, clock)
        self._lanes = Lanes(policy, lanes, steps, clock)

    def start(self, key: np.ndarray) -> CollectorState:
        with blaming(self.source.name, "at the start"):
            observation = self.pool.reset(env_seeds(key, self.pool.lanes))
            check_values(self.source.layouts.observation, None, observation)
            return CollectorState(self._lanes.recall.begin(observation), self.pool.save())

    def collect(
        self, policy: Policy, state: CollectorState, key: np.ndarray, step: int, correlation: Any = None
    ) -> Collected:
        lanes, env_seconds = self._lanes, 0.0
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
