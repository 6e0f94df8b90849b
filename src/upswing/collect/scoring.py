"""Whole episodes for evaluation. Every episode that starts is played to its end, so short ones are not favoured."""

import functools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from upswing.collect.match import Played, in_episode, open_match
from upswing.core.clock import Clock
from upswing.core.programs import as_key
from upswing.core.seeding import alternating, env_seeds
from upswing.core.spaces import MASK
from upswing.envs.contract import Fault, blaming, find_fault
from upswing.envs.global_streams import seeded_streams
from upswing.envs.jax_env import CompiledEnv
from upswing.envs.open import OpenEnv
from upswing.envs.placement import open_pool
from upswing.envs.spec import NO_LEGAL_ACTION
from upswing.envs.tracing import EnvProgram
from upswing.networks.policy import Policy

_LANES = 10
# With no limit given, an episode that outlasts the long cap counts as endless. All are then cut at the short one.
_SHORT_CAP, _LONG_CAP = 10_000, 200_000


@dataclass(frozen=True)
class Evaluation:
    returns: list[float]
    lengths: list[int]
    capped: int
    """How many episodes were cut because they did not end. They are the longest."""
    agent_returns: dict[str, float] = field(default_factory=dict)
    """With several agents, each one's mean return. An episode's entry in `returns` is the mean over its agents."""
    terminated: float = 0.0
    """The share of episodes that ended by termination, and not at a time limit."""
    restarts: int = 0
    """How often a broken simulator was made again. Another episode took the place of the one that it lost."""

    @classmethod
    def of(cls, episodes: list[Played]) -> "Evaluation":
        returns, lengths, capped, terminated, agents = zip(*episodes, strict=True)
        names = dict.fromkeys(name for episode in agents for name in episode)
        means = {name: float(np.mean([episode[name] for episode in agents if name in episode])) for name in names}
        return cls(list(returns), list(lengths), sum(capped), means, sum(terminated) / len(episodes))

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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _play_compiled(env: CompiledEnv, sample: bool, policy: Policy, seeds: Any, cap: Any) -> Any:
    def episode(seed: Any) -> Any:
        key = as_key(jnp.stack([jnp.zeros_like(seed), seed]))

        def as_batch(state: Any) -> Any:
            return {name: array[None] for name, array in state.observation.items()}

        def advance(loop: Any) -> Any:
            state, view, total, *_ = loop
            step_key, action_key = jax.random.split(jax.random.fold_in(key, state.elapsed + 1))
            action, memory = policy.decide(policy.encoder.centred(view), action_key if sample else None)
            state, outcome = env.step(step_key, state, {name: array[0] for name, array in action.items()})
            view = policy.history.follow(view, as_batch(state), memory)
            return state, view, total + outcome.reward, outcome.terminated, outcome.truncated, outcome.reward

        def goes_on(loop: Any) -> Any:
            """An episode also stops at a value that is not finite or an empty mask, which the caller then finds."""
            state, _, _, terminated, truncated, reward = loop
            finite = jnp.stack([jnp.isfinite(array).all() for array in (reward, *state.observation.values())])
            can_act = finite.all() & jnp.any(state.observation.get(MASK, True))
            return ~(terminated | truncated) & (state.elapsed < cap) & can_act

        state = env.reset(jax.random.fold_in(key, 0))
        zero, false = jnp.float32(0), jnp.bool(False)
        start = state, policy.history.begin(as_batch(state)), zero, false, false, zero
        state, _, total, terminated, truncated, reward = jax.lax.while_loop(goes_on, advance, start)
        return (total, state.elapsed, ~(terminated | truncated), terminated), reward, state.observation

    return jax.vmap(episode)(seeds)


class Scorer:
    """Plays episodes on envs of its own, which it makes when first asked, or on those that it can `borrow`."""

    def __init__(
        self,
        source: OpenEnv,
        like: Any,
        max_steps: int | None,
        clock: Clock,
        opponent: Any = None,
        borrow: Callable[[], Any] | None = None,
    ) -> None:
        self._borrow = borrow
        self.source, self.clock, self.cap = source, clock, source.time_limit or max_steps
        self._caps: dict[int, int] = {}
        self._pool: Any = None
        self._warned = False
        if source.kind == "compiled":
            self._programs = [EnvProgram(_play_compiled, clock, source.traced, sample) for sample in (False, True)]
        else:
            self._matches = [open_match(source, like, opponent, sample, clock) for sample in (False, True)]

    def score(self, policy: Any, episodes: int, key: np.ndarray, sample: bool = False) -> Evaluation:
        with self.clock.measure("evaluating"), blaming(self.source.name, "in an evaluation"):
            seeds, restarts = episode_seeds(self.source, key, episodes), self.source.restarts.count
            # An env may seed or draw from the global streams, which training's envs must find as they left them.
            with seeded_streams(seeds[0]):
                played = self._play_all(policy, sample, seeds)
        result = replace(Evaluation.of(played), restarts=self.source.restarts.count - restarts)
        if result.capped and not self._warned:
            self._warned = True
            further = "" if self.cap else f", since not all of them end within {_LONG_CAP:,}"
            logging.getLogger("upswing").warning(
                f"{result.capped} of {episodes} evaluation episodes had not ended after {max(result.lengths):,} steps "
                f"and were cut there{further}. Set max_episode_steps to give the env a time limit, or eval_max_steps "
                "to move this cap."
            )
        return result

    def renew(self) -> None:
        """Play the next episodes on new copies, if there can be any."""
        if self.source.maker and self.source.kind != "vector":
            self.close()
            self._pool = None

    def close(self) -> None:
        if self._pool and not self._borrow:
            self._pool.close()

    def _play_all(self, policy: Any, sample: bool, seeds: list[int]) -> list[Played]:
        if self._borrow:
            self._pool = self._borrow()
        elif self.source.kind != "compiled" and self._pool is None:
            self._pool = open_pool(self.source, min(len(seeds), self.source.most_copies or _LANES))
        if self._pool:
            self._pool.when = "in an evaluation"
        play = functools.partial(self._play, policy, sample)
        return list(play(seeds, self.cap)) if self.cap else self._play_unlimited(play, seeds)

    def _play_unlimited(self, play: Callable[[list[int], int], Iterator[Played]], seeds: list[int]) -> list[Played]:
        """Whole episodes, if they all end. One alone finds out whether a long one does, once for these seeds."""
        short, played = play(seeds, _SHORT_CAP), []
        if seeds[0] not in self._caps:
            played = list(_to_first_cut(short))
            if not played[-1].capped:
                return played
            ends = not next(play([seeds[len(played) - 1]], _LONG_CAP)).capped
            self._caps[seeds[0]] = _LONG_CAP if ends else _SHORT_CAP
        if self._caps[seeds[0]] == _LONG_CAP:
            whole = list(_to_first_cut(play(seeds, _LONG_CAP)))
            if not whole[-1].capped:
                return whole
            self._caps[seeds[0]] = _SHORT_CAP
        return [*played, *short]

    def _play(self, policy: Any, sample: bool, seeds: list[int], cap: int) -> Iterator[Played]:
        """An episode for each seed, in rounds of as many as there are envs."""
        lanes = self._pool.lanes if self._pool else _LANES
        play_round = self._host_round if self._pool else self._compiled_round
        for first in range(0, len(seeds), lanes):
            wanted = seeds[first : first + lanes]
            padded = wanted + wanted[-1:] * (lanes - len(wanted))
            yield from play_round(policy, padded, len(wanted), sample, cap)[: len(wanted)]

    def _compiled_round(self, policy: Policy, seeds: list[int], wanted: int, sample: bool, cap: int) -> list[Played]:
        program = self._programs[sample]
        played, reward, last = jax.device_get(program(policy, np.array(seeds, np.uint32), np.int32(cap)))
        _, lengths, unfinished, _ = played
        if fault := find_fault(self.source.layouts.observation, reward, last):
            raise Fault(fault[1]).at(self.source.name, in_episode(lengths[fault[0]]))
        for length in lengths[unfinished & (lengths < cap)]:
            raise Fault(NO_LEGAL_ACTION).at(self.source.name, in_episode(length))
        return Played.each(*played)

    def _host_round(self, policy: Any, seeds: list[int], wanted: int, sample: bool, cap: int) -> list[Played]:
        match = self._matches[sample]
        for _ in match.steps(self._pool, policy, seeds, wanted, cap):
            pass
        played, dropped = match.played, np.flatnonzero(match.dropped).tolist()
        # A new seed of the same parity, which in a game picks the side.
        others = [env_seeds(np.array([seeds[lane]]), 1)[0] & ~1 | seeds[lane] % 2 for lane in dropped]
        for lane, episode in zip(dropped, self._play(policy, sample, others, cap), strict=True):
            played[lane] = episode
        return played


def _to_first_cut(episodes: Iterator[Played]) -> Iterator[Played]:
    for episode in episodes:
        yield episode
        if episode.capped:
            return


def episode_seeds(source: OpenEnv, key: np.ndarray, count: int) -> list[int]:
    return alternating(env_seeds(key, count)) if source.kind == "agents" else env_seeds(key, count)
