"""Evaluating a policy on whole episodes. Each one that starts is played to its end, so short ones are not favoured."""

import abc
import collections
import functools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from upswing.collect.players import Playable
from upswing.collect.runner import MOST_INFO_FIELDS, Episode
from upswing.core.clock import Clock
from upswing.core.traces import Traces
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.contract import locating_faults
from upswing.envs.host.global_streams import seeded_streams
from upswing.networks.policy import Policy

PlayRound = Callable[[list[int], int], list[Episode]]
"""Plays an episode for each seed, side by side, for up to a number of steps."""
EVALUATION_ENVS = 10
# With no limit given, an episode that outlasts the long cap counts as endless. All are then cut at the short one.
_SHORT_CAP, _LONG_CAP = 10_000, 200_000


@dataclass(frozen=True)
class Evaluation:
    """The results of some whole episodes."""

    returns: list[float]
    lengths: list[int]
    capped: int
    """How many episodes were cut because they did not end. They are the longest."""
    agent_returns: dict[str, float] = field(default_factory=dict)
    """With several agents, each one's mean return. An episode's entry in `returns` is the mean over its agents."""
    terminated: float = 0.0
    """The share of episodes that ended by termination, and not at a time limit."""
    restarts: int = 0
    """How often a crashed simulator was made again. Another episode took the place of the one that it lost."""
    info: dict[str, float] = field(default_factory=dict)
    """Each numeric field of `info`, as its mean over all the steps that gave a finite value for it."""
    episode_info: dict[str, list[float | None]] = field(default_factory=dict, repr=False)
    """Each field's mean in each episode, or None where the episode never gave it."""
    info_steps: dict[str, list[int]] = field(default_factory=dict, repr=False)
    """The number of steps behind each of those means."""
    terminations: list[bool] = field(default_factory=list, repr=False)
    """Whether each episode terminated."""

    @classmethod
    def of(cls, episodes: list[Episode]) -> "Evaluation":
        returns, lengths, capped, terminated, agents, infos, _ = zip(*episodes, strict=True)
        names = dict.fromkeys(name for episode in agents for name in episode)
        means = {name: float(np.mean([episode[name] for episode in agents if name in episode])) for name in names}
        commonest = collections.Counter(name for info in infos for name in info).most_common(MOST_INFO_FIELDS)
        fields = {name: [info.get(name, (None, 0)) for info in infos] for name, _ in sorted(commonest)}
        steps = {name: [count for _, count in pairs] for name, pairs in fields.items()}
        by_episode = {name: [mean for mean, _ in pairs] for name, pairs in fields.items()}
        info = {name: float(np.average([x or 0 for x in by_episode[name]], weights=steps[name])) for name in fields}
        return cls(
            list(returns),
            list(lengths),
            sum(capped),
            means,
            sum(terminated) / len(episodes),
            info=info,
            episode_info=by_episode,
            info_steps=steps,
            terminations=list(terminated),
        )

    @property
    def mean_return(self) -> float:
        return float(np.mean(self.returns))

    @property
    def standard_error(self) -> float | None:
        count = len(self.returns)
        return float(np.std(self.returns, ddof=1)) / math.sqrt(count) if count > 1 else None

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.3g} (standard error)"
        agents = "".join(f"\n  {name}: {value:.6g}" for name, value in self.agent_returns.items())
        ended = f", {100 * self.terminated:.3g}% terminated" if self.terminated else ""
        cut = f", {self.capped} cut at {max(self.lengths):,} steps" if self.capped else ""
        lost = f", {self.restarts} replaced after a restart" if self.restarts else ""
        return f"{self.mean_return:.6g}{error} over {len(self.returns)} episodes{ended}{cut}{lost}{agents}"


class EvaluatorOptions(NamedTuple):
    max_steps: int | None
    """Where to cut the episodes of an env that has no time limit."""
    max_envs: int | None
    opponent: Policy | None


class Evaluator(abc.ABC):
    """Plays episodes in rounds, and decides where to cut those that do not end. Each backend has a subclass."""

    def __init__(self, env: OpenEnv, clock: Clock, options: EvaluatorOptions) -> None:
        self._env, self._clock, self._options, self._cap = env, clock, options, env.time_limit or options.max_steps
        self._found_caps: dict[int, int] = {}
        self._warned = False

    @abc.abstractmethod
    def _prepare(self, policy: Playable, sample: bool, episodes: int, traces: Traces | None) -> tuple[int, PlayRound]:
        """Get envs ready. Gives the most episodes that one round can play, and the function that plays it."""

    def close(self) -> None:  # noqa: B027
        """Close the copies that it made. A later evaluation makes new ones."""

    def evaluate(
        self, policy: Playable, episodes: int, key: np.ndarray, sample: bool = False, traces: Traces | None = None
    ) -> Evaluation:
        """Play the episodes that `key` seeds, with the deterministic policy, or the stochastic one with `sample`.

        Their steps are kept in `traces`, if the env has one agent and is stepped from Python.
        """
        seeds = self._env.groups.seeds(key, episodes)
        # An env may seed or draw from the global streams, which training's envs must find as they left them.
        with self._clock.measure("evaluating"), seeded_streams(seeds[0]):
            with locating_faults(self._env.name, "in an evaluation"):
                play = functools.partial(_in_rounds, *self._prepare(policy, sample, episodes, traces))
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

    def repeats(self, policy: Playable, earlier: Evaluation, key: np.ndarray, sample: bool = False) -> bool:
        """Whether the first round of an `earlier` evaluation gives the same returns when it is played again."""
        count = min(len(earlier.returns), self._options.max_envs or EVALUATION_ENVS)
        again = self.evaluate(policy, count, key, sample)
        return bool(earlier.restarts or again.restarts or np.allclose(again.returns, earlier.returns[:count], atol=0))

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


def _in_rounds(num_envs: int, play_round: PlayRound, seeds: list[int], cap: int) -> Iterator[Episode]:
    for first in range(0, len(seeds), num_envs):
        yield from play_round(seeds[first : first + num_envs], cap)


def _until_first_cut(episodes: Iterator[Episode]) -> Iterator[Episode]:
    for episode in episodes:
        yield episode
        if episode.capped:
            return
