"""Players choose the actions of one group in a pool of host envs. They need no JAX, so a worker can hold them."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from upswing.collect.controlling import ControllerPlayer
from upswing.core.spaces import MEMORY, Arrays, Layout, centred
from upswing.envs.contract import Flags, GroupArrays, Step, Transition, combined
from upswing.envs.groups import ALL
from upswing.envs.random_actions import random_actions, zero_actions
from upswing.networks.history import History

KeyData = tuple[int, int]
NO_KEY = 0, 0
KEY, NOISE, SAMPLE = "/key", ("/noise/0", "/noise/1"), ("/sample/0", "/sample/1")
"""The names of a random key, and for each of a policy's heads, of its noise and its raw sample."""


class Player(Protocol):
    """Anything that acts for all the lanes of one group."""

    def begin(self, observation: Arrays, active: Flags | None = None) -> None:
        """Start an episode in every lane. With `active`, only those envs will be stepped."""

    def act(self, key: KeyData) -> Arrays:
        """An action for each lane, in the env's own dtypes. `key` seeds any random choice."""

    def observe(self, transition: Transition, active: Flags | None = None) -> None:
        """See what the last action led to. With `active`, only those envs will be stepped again."""


class RandomPlayer:
    """Takes uniformly random legal actions."""

    def __init__(self, actions: Layout) -> None:
        self._actions = actions

    def begin(self, observation: Arrays, active: Flags | None = None) -> None:
        self.view = observation

    def act(self, key: KeyData) -> Arrays:
        return random_actions(self._actions, self.view, np.random.default_rng(np.array(key, np.uint32)))

    def observe(self, transition: Transition, active: Flags | None = None) -> None:
        self.view = transition.observation


class ZeroPlayer(RandomPlayer):
    """Does nothing: it takes the legal action that is nearest 0."""

    def act(self, key: KeyData) -> Arrays:
        return zero_actions(self._actions, self.view)


class HostPolicy(NamedTuple):
    """What acting needs of a `Policy`."""

    step: Callable[[Arrays], Arrays]
    """From a centred view with any `NOISE` or `KEY`, to the legal action with any `SAMPLE` and `MEMORY`."""
    origins: Arrays
    history: History
    actions: Layout
    takes_key: bool


class PolicyPlayer:
    """Acts with a policy, and keeps its history and its controller."""

    def __init__(self, policy: HostPolicy, controller: ControllerPlayer | None) -> None:
        self._policy, self._controller = policy, controller

    def begin(self, observation: Arrays, active: Flags | None = None) -> None:
        if self._controller:
            observation = self._controller.advise_first(observation, active)
        self.view = self._policy.history.begin(observation)

    def act(self, key: KeyData) -> Arrays:
        view = centred(self.view, origins) if (origins := self._policy.origins) else self.view
        self._outputs = self._policy.step(view | self._randomness(key))
        return self._policy.actions.in_own_types(self._outputs)

    def observe(self, transition: Transition, active: Flags | None = None) -> None:
        if self._controller:
            transition = self._controller.advise(transition, active)
        following, self._final_view = transition.observation, transition.final_observation
        if history := self._policy.history:
            self._final_view = history.follow(self.view, self._final_view, self._outputs.get(MEMORY), self._outputs)
            following = self._final_view
            if (starts := transition.starts_anew).any():
                following = history.restart(following, transition.observation, starts)
        self.view = following

    @property
    def is_memoryless(self) -> bool:
        """Whether it needs only the latest observation to act: no history, no controller and no key."""
        return not (self._policy.history or self._controller or self._policy.takes_key)

    def _randomness(self, key: KeyData) -> Arrays:
        return {KEY: np.array(key, np.uint32)} if self._policy.takes_key else {}


class RolloutRecorder(PolicyPlayer):
    """Samples a policy's actions with noise that was drawn for the whole rollout, and records each step."""

    def __init__(self, policy: HostPolicy, controller: ControllerPlayer | None, noise: Arrays) -> None:
        super().__init__(policy, controller)
        self._noise = noise
        self._rows: list[tuple[Arrays, Arrays, Arrays, object, Transition | None]] = []
        """Each step's view, the policy's outputs, the final view, the rewards, and any `Transition`."""

    def observe(self, transition: Transition, active: Flags | None = None) -> None:
        view = self.view
        super().observe(transition)
        self._rows.append((view, self._outputs, self._final_view, transition.reward, transition))

    def react(self, observations: Arrays, rewards: list[float]) -> Arrays:
        """`observe` and `act` for a memoryless player, after a step in which no episode ended."""
        self._rows.append((self.view, self._outputs, observations, rewards, None))
        self.view = observations
        return self.act(NO_KEY)

    def record(self) -> tuple[object, ...]:
        """The views, raw actions and final views, and then the rest of the `Transition`s, as [time, lane] arrays."""
        views, outputs, finals, rewards, transitions = zip(*self._rows, strict=True)
        actions = tuple(np.array([own[name] for own in outputs]) for name in SAMPLE[: len(self._noise)])
        no, yes = np.zeros(len(rewards[0]), bool), np.ones(len(rewards[0]), bool)
        rest = combined([transition[3:] if transition else (no, no, yes, None) for transition in transitions], np.array)
        return combined(views, np.array), actions, combined(finals, np.array), np.array(rewards), *rest

    def _randomness(self, key: KeyData) -> Arrays:
        return self._noise_by_step[len(self._rows)]

    @functools.cached_property
    def _noise_by_step(self) -> list[Arrays]:
        """Split when first needed, so that a worker is sent only the whole arrays."""
        return [dict(zip(self._noise, parts, strict=True)) for parts in zip(*self._noise.values(), strict=True)]


class Played(NamedTuple):
    """What the players of some envs did in a rollout, by group."""

    records: dict[str, tuple[object, ...]]
    """Each recorder's `record`."""
    views: GroupArrays
    """What to act on next."""


class RolloutDriver(NamedTuple):
    """The `Driver` of a rollout, which has a player for each group."""

    players: Mapping[str, PolicyPlayer | RandomPlayer]
    seed: int

    def act(self, time: int) -> GroupArrays:
        return {name: player.act((self.seed, time)) for name, player in self.players.items()}

    def observe(self, step: Step) -> None:
        for name, player in self.players.items():
            player.observe(step.groups[name])

    def reaction(self) -> Callable[[Arrays, list[float]], Arrays] | None:
        player = self.players.get(ALL)
        return player.react if isinstance(player, RolloutRecorder) and player.is_memoryless else None

    def result(self) -> Played:
        records = {name: x.record() for name, x in self.players.items() if isinstance(x, RolloutRecorder)}
        return Played(records, {name: player.view for name, player in self.players.items()})
