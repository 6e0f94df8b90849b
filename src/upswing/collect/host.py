"""Collecting and evaluating on host envs, where the policies and the envs take turns at each step.

Workers hold their own players where they can, and then take a whole rollout or many episodes for one message.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable

import numpy as np

from upswing.collect.acting import Played, Player, RolloutDriver, RolloutRecorder
from upswing.collect.collector import Collected, CollectorState, Policies, at_step
from upswing.collect.evaluate import EVALUATION_ENVS, Evaluator, EvaluatorOptions, PlayRound
from upswing.collect.players import Playable, PlayerFactory
from upswing.collect.runner import play_rounds
from upswing.core.clock import Clock
from upswing.core.evaluation import Episode, Evaluation
from upswing.core.seeding import env_seeds
from upswing.core.traces import Traces
from upswing.core.types import Table
from upswing.envs.attributes import require_attributes
from upswing.envs.contract import Fault, Seeds, combined, locating_faults
from upswing.envs.driving import drive
from upswing.envs.groups import ALL, OPPONENT, with_parities
from upswing.envs.host.placement import Placement
from upswing.envs.host.restarts import AT_THE_START
from upswing.envs.host.shards import Task
from upswing.envs.host.split_pool import SplitPool
from upswing.envs.host.workload import Workload
from upswing.envs.info import InfoColumns

# The length that episodes are taken to have, where the env declares no limit.
_USUAL_LENGTH = 200
Place = tuple[int, int]
"""The round of an episode, and its env."""


class HostCollector:
    """The `Collector` for host envs."""

    def __init__(
        self, placement: Placement, clock: Clock, total_steps: int, policies: Policies, num_envs: int, steps: int
    ) -> None:
        self._name, self._groups, self._restarts = placement.env.name, placement.env.groups, placement.restarts
        self._players, self._columns = PlayerFactory(self._groups, clock), InfoColumns()
        can_act_apart = all(self._players.can_act_apart(policies[x], x, with_noise=True) for x in self._groups.learners)
        self._copies = placement.open_pool(num_envs, Workload(total_steps, steps if can_act_apart else 1))
        self._pool, self._steps, self._clock = placement.for_training(self._copies), steps, clock
        shards_can_drive = self._pool is self._copies and (self._copies.has_workers or not self._restarts.allowed)
        self._acts_apart = can_act_apart and shards_can_drive
        placement.acts_apart = can_act_apart
        self._can_save = True
        self._histories = {name: policy.history for name, policy in policies.items()}
        self._controller = next((self._players.controller_in(name, policy) for name, policy in policies.items()))

    def start(self, key: np.ndarray) -> CollectorState:
        with locating_faults(self._name, AT_THE_START):
            seeds = self._groups.seeds(key, self._pool.num_envs)
            # A small correction's effect shows only against a twin that meets the same disturbances.
            observations = self._pool.reset([seeds[i & ~1] for i in range(len(seeds))] if self._controller else seeds)
            if self._controller:
                observations = {ALL: self._controller.advise_first(observations[ALL])}
            views = {name: history.begin(observations[name]) for name, history in self._histories.items()}
            return CollectorState(observations | views, self._save())

    def restore(self, state: CollectorState, columns: Iterable[str] = ()) -> bool:
        self._columns = InfoColumns(columns)
        if state.saved_envs is not None:
            with locating_faults(self._name, "while resuming"):
                self._pool.restore(state.saved_envs[:-1] if self._controller else state.saved_envs)
            if self._controller:
                self._controller.restore(state.saved_envs[-1])
        return state.saved_envs is not None

    def collect(
        self, policies: Policies, state: CollectorState, key: np.ndarray, step: int, correlation: float | None = None
    ) -> Collected:
        self._copies.when = f"in the rollout after step {step:,}"
        with self._clock.measure("acting"):
            played = self._play(self._driver_maker(policies, state, key, correlation), step)
            rollouts = {name: self._players.rollout(name, policies[name], x) for name, x in played.records.items()}
        with locating_faults(self._name, f"after step {step + self._groups.count_steps(rollouts)}"):
            state, info = CollectorState(played.views, self._save()), self._columns.means(self._pool.take_info())
        restarts = self._restarts.take_lines()
        if self._restarts.allowed:
            info["env_restarts"] = float(len(restarts))
        return Collected(state, rollouts, info, restarts)

    def set_attributes(self, values: Table) -> None:
        with locating_faults(self._name, "while its attributes were being set"):
            self._pool.set_attributes(values)

    def saved_again(self, state: CollectorState) -> CollectorState:
        with locating_faults(self._name, "after its attributes were set"):
            return state._replace(saved_envs=state.saved_envs and self._save())

    def close(self) -> None:
        self._pool.close()

    def _save(self) -> list[str] | None:
        """Each env's state, and then that of any controller."""
        states = self._pool.save() if self._can_save else None
        self._can_save = states is not None
        if not (states and self._controller):
            return states
        return [*states, own] if (own := self._controller.save()) else None

    def _driver_maker(
        self, policies: Policies, state: CollectorState, key: np.ndarray, correlation: float | None
    ) -> Callable[[slice], RolloutDriver]:
        """A function that gives the driver of some of the envs, with their part of the noise and of the views."""
        learners = {}
        for name, own_key in self._groups.learner_keys(key).items():
            shape = self._steps, self._pool.num_envs * len(self._groups.by_name[name].agents)
            noise = self._players.noise(name, policies[name], shape, own_key, correlation)
            learners[name] = self._players.on_host(name, policies[name], with_noise=True), noise

        def driver_for(envs: slice) -> RolloutDriver:
            sizes = {name: len(group.agents) for name, group in self._groups.by_name.items()}
            lanes = {name: slice(envs.start * size, envs.stop * size) for name, size in sizes.items()}
            recorders = {
                name: RolloutRecorder(policy, self._controller, {part: x[:, lanes[name]] for part, x in noise.items()})
                for name, (policy, noise) in learners.items()
            }
            players = recorders | self._players.opponents(policies.get(OPPONENT))
            for name, player in players.items():
                player.view = {leaf: np.asarray(array)[lanes[name]] for leaf, array in state.arrays[name].items()}
            return RolloutDriver(players, int(key[0]))

        return driver_for

    def _play(self, driver_for: Callable[[slice], RolloutDriver], step: int) -> Played:
        started, num_envs = time.perf_counter(), self._pool.num_envs
        try:
            if self._acts_apart:
                parts, acting = zip(*self._copies.drive_apart(driver_for, self._steps), strict=True)
            else:
                parts, acting = zip(drive(driver_for(slice(0, num_envs)), self._steps, self._pool), strict=True)
        except Fault as fault:
            when = at_step(step, fault.step - 1, fault.copy or 0, num_envs) if fault.step else self._copies.when
            raise fault.at(self._name, when) from fault.__cause__
        self._clock.add("env", time.perf_counter() - started - acting[0])
        if len(parts) == 1:
            return parts[0]
        records, views = zip(*parts, strict=True)
        return Played(combined(records, functools.partial(np.concatenate, axis=1)), combined(views))


class HostEvaluator(Evaluator):
    """The `Evaluator` for host envs. It borrows training's only copy, or makes its own when it first needs them."""

    most_rounds_at_once = 32

    def __init__(self, placement: Placement, clock: Clock, options: EvaluatorOptions) -> None:
        super().__init__(placement.env, clock, options)
        self._placement, self._players = placement, PlayerFactory(placement.env.groups, clock)
        self._own_pool: SplitPool | None = None
        self._attributes: Table = {}
        self._expected = 0
        self._begun: tuple[list[int], int] | None = None
        """The seeds and the cap of the episodes that workers have begun ahead of `evaluate`."""

    def expect(self, episodes: int) -> None:
        self._expected = episodes
        if episodes and not self._placement.lender:
            self._placement.start_early(*self._needs(episodes, self._placement.acts_apart))

    def begin(self, policy: Playable, episodes: int, key: np.ndarray) -> Callable[[], bool] | None:
        # `_prepare` would send the attributes to workers that are busy.
        if self._attributes or not (self._placement.trains_in_parallel and self._can_act_apart(policy)):
            return None
        seeds = self._env.groups.seeds(key, episodes)
        with self._playing(seeds):
            pool = self._pool_for(episodes, can_act_apart=True)
            first, cap = self._first_rounds(pool.num_envs, seeds)
            places = _places(len(first), pool.num_envs, spread=True)
            if not all(pool.is_in_a_worker(env) for _, env in places):
                return None
            players = self._players.players(policy, False, self._options.opponent)
            pool.begin(self._tasks(players, dict(zip(places, first, strict=True)), pool.num_envs, cap, None))
        self._begun = first, cap
        return pool.is_busy

    def evaluate(
        self, policy: Playable, episodes: int, key: np.ndarray, sample: bool = False, traces: Traces | None = None
    ) -> Evaluation:
        before = self._placement.restarts.count
        evaluation = super().evaluate(policy, episodes, key, sample, traces)
        return dataclasses.replace(evaluation, restarts=self._placement.restarts.count - before)

    def set_attributes(self, values: Table) -> None:
        require_attributes(self._env.instance, self._env.name, values)
        self._attributes |= values

    def close(self) -> None:
        self._placement.close_early_workers()
        if self._own_pool and self._env.can_be_copied:
            pool, self._own_pool = self._own_pool, None
            pool.close()

    def _prepare(self, policy: Playable, sample: bool, episodes: int, traces: Traces | None) -> tuple[int, PlayRound]:
        can_act_apart = not sample and traces is None and self._can_act_apart(policy)
        pool = lender.lend() if (lender := self._placement.lender) else self._pool_for(episodes, can_act_apart)
        if self._attributes:
            pool.set_attributes(self._attributes)
        pool.when, players = "in an evaluation", self._players.players(policy, sample, self._options.opponent)
        traces, width = None if self._env.groups.multi_agent else traces, pool.num_envs

        def play(seeds: list[int], cap: int) -> list[Episode]:
            places = _places(len(seeds), width, spread=self._env.can_be_copied)
            task_for = self._tasks(players, dict(zip(places, seeds, strict=True)), width, cap, traces)
            if self._begun:
                assert self._begun == (seeds, cap)
                self._begun, parts = None, pool.results()
            else:
                parts = pool.run(task_for) if can_act_apart else [task_for(slice(None))(pool)]
            by_round = [combined(row) for row in zip(*parts, strict=True)]
            played = [by_round[index][env] for index, env in places]
            # An episode that a restart dropped is replaced by one with a new seed.
            old = [seed for seed, episode in zip(seeds, played, strict=True) if episode is None]
            new = with_parities([env_seeds(np.array([seed]), 1)[0] for seed in old], old)
            replacements = iter(play(new, cap) if new else ())
            return [episode or next(replacements) for episode in played]

        return width, play

    def _can_act_apart(self, policy: Playable) -> bool:
        return not self._placement.restarts.allowed and all(
            self._players.can_act_apart(policy, name, with_noise=False) for name in self._env.groups.learners
        )

    def _tasks(
        self, players: dict[str, Player], seeds: dict[Place, int], num_envs: int, cap: int, traces: Traces | None
    ) -> Callable[[slice], Task]:
        """A function that gives the task of some of the envs, which is to play their episodes of every round."""
        rounds: list[Seeds] = [[seeds.get((x, env)) for env in range(num_envs)] for x in range(max(seeds)[0] + 1)]
        play = functools.partial(play_rounds, self._env.groups, players)
        return lambda envs: functools.partial(play, [x[envs] for x in rounds], cap, traces)

    def _pool_for(self, episodes: int, can_act_apart: bool) -> SplitPool:
        """Its own pool, which is made again if more copies would now be of use."""
        num_envs, work = self._needs(max(episodes, self._expected), can_act_apart)
        if self._own_pool and self._own_pool.num_envs < num_envs:
            self.close()
        self._own_pool = self._own_pool or self._placement.open_pool(num_envs, work)
        return self._own_pool

    def _needs(self, episodes: int, can_act_apart: bool) -> tuple[int, Workload]:
        """The number of copies for this many episodes, and their work."""
        most = self._options.max_envs or max(EVALUATION_ENVS, self._placement.training_envs)
        length = self._cap or _USUAL_LENGTH
        return min(episodes, most), Workload((episodes + self._expected) * length, length if can_act_apart else 1)


def _places(episodes: int, num_envs: int, spread: bool) -> list[Place]:
    """A last round that is not full can be spread, so that workers share it, and a lone episode goes to one of them."""
    whole, rest = divmod(episodes, num_envs)
    last = [(whole, (index + 1) * num_envs // rest - 1 if spread else index) for index in range(rest)]
    return [divmod(index, num_envs) for index in range(whole * num_envs)] + last
