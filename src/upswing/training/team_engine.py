"""An engine for several agents. Each group has a learner of its own, and they all learn from the same episodes."""

from typing import Any

import numpy as np

from upswing.collect.episodes import Episodes, follow_episodes
from upswing.collect.team import Policies, TeamCollector
from upswing.core.errors import SettingError
from upswing.core.seeding import Stream, child_key
from upswing.envs.groups import OPPONENT, SHARED
from upswing.inference.evaluate import load_opponent
from upswing.learning.state import LearnerState
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.storage.checkpoint import RunState
from upswing.training.engine import Engine, episode_columns
from upswing.training.self_play import Snapshots


class TeamEngine(Engine):
    def create_learners(self, resuming: bool) -> Policy | Team:
        groups, envs = self.source.roster.learners, self.config.algorithm.num_envs
        if self.config.run.warm_start and len(groups) > 1:
            raise SettingError(f"warm_start needs one shared policy, but the groups here are {', '.join(groups)}.")
        self.learners = {
            name: self.create_learner(group.layouts, envs * len(group.agents), resuming, index)
            for index, (name, group) in enumerate(groups.items())
        }
        first = {name: learner.first.agent.policy for name, learner in self.learners.items()}
        self._opponent = load_opponent(self.source)
        return self._team(first)

    def create_collector(self, policy: Any) -> TeamCollector:
        algorithm = self.config.algorithm
        policies: Policies = {name: learner.first.agent.policy for name, learner in self.learners.items()}
        if self.source.roster.two_sided:
            policies[OPPONENT] = policy if self.source.settings.self_play else self._opponent
        return TeamCollector(self.source, policies, algorithm.num_envs, algorithm.rollout_steps, self.clock)

    def fresh_state(self, envs: Any) -> RunState:
        learners = {name: learner.start() for name, learner in self.learners.items()}
        episodes = {name: Episodes.begin(learner.algorithm.num_envs) for name, learner in self.learners.items()}
        snapshots = Snapshots.begin(learners[SHARED].agent.policy) if self.source.settings.self_play else None
        return RunState(learners, envs, episodes, snapshots=snapshots)

    def policy(self, state: RunState) -> Policy | Team:
        return self._team(self._policies(state))

    def sole_learner(self, state: RunState) -> LearnerState | None:
        return next(iter(state.learner.values())) if len(state.learner) == 1 else None

    def advance(self, state: RunState) -> tuple[RunState, dict[str, float]]:
        policies, progress, snapshots = self._policies(state), self.progress(state), state.snapshots
        if snapshots:
            snapshots = snapshots.updated(policies[SHARED], state.step, progress)
            policies[OPPONENT] = snapshots.draw(policies[SHARED], self.key(Stream.OPPONENT, state))
        elif self.source.roster.two_sided:
            policies[OPPONENT] = self._opponent
        key = self.key(Stream.COLLECT, state)
        collected = self.collector.collect(policies, state.collector, key, state.step, self.correlation(state))
        step = state.step + self.config.algorithm.num_envs * self.config.algorithm.rollout_steps
        learners, running, finished, warnings = {}, {}, [], state.warnings + collected.warnings
        columns: dict[str, float] = {}
        for index, (name, learner) in enumerate(self.learners.items()):
            rollout, key = collected.rollout[name], child_key(self.key(Stream.LEARN, state), index)
            ended, running[name] = follow_episodes(state.episodes[name], rollout)
            finished.append(ended)
            # A group that was absent has nothing to learn from, and Adam's momentum would move it all the same.
            if not rollout.valid.any():
                learners[name] = state.learner[name]
                continue
            learned = learner.learn(learner.algorithm.at(progress), state.learner[name], rollout, key)
            learners[name] = learned.state
            warnings += learner.warnings(learned, state.step, self.config.algorithm.num_envs)
            own = episode_columns(ended) | learner.read_metrics(learned, progress, step)
            columns |= own if len(self.learners) == 1 else {f"{column}/{name}": value for column, value in own.items()}
        row = {"step": float(step), **episode_columns(Episodes(*map(np.concatenate, zip(*finished, strict=True))))}
        row |= columns | self.time_columns() | collected.info
        return RunState(learners, collected.state, running, step, state.iteration + 1, False, snapshots, warnings), row

    def _policies(self, state: RunState) -> Policies:
        return {name: state.learner[name].agent.policy for name in self.learners}

    def _team(self, policies: Policies) -> Policy | Team:
        groups = self.source.roster.learners
        if len(groups) == 1:
            return next(iter(policies.values()))
        return Team(policies, tuple((str(agent), name) for name, group in groups.items() for agent in group.agents))
