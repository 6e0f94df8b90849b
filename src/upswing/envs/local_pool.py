"""Gymnasium envs stepped one after another in this process."""

from typing import Any

import numpy as np

from upswing.core.spaces import Arrays
from upswing.envs import saved_state
from upswing.envs.contract import Fault, InfoTotals, Transition, one_number, unpack_reset, unpack_step
from upswing.envs.layouts import Layouts


class EnvList:
    """What a pool does alike for envs of one agent and of several."""

    def __init__(self, envs: list[Any], owned: bool) -> None:
        self.envs, self.owned, self.lanes = envs, owned, len(envs)
        self._info = InfoTotals()

    def take_info(self) -> InfoTotals:
        info, self._info = self._info, InfoTotals()
        return info

    def save(self) -> list[str] | None:
        if not saved_state.can_save(self.envs[0]):
            return None
        try:
            return [saved_state.save_state(env) for env in self.envs]
        except Exception as error:
            raise Fault.of(error, "upswing_get_state") from error

    def restore(self, states: list[str]) -> None:
        try:
            for env, state in zip(self.envs, states, strict=True):
                saved_state.restore_state(env, state)
        except Exception as error:
            raise Fault.of(error, "upswing_set_state") from error

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            close_env(env)


class LocalPool(EnvList):
    def __init__(self, envs: list[Any], layouts: Layouts, owned: bool = True) -> None:
        super().__init__(envs, owned)
        self.layouts = layouts

    def reset(self, seeds: list[int]) -> Arrays:
        observation = self.layouts.blank(self.lanes)
        for lane, seed in enumerate(seeds):
            self._reset_lane(lane, observation, seed=seed)
        return observation

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> Transition:
        layouts, ended = self.layouts, []
        final, reward = layouts.blank(self.lanes), np.zeros(self.lanes)
        terminated, truncated = np.zeros(self.lanes, bool), np.zeros(self.lanes, bool)
        for lane in range(self.lanes) if active is None else np.flatnonzero(active).tolist():
            try:
                env = self.envs[lane]
                result = unpack_step(env.step(layouts.action.join_row(actions, lane)))
                reward[lane] = one_number(result[1], "reward")
                terminated[lane] = died = one_number(result[2], "terminated")
                truncated[lane] = cut = one_number(result[3], "truncated")
                layouts.write(env, result[0], result[4], final, lane, died or cut)
            except Exception as error:
                raise Fault.of(error, "step", lane) from error
            if active is None:
                self._info.add(result[4], died or cut)
                if died or cut:
                    ended.append(lane)
        observation = {name: array.copy() for name, array in final.items()} if ended else final
        for lane in ended:
            self._reset_lane(lane, observation)
        return Transition(observation, final, reward, terminated, truncated, np.ones(self.lanes, bool))

    def _reset_lane(self, lane: int, into: Arrays, **seed: int) -> None:
        try:
            self.layouts.write(self.envs[lane], *unpack_reset(self.envs[lane].reset(**seed)), into, lane)
        except Exception as error:
            fault = Fault.of(error, "reset", lane)
            if isinstance(error, TypeError) and "keyword argument" in str(error):
                fault = Fault(f"{fault}. Declare it as reset(self, *, seed=None, options=None).", lane)
            raise fault from error


def close_env(env: Any) -> None:
    if hasattr(env, "close"):
        env.close()
