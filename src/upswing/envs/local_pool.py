"""Gymnasium envs stepped one after another in this process."""

import collections
import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from upswing.core.spaces import Arrays
from upswing.envs import copy_index, saved_state
from upswing.envs.contract import Fault, Transition, one_number, unpack_reset, unpack_step
from upswing.envs.global_streams import GlobalStreams
from upswing.envs.info import InfoHistory, InfoTotals
from upswing.envs.spec import AgentSpec


class Origin(NamedTuple):
    """What decided how an episode began."""

    seed: int | None
    generators: dict[str, Any]
    streams: Any
    swapped: bool = False


class EnvList:
    """What a pool does alike for envs of one agent and of several."""

    def __init__(self, envs: list[Any], owned: bool) -> None:
        self.envs, self.owned, self.lanes = envs, owned, len(envs)
        self.make: Callable[[], Any] | None = None
        self._streams = [GlobalStreams() for _ in envs]
        self._info = InfoTotals()
        self._histories: dict[Any, InfoHistory] = collections.defaultdict(InfoHistory)

    @property
    def swapping_seconds(self) -> float:
        return sum(streams.seconds for streams in self._streams)

    def take_info(self) -> InfoTotals:
        info, self._info = self._info, InfoTotals()
        return info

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

    def renew(self, active: np.ndarray) -> None:
        """Put new envs in the place of these."""
        assert self.make
        for lane in self._chosen(active):
            close_env(self.envs.pop(lane))
            self.envs.insert(lane, self.make())
            self._streams[lane] = GlobalStreams()

    def origin(self) -> Origin:
        """That of the episode under way in a pool of one env, for `reset_to`."""
        return self._origin

    def _rewind(self, origin: Origin) -> None:
        for name, generator in copy.deepcopy(origin.generators).items():
            setattr(getattr(self.envs[0], "unwrapped", self.envs[0]), name, generator)
        self._streams[0].restore(origin.streams)

    def _reset_one(self, lane: int, seed: int | None) -> tuple[Any, dict[Any, Any]]:
        env, streams = self.envs[lane], self._streams[lane]
        if seed is not None:
            streams.seed(seed)
        if self.lanes == 1:
            own = getattr(getattr(env, "unwrapped", env), "__dict__", {})
            generators = {name: own[name] for name in ("_np_random", "np_random") if name in own}
            self._origin = Origin(seed, copy.deepcopy(generators), streams.save())
        return unpack_reset(streams.call(env.reset) if seed is None else streams.call(env.reset, seed=seed))

    def _step_one(self, lane: int, action: Any) -> tuple[Any, Any, Any, Any, dict[Any, Any]]:
        return unpack_step(self._streams[lane].call(self.envs[lane].step, action))

    def _chosen(self, active: np.ndarray | None) -> Any:
        return range(self.lanes) if active is None else np.flatnonzero(active).tolist()

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            close_env(env)


class LocalPool(EnvList):
    def __init__(self, envs: list[Any], layouts: AgentSpec, owned: bool = True) -> None:
        super().__init__(envs, owned)
        self.layouts = layouts

    def reset(self, seeds: list[Any], active: np.ndarray | None = None) -> Arrays:
        observation = self.layouts.blank(self.lanes)
        for lane in self._chosen(active):
            self._reset_lane(lane, observation, seeds[lane])
        return observation

    def reset_to(self, origin: Origin) -> Arrays:
        self._rewind(origin)
        return self.reset([origin.seed])

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> Transition:
        layouts, ended = self.layouts, []
        final, reward = layouts.blank(self.lanes), np.zeros(self.lanes)
        terminated, truncated = np.zeros(self.lanes, bool), np.zeros(self.lanes, bool)
        for lane in self._chosen(active):
            try:
                env = self.envs[lane]
                result = self._step_one(lane, layouts.action.join_row(actions, lane))
                reward[lane] = one_number(result[1], "reward")
                terminated[lane] = died = one_number(result[2], "terminated")
                truncated[lane] = cut = one_number(result[3], "truncated")
                layouts.write(env, result[0], result[4], final, lane, died or cut)
            except Exception as error:
                raise Fault.of(error, "step", lane) from error
            if active is None:
                self._info.add(result[4], died or cut, self._histories[lane])
                if died or cut:
                    ended.append(lane)
        observation = {name: array.copy() for name, array in final.items()} if ended else final
        for lane in ended:
            self._reset_lane(lane, observation)
        return Transition(observation, final, reward, terminated, truncated, np.ones(self.lanes, bool))

    def _reset_lane(self, lane: int, into: Arrays, seed: int | None = None) -> None:
        try:
            self.layouts.write(self.envs[lane], *self._reset_one(lane, seed), into, lane)
        except Exception as error:
            fault = Fault.of(error, "reset", lane)
            if isinstance(error, TypeError) and "keyword argument" in str(error):
                fault = Fault(f"{fault}. Declare it as reset(self, *, seed=None, options=None).", lane)
            raise fault from error


def close_env(env: Any) -> None:
    try:
        if hasattr(env, "close"):
            env.close()
    finally:
        copy_index.release(env)
