"""Collecting and evaluating on host envs, where the policies and the envs take turns at each step."""

import dataclasses
import time
from collections.abc import Iterable

import numpy as np

from upswing.collect.collector import Collected, CollectorState, Policies, at_step
from upswing.collect.evaluate import EVALUATION_ENVS, Evaluation, Evaluator
from upswing.collect.players import PlayerFactory
from upswing.collect.recorder import RolloutRecorder
from upswing.collect.runner import Episode, EpisodeRunner
from upswing.core.clock import Clock
from upswing.core.seeding import env_seeds
from upswing.envs.contract import Fault, Pool, locating_faults
from upswing.envs.groups import OPPONENT, with_parities
from upswing.envs.host.lendable_pool import LendablePool
from upswing.envs.host.placement import Placement
from upswing.envs.host.restarts import AT_THE_START, Restarts
from upswing.envs.host.split_pool import SplitPool
from upswing.envs.info import InfoColumns
from upswing.networks.policy import Policy
from upswing.networks.team import Team


class HostCollector:
    """The `Collector` for host envs. It steps `copies`, through `lender` if evaluation borrows them."""

    def __init__(
        self,
        copies: SplitPool,
        lender: LendablePool | None,
        policies: Policies,
        steps: int,
        restarts: Restarts,
        clock: Clock,
    ) -> None:
        self._copies, self._steps, self._restarts, self._clock = copies, steps, restarts, clock
        self._name, self._groups = copies.name, copies.groups
        self._pool: Pool = lender or copies
        self._histories = {name: policy.history for name, policy in policies.items()}
        self._recorders = {
            name: RolloutRecorder(policies[name], copies.num_envs * len(group.agents), steps, clock)
            for name, group in self._groups.learners.items()
        }
        self._players, self._columns = PlayerFactory(self._groups, True, clock), InfoColumns()

    def start(self, key: np.ndarray) -> CollectorState:
        with locating_faults(self._name, AT_THE_START):
            observations = self._pool.reset(self._groups.seeds(key, self._pool.num_envs))
            views = {name: history.begin(observations[name]) for name, history in self._histories.items()}
            return CollectorState(observations | views, self._pool.save())

    def restore(self, state: CollectorState, columns: Iterable[str] = ()) -> bool:
        self._columns = InfoColumns(columns)
        if state.saved_envs is not None:
            with locating_faults(self._name, "while resuming"):
                self._pool.restore(state.saved_envs)
        return state.saved_envs is not None

    def collect(
        self, policies: Policies, state: CollectorState, key: np.ndarray, step: int, correlation: float | None = None
    ) -> Collected:
        self._copies.when = f"in the rollout after step {step:,}"
        recorders, opponent, env_seconds = self._recorders, None, 0.0
        with self._clock.measure("acting"):
            for name, own_key in self._groups.learner_keys(key).items():
                recorders[name].begin(policies[name], state.arrays[name], own_key, correlation)
            if self._groups.two_sided:
                opponent = self._players.player(OPPONENT, policies.get(OPPONENT))
                opponent.view = state.arrays[OPPONENT]
            for index in range(self._steps):
                actions = {name: recorder.act() for name, recorder in recorders.items()}
                if opponent:
                    actions[OPPONENT] = opponent.act(np.array([key[0], index], np.uint32))
                started = time.perf_counter()
                try:
                    transitions = self._pool.step(actions).groups
                except Fault as fault:
                    when = at_step(step, index, fault.copy or 0, self._pool.num_envs)
                    raise fault.at(self._name, when) from fault.__cause__
                env_seconds += time.perf_counter() - started
                for name, recorder in recorders.items():
                    recorder.record(transitions[name])
                if opponent:
                    opponent.observe(transitions[OPPONENT])
            self._clock.add("env", env_seconds)
            rollouts = {name: recorder.rollout() for name, recorder in recorders.items()}
        views = {name: x.view for name, x in recorders.items()} | ({OPPONENT: opponent.view} if opponent else {})
        with locating_faults(self._name, f"after step {step + self._groups.count_steps(rollouts)}"):
            state, info = CollectorState(views, self._pool.save()), self._columns.means(self._pool.take_info())
        restarts = self._restarts.take_lines()
        if self._restarts.allowed:
            info["env_restarts"] = float(len(restarts))
        return Collected(state, rollouts, info, restarts)

    def close(self) -> None:
        self._pool.close()


class HostEvaluator(Evaluator):
    """The `Evaluator` for host envs. It borrows the copy of `lender`, or makes up to `max_envs` when first asked."""

    def __init__(
        self,
        placement: Placement,
        lender: LendablePool | None,
        max_steps: int | None,
        max_envs: int | None,
        opponent: Policy | None,
        clock: Clock,
    ) -> None:
        super().__init__(placement.env, max_steps, clock)
        self._placement, self._lender, self._max_envs, self._opponent = placement, lender, max_envs, opponent
        self._players = [PlayerFactory(self._env.groups, sample, clock) for sample in (False, True)]
        self._own_pool: SplitPool | None = None

    def evaluate(self, policy: Policy | Team, episodes: int, key: np.ndarray, sample: bool = False) -> Evaluation:
        before = self._placement.restarts.count
        evaluation = super().evaluate(policy, episodes, key, sample)
        return dataclasses.replace(evaluation, restarts=self._placement.restarts.count - before)

    def close(self) -> None:
        if self._own_pool and self._env.can_be_copied:
            pool, self._own_pool = self._own_pool, None
            pool.close()

    def _prepare(self, episodes: int) -> int:
        if self._lender:
            self._pool = self._lender.lend()
        else:
            num_envs = min(episodes, self._max_envs or EVALUATION_ENVS)
            self._pool = self._own_pool = self._own_pool or self._placement.open_pool(num_envs)
        self._pool.when = "in an evaluation"
        return self._pool.num_envs

    def _play_round(
        self, policy: Policy | Team, sample: bool, seeds: list[int], wanted: int, cap: int
    ) -> list[Episode]:
        runner = EpisodeRunner(
            self._env, self._pool, self._players[sample].players(policy, self._opponent), seeds, wanted
        )
        for _ in runner.steps(cap):
            pass
        episodes, dropped = runner.episodes(), np.flatnonzero(runner.dropped).tolist()
        # An episode that a restart dropped is replaced by one with a new seed.
        old = [seeds[index] for index in dropped]
        new = with_parities([env_seeds(np.array([seed]), 1)[0] for seed in old], old)
        for index, episode in zip(dropped, self._play(policy, sample, len(seeds), new, cap), strict=True):
            episodes[index] = episode
        return episodes
