"""The collector for several agents. It gives one rollout for each group that learns."""

from typing import Any

import numpy as np

from upswing.collect.collector import Collected, CollectorState, at_step
from upswing.collect.host import Hosted
from upswing.collect.lanes import Lanes
from upswing.collect.player import Player
from upswing.core.clock import Clock
from upswing.core.seeding import alternating, child_key, env_seeds
from upswing.envs.agents_pool import by_env
from upswing.envs.contract import Fault, blaming
from upswing.envs.groups import OPPONENT
from upswing.envs.open import OpenEnv
from upswing.networks.policy import Policy

Policies = dict[str, Any]
"""By group. A random opponent is None."""


class TeamCollector(Hosted):
    def __init__(self, source: OpenEnv, policies: Policies, envs: int, steps: int, clock: Clock) -> None:
        super().__init__(source, envs, steps, clock)
        roster = source.roster
        self._lanes = {
            name: Lanes(policies[name], envs * len(group.agents), steps, clock)
            for name, group in roster.learners.items()
        }
        self._opponent = None
        if roster.two_sided:
            opponent: Policy | None = policies[OPPONENT]
            self._opponent = Player(opponent, roster.groups[OPPONENT].layouts.action, True, clock)

    @property
    def _sides(self) -> dict[str, Lanes | Player]:
        return {**self._lanes, **({OPPONENT: self._opponent} if self._opponent else {})}

    def start(self, key: np.ndarray) -> CollectorState:
        with blaming(self.source.name, "at the start"):
            observation = self.pool.reset(alternating(env_seeds(key, self.pool.lanes)))
            views = {name: side.history.begin(observation[name]) for name, side in self._sides.items()}
            return CollectorState(views, self.pool.save())

    def collect(
        self, policy: Policies, state: CollectorState, key: np.ndarray, step: int, correlation: Any = None
    ) -> Collected:
        envs, opponent = self.pool.lanes, self._opponent
        self.begin_rollout(step)
        with self.clock.measure("acting"):
            for index, (name, lanes) in enumerate(self._lanes.items()):
                lanes.begin(policy[name], state.arrays[name], child_key(key, index), correlation)
            if opponent:
                opponent.take(policy[OPPONENT], state.arrays[OPPONENT])
            for time in range(self.steps):
                actions = {name: lanes.act() for name, lanes in self._lanes.items()}
                if opponent:
                    actions[OPPONENT] = opponent.act(np.array([key[0], time], np.uint32))
                try:
                    with self.clock.measure("env"):
                        moved = self.pool.step({name: by_env(own, envs) for name, own in actions.items()}).groups
                except Fault as fault:
                    raise fault.at(self.source.name, at_step(step, time, fault.lane or 0, envs)) from fault.__cause__
                for name, lanes in self._lanes.items():
                    lanes.record(moved[name])
                if opponent:
                    opponent.see(moved[OPPONENT].observation, moved[OPPONENT].restarts)
            rollouts = {name: lanes.rollout() for name, lanes in self._lanes.items()}
        views = {name: side.view for name, side in self._sides.items()}
        return self.collected(views, rollouts, step + self.steps * envs)
