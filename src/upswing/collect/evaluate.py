"""Evaluating a policy on whole episodes. Each one that starts is played to its end, so short ones are not favoured."""

import abc
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from upswing.collect.players import Playable
from upswing.core.clock import Clock
from upswing.core.evaluation import Episode, Evaluation
from upswing.core.traces import Traces
from upswing.core.types import Table
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.contract import locating_faults
from upswing.envs.host.global_streams import seeded_streams
from upswing.networks.policy import Policy

PlayRound = Callable[[list[int], int], list[Episode]]
"""Plays an episode for each seed, for up to a number of steps."""
EVALUATION_ENVS = 10
# With no limit given, an episode that outlasts the long cap counts as endless. All are then cut at the short one.
_SHORT_CAP, _LONG_CAP = 10_000, 200_000


class EvaluatorOptions(NamedTuple):
    max_steps: int | None
    """Where to cut the episodes of an env that has no time limit."""
    max_envs: int | None
    opponent: Policy | None


class Evaluator(abc.ABC):
    """Plays episodes in rounds, and decides where to cut those that do not end. Each backend has a subclass."""

    most_rounds_at_once = 1

    def __init__(self, env: OpenEnv, clock: Clock, options: EvaluatorOptions) -> None:
        self._env, self._clock, self._options, self._cap = env, clock, options, env.time_limit or options.max_steps
        self._found_caps: dict[int, int] = {}
        self._warned = False

    @abc.abstractmethod
    def _prepare(self, policy: Playable, sample: bool, episodes: int, traces: Traces | None) -> tuple[int, PlayRound]:
        """Get envs ready. Gives the episodes in a round, and the function that plays up to `most_rounds_at_once`."""

    @abc.abstractmethod
    def set_attributes(self, values: Table) -> None:
        """Have every later episode played on an env with these attributes."""

    def expect(self, episodes: int) -> None:  # noqa: B027
        """Be told that several evaluations will come, of up to this many episodes."""

    def begin(self, policy: Playable, episodes: int, key: np.ndarray) -> Callable[[], bool] | None:
        """Have workers start on an evaluation, if they can play all of it while this process trains.

        Then it gives a function that says whether they are still playing, and the same `evaluate` must come next.
        """
        return None

    def close(self) -> None:  # noqa: B027
        """Close the copies that it made. A later evaluation makes new ones."""

    def evaluate(
        self, policy: Playable, episodes: int, key: np.ndarray, sample: bool = False, traces: Traces | None = None
    ) -> Evaluation:
        """Play the episodes that `key` seeds, with the deterministic policy, or the stochastic one with `sample`.

        Their steps are kept in `traces`, if the env has one agent and is stepped from Python.
        """
        seeds = self._env.groups.seeds(key, episodes)
        with self._playing(seeds):
            play = functools.partial(self._in_rounds, *self._prepare(policy, sample, episodes, traces))
            played = list(play(seeds, self._cap)) if self._cap else self._play_unlimited(play, seeds)
            result = Evaluation.of(played)
        if traces is not None:
            traces.places = [episode.trace for episode in played if episode.trace is not None]
        if result.capped and not self._warned:
            self._warned = True
            further = "" if self._cap else f", since not all of them end within {_LONG_CAP:,}"
            logging.getLogger("upswing").warning(
                f"{result.capped} of {episodes} evaluation episodes had not ended after {max(result.lengths):,} steps "
                f"and were cut there{further}. Set max_episode_steps to give the env a time limit, or eval_max_steps "
                "to move this cap."
            )
        return result

    @property
    def longest_episode(self) -> int:
        return self._cap or _LONG_CAP

    def cut_at(self, steps: int) -> None:
        """Cut all later episodes here."""
        self._cap = steps

    def repeats(self, policy: Playable, earlier: Evaluation, key: np.ndarray, sample: bool = False) -> bool:
        """Whether the first round of an `earlier` evaluation gives the same returns when it is played again."""
        count = min(len(earlier.returns), self._options.max_envs or EVALUATION_ENVS)
        again = self.evaluate(policy, count, key, sample)
        return bool(earlier.restarts or again.restarts or np.allclose(again.returns, earlier.returns[:count], atol=0))

    @contextlib.contextmanager
    def _playing(self, seeds: list[int]) -> Iterator[None]:
        faults = locating_faults(self._env.name, "in an evaluation")
        # An env may seed or draw from the global streams, which training's envs must find as they left them.
        with self._clock.measure("evaluating"), seeded_streams(seeds[0]), faults:
            yield

    def _first_rounds(self, num_envs: int, seeds: list[int]) -> tuple[list[int], int]:
        """The arguments with which `evaluate` will first call its `PlayRound`."""
        if self._cap:
            return seeds[: num_envs * self.most_rounds_at_once], self._cap
        return seeds[:num_envs], self._found_caps.get(seeds[0], _SHORT_CAP)

    def _in_rounds(self, num_envs: int, play_round: PlayRound, seeds: list[int], cap: int) -> Iterator[Episode]:
        first, most = 0, num_envs * self.most_rounds_at_once
        while first < len(seeds):
            # With no limit the first cut episode makes the rest useless, so the rounds start small.
            count = most if self._cap else min(max(first, num_envs), most)
            yield from play_round(seeds[first : first + count], cap)
            first += count

    def _play_unlimited(self, play: Callable[[list[int], int], Iterator[Episode]], seeds: list[int]) -> list[Episode]:
        """Play whole episodes if they all end within the long cap, and otherwise cut them all at the short one.

        The first that outlasts the short cap is played on alone to find out, and the answer is kept for these seeds.
        """
        short, played = play(seeds, _SHORT_CAP), []
        if seeds[0] not in self._found_caps:
            played = list(_until_first_cut(short))
            if not played[-1].capped:
                return played
            ends = not next(play([seeds[len(played) - 1]], _LONG_CAP)).capped
            self._found_caps[seeds[0]] = _LONG_CAP if ends else _SHORT_CAP
        if self._found_caps[seeds[0]] == _LONG_CAP:
            whole = list(_until_first_cut(play(seeds, _LONG_CAP)))
            if not whole[-1].capped:
                return whole
            self._found_caps[seeds[0]] = _SHORT_CAP
        return [*played, *short]


def _until_first_cut(episodes: Iterator[Episode]) -> Iterator[Episode]:
    for episode in episodes:
        yield episode
        if episode.capped:
            return
