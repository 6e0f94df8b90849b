"""Players, which act in a pool of host envs and learn nothing: a policy under evaluation, or an opponent."""

import functools
from typing import Protocol

import jax
import numpy as np
from jax.tree_util import PyTreeDef
from jaxtyping import Array

from upswing.core.clock import Clock
from upswing.core.programs import Program, as_key
from upswing.core.spaces import Arrays, Layout
from upswing.envs.contract import Transition
from upswing.envs.groups import OPPONENT, AgentGroups
from upswing.envs.random_actions import random_actions
from upswing.networks.policy import Memory, Policy
from upswing.networks.team import Team


class Player(Protocol):
    """Anything that acts for all the lanes of one group."""

    def begin(self, observation: Arrays) -> None:
        """Start an episode in every lane."""

    def act(self, key: np.ndarray) -> Arrays:
        """An action for each lane, in the env's own dtypes. Any randomness comes from `key`."""

    def observe(self, transition: Transition) -> None:
        """See what the last action led to."""


class RandomPlayer:
    """Takes uniformly random legal actions."""

    def __init__(self, actions: Layout) -> None:
        self._actions = actions

    def begin(self, observation: Arrays) -> None:
        self.view = observation

    def act(self, key: np.ndarray) -> Arrays:
        return random_actions(self._actions, self.view, np.random.default_rng(key))

    def observe(self, transition: Transition) -> None:
        self.view = transition.observation


@functools.partial(jax.jit, static_argnums=(0, 1))
def _decide(structure: PyTreeDef, sample: bool, leaves: list[Array], view: Arrays, key: Array) -> tuple[Arrays, Memory]:
    return jax.tree.unflatten(structure, leaves).decide(view, as_key(key) if sample else None)


class PolicyPlayer:
    """Acts with a policy, and keeps its memory and stacked frames."""

    def __init__(self, policy: Policy, decide: Program) -> None:
        self._decide, self._leaves, self._history = decide, jax.device_put(jax.tree.leaves(policy)), policy.history
        self._in_env_types, self._centred = policy.in_env_types, jax.device_get(policy.encoder).centred

    def begin(self, observation: Arrays) -> None:
        self.view = self._history.begin(observation)

    def act(self, key: np.ndarray) -> Arrays:
        actions, self._memory = self._decide(self._leaves, self._centred(self.view), key)
        return self._in_env_types(actions)

    def observe(self, transition: Transition) -> None:
        view = transition.observation
        if history := self._history:
            view = history.restart(history.follow(self.view, view, self._memory), view, transition.starts_anew)
        self.view = view


class PlayerFactory:
    """Makes the players of an env's groups, and compiles only once for each group.

    An opponent always samples its actions, so that two fixed policies do not replay one game.
    """

    def __init__(self, groups: AgentGroups, sample: bool, clock: Clock) -> None:
        self._groups, self._sample, self._clock = groups, sample, clock
        self._programs: dict[str, Program] = {}

    def player(self, name: str, policy: Policy | None) -> PolicyPlayer | RandomPlayer:
        if policy is None:
            return RandomPlayer(self._groups.by_name[name].spec.action)
        if name not in self._programs:
            sample = self._sample or name not in self._groups.learners
            self._programs[name] = Program(_decide, self._clock, jax.tree.structure(policy), sample)
        return PolicyPlayer(policy, self._programs[name])

    def players(self, policy: Policy | Team, opponent: Policy | None) -> dict[str, Player]:
        """A player for every group. With no `opponent`, the other side of a game acts at random."""
        players: dict[str, Player] = {
            name: self.player(name, policy[group.agents[0]] if isinstance(policy, Team) else policy)
            for name, group in self._groups.learners.items()
        }
        return players | ({OPPONENT: self.player(OPPONENT, opponent)} if self._groups.two_sided else {})
