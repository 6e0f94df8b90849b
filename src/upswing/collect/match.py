"""One whole episode in each env of a pool, a step at a time, for scoring or for watching."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from upswing.collect.player import Player
from upswing.core.clock import Clock
from upswing.envs.agents_pool import by_env
from upswing.envs.contract import blaming, check_values
from upswing.envs.groups import OPPONENT, SHARED
from upswing.envs.open import OpenEnv
from upswing.networks.policy import Policy
from upswing.networks.team import Team


class Played(NamedTuple):
    """One episode."""

    total: float
    length: int
    capped: bool
    terminated: bool
    agents: dict[str, float]
    """With several agents, the return of each that the policy played. `total` is their mean."""

    @classmethod
    def each(cls, *columns: np.ndarray) -> list["Played"]:
        """From an array for each field, for envs of one agent."""
        return [cls._make((*row, {})) for row in zip(*(column.tolist() for column in columns), strict=True)]


def in_episode(step: int) -> str:
    return f"at step {step} of an evaluation episode"


class Match:
    """`steps` yields at the start and after every step. Then `played` has the results, but for those `dropped`."""

    def __init__(self, source: OpenEnv, like: Policy, sample: bool, clock: Clock) -> None:
        self.source, self._player = source, Player(like, like.action_layout, sample, clock)
        self.played: list[Played] = []

    def steps(self, pool: Any, policy: Policy, seeds: list[int], wanted: int, cap: int) -> Iterator[None]:
        layout, player, observation = self.source.layouts.observation, self._player, pool.reset(seeds)
        check_values(layout, None, observation)
        player.take(policy, player.history.begin(observation))
        returns, lengths, active = np.zeros(len(seeds)), np.zeros(len(seeds), int), np.arange(len(seeds)) < wanted
        terminated, self.dropped = np.zeros((2, len(seeds)), bool)
        yield
        for time in range(cap):
            actions = player.act(np.array([seeds[0], time], np.uint32))
            with blaming(self.source.name, in_episode(time + 1)):
                moved = pool.step(actions, active)
                check_values(layout, moved.reward, moved.observation)
            player.see(moved.observation, moved.restarts)
            returns += np.where(active, moved.reward, 0)
            lengths += active
            terminated |= active & moved.terminated
            self.dropped |= active & moved.dropped
            active = active & ~(moved.terminated | moved.truncated)
            yield
            if not active.any():
                break
        self.played = Played.each(returns, lengths, active, terminated)


class TeamMatch:
    """A `Match` of several agents. An opponent draws its actions, so that two fixed policies do not replay one game."""

    def __init__(
        self, source: OpenEnv, like: Policy | Team, opponent: Policy | None, sample: bool, clock: Clock
    ) -> None:
        self.source, self.roster, self._opponent = source, source.roster, opponent
        self._players = {
            name: Player(
                policy, self.roster.groups[name].layouts.action, sample or name not in self.roster.learners, clock
            )
            for name, policy in self._policies(like).items()
        }
        self.played: list[Played] = []

    def steps(self, pool: Any, policy: Policy | Team, seeds: list[int], wanted: int, cap: int) -> Iterator[None]:
        observation, envs = pool.reset(seeds), len(seeds)
        for name, own in self._policies(policy).items():
            self._players[name].take(own, self._players[name].history.begin(observation[name]))
        # Each agent's return, and the number of steps in which it acted.
        totals = {name: np.zeros((2, envs, len(group.agents))) for name, group in self.roster.learners.items()}
        lengths, active = np.zeros(envs, int), np.arange(envs) < wanted
        terminated, self.dropped = np.zeros((2, envs), bool)
        yield
        for time in range(cap):
            actions = {
                name: by_env(player.act(np.array([seeds[0], time * len(self._players) + index], np.uint32)), envs)
                for index, (name, player) in enumerate(self._players.items())
            }
            with blaming(self.source.name, in_episode(time + 1)):
                moved, over = step = pool.step(actions, active)
            self.dropped |= active & step.dropped
            for name, player in self._players.items():
                player.see(moved[name].observation, moved[name].restarts)
            for name, total in totals.items():
                total += np.reshape([moved[name].reward, moved[name].valid], total.shape)
            lengths += active
            # An episode terminated if none of its last agents was merely cut short.
            cut = [(one.truncated & ~one.terminated).reshape(envs, -1).any(axis=1) for one in moved.values()]
            terminated |= active & over & ~np.any(cut, axis=0)
            active = active & ~over
            yield
            if not active.any():
                break
        self.played = []
        for env, seed in enumerate(seeds):
            seats = self.roster.seats(swapped=self.roster.two_sided and bool(seed % 2))
            rows = [row for name, total in totals.items() for row in zip(seats[name], *total[:, env], strict=True)]
            agents = {str(agent): float(earned) for agent, earned, acted in rows if acted}
            mean = sum(agents.values()) / max(len(agents), 1)
            self.played.append(Played(mean, int(lengths[env]), bool(active[env]), bool(terminated[env]), agents))

    def _policies(self, policy: Policy | Team) -> dict[str, Policy | None]:
        if self.roster.two_sided:
            assert isinstance(policy, Policy)
            return {SHARED: policy, OPPONENT: self._opponent}
        groups = self.roster.groups.items()
        return {name: policy[group.agents[0]] if isinstance(policy, Team) else policy for name, group in groups}


def open_match(source: OpenEnv, like: Any, opponent: Policy | None, sample: bool, clock: Clock) -> Match | TeamMatch:
    return (
        TeamMatch(source, like, opponent, sample, clock)
        if source.kind == "agents"
        else Match(source, like, sample, clock)
    )
