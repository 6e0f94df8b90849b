"""The base of the pools that step their envs one after another, in the process that holds them."""

import abc
import collections
import contextlib
import copy
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from upswing.core.errors import EnvError
from upswing.core.spaces import Arrays
from upswing.core.types import Table
from upswing.envs import contract
from upswing.envs.attributes import set_attributes
from upswing.envs.contract import Fault, Flags, GroupArrays, Reflex, Seeds, Step, StepResult
from upswing.envs.groups import AgentGroups
from upswing.envs.host import saved_state
from upswing.envs.host.global_streams import GlobalStreams, StreamsState
from upswing.envs.info import InfoTally, InfoTotals
from upswing.envs.maker import Maker, close_env


class EpisodeStart(NamedTuple):
    """Everything that decided how an episode began."""

    seed: int | None
    swapped: bool
    generators: dict[str, np.random.Generator]
    streams: StreamsState | None


class LocalPool(abc.ABC):
    """A `Pool` over a list of envs. An adapter's subclass reads their API. It closes only envs that `maker` made."""

    def __init__(self, envs: list[Any], groups: AgentGroups, maker: Maker | None = None) -> None:
        self.envs, self.groups, self.num_envs, self._maker = envs, groups, len(envs), maker
        self._streams, self._swapped = [GlobalStreams() for _ in envs], [False] * len(envs)
        self._info: list[dict[Hashable, InfoTally]] = [collections.defaultdict(InfoTally) for _ in envs]
        """For each env, by agent."""

    @classmethod
    def of_new_envs(cls, maker: Maker, count: int, groups: AgentGroups) -> Self:
        """Make `count` envs and their pool. If one cannot be made, the earlier ones are closed."""
        envs = []
        with contextlib.ExitStack() as on_failure:
            for _ in range(count):
                envs.append(_make(maker))
                on_failure.callback(close_env, envs[-1])
            on_failure.pop_all()
        return cls(envs, groups, maker)

    @abc.abstractmethod
    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step: ...

    @abc.abstractmethod
    def _write_reset(self, index: int, observation: object, info: Table, into: GroupArrays) -> None:
        """Copy what one env's `reset` gave into its lanes."""

    def reset(self, seeds: Seeds, active: Flags | None = None) -> GroupArrays:
        starts = [(index, seeds[index], self.groups.swaps_sides(seeds[index])) for index in self._indices(active)]
        return self._reset_envs(starts, self._blank())

    def episode_start(self) -> EpisodeStart:
        """How the current episode began, in a pool of one env."""
        return self._episode_start

    def reset_to(self, start: EpisodeStart) -> GroupArrays:
        """Begin that episode again."""
        for name, generator in copy.deepcopy(start.generators).items():
            setattr(getattr(self.envs[0], "unwrapped", self.envs[0]), name, generator)
        self._streams[0].restore(start.streams)
        return self._reset_envs([(0, start.seed, start.swapped)], self._blank())

    @property
    def overhead_seconds(self) -> float:
        """The time spent on finding out whether the envs use the global random streams."""
        return sum(streams.seconds for streams in self._streams)

    def take_info(self) -> list[InfoTotals]:
        return [tally.take() for by_agent in self._info for tally in by_agent.values()]

    def save(self) -> list[str] | None:
        if not saved_state.can_save(self.envs[0]):
            return None
        try:
            return [saved_state.save_state(*pair) for pair in zip(self.envs, self._streams, strict=True)]
        except Exception as error:
            raise Fault.of(error, "upswing_get_state") from error

    def restore(self, states: list[str]) -> None:
        try:
            for env, state, streams in zip(self.envs, states, self._streams, strict=True):
                saved_state.restore_state(env, state, streams)
        except Exception as error:
            raise Fault.of(error, "upswing_set_state") from error

    def set_attributes(self, values: Table) -> None:
        for env, streams in zip(self.envs, self._streams, strict=True):
            streams.call(set_attributes, env, values)

    def renew(self, active: Flags) -> None:
        """Replace the `active` envs with new ones."""
        assert self._maker
        for index in self._indices(active):
            close_env(self.envs.pop(index))
            self.envs.insert(index, _make(self._maker))
            self._streams[index] = GlobalStreams()

    def close(self) -> None:
        for env in self.envs if self._maker else ():
            close_env(env)

    def _reset_ended(self, indices: list[int], final: GroupArrays) -> GroupArrays:
        """The observations to act on next: a copy of `final`, with new episodes in the envs that ended."""
        observations = {name: {key: array.copy() for key, array in arrays.items()} for name, arrays in final.items()}
        starts = [(index, None, self.groups.two_sided and not self._swapped[index]) for index in indices]
        return self._reset_envs(starts, observations)

    def _reset_envs(self, starts: Sequence[tuple[int, int | None, bool]], into: GroupArrays) -> GroupArrays:
        """Reset some envs, each given by its index, its seed, and whether the sides are swapped."""
        for index, seed, swapped in starts:
            self._swapped[index] = swapped
            try:
                self._write_reset(index, *self._call_reset(index, seed), into)
            except Exception as error:
                fault = Fault.of(error, "reset", index)
                if isinstance(error, TypeError) and "keyword argument" in str(error):
                    fault = Fault(f"{fault}. Declare it as reset(self, *, seed=None, options=None).", index)
                raise fault from error
        for name, observation in into.items():
            self._check(name, observation)
        return into

    def _call_reset(self, index: int, seed: int | None) -> tuple[object, Table]:
        env, streams = self.envs[index], self._streams[index]
        if seed is not None:
            streams.seed(seed)
        if self.num_envs == 1:
            own = getattr(getattr(env, "unwrapped", env), "__dict__", {})
            generators = {name: own[name] for name in ("_np_random", "np_random") if name in own}
            self._episode_start = EpisodeStart(seed, self._swapped[0], copy.deepcopy(generators), streams.save())
        return contract.unpack_reset(streams.call(env.reset) if seed is None else streams.call(env.reset, seed=seed))

    def _call_step(self, index: int, action: object) -> StepResult:
        env, streams = self.envs[index], self._streams[index]
        result = env.step(action) if streams.are_unused else streams.call(env.step, action)
        is_plain = type(result) is tuple and len(result) == 5 and type(result[4]) is dict
        return result if is_plain else contract.unpack_step(result)

    def _check(self, name: str, observation: Arrays, reward: np.ndarray | None = None) -> None:
        group = self.groups.by_name[name]
        if fault := contract.find_fault(group.spec.observation, reward, observation):
            index, place = divmod(fault[0][0], len(group.agents))
            agent = self.groups.agents(self._swapped[index])[name][place]
            raise Fault(f"for {agent}, {fault[1]}" if self.groups.multi_agent else fault[1], index)

    def _blank(self) -> GroupArrays:
        return {name: x.spec.blank(self.num_envs * len(x.agents)) for name, x in self.groups.by_name.items()}

    def _blank_info(self, active: Flags | None) -> list[dict[str, float]]:
        return [] if active is None else [{}] * self.num_envs

    def _indices(self, active: Flags | None) -> Sequence[int]:
        return range(self.num_envs) if active is None else active.nonzero()[0].tolist()


def _make(maker: Maker) -> object:
    try:
        return maker.adopt(maker.make())
    except EnvError as error:
        raise Fault(str(error), crashed=error.__cause__ is not None) from error.__cause__
