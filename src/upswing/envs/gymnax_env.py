"""gymnax envs, recognised by their shape because gymnax pins an older Gymnasium."""

import dataclasses
from typing import Any

import numpy as np
from gymnasium import spaces

from upswing.core.errors import EnvError


def is_gymnax(env: Any) -> bool:
    """True for an env, and for the `(env, params)` that `gymnax.make` returns."""
    core = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return not isinstance(core, type) and hasattr(core, "step_env") and hasattr(core, "default_params")


class GymnaxEnv:
    """Calls `step_env`, because `step` resets by itself and, before 1.0, loses the final observation."""

    def __init__(self, env: Any) -> None:
        self.env, self.params = env if isinstance(env, tuple) else (env, env.default_params)
        if not hasattr(type(self.env), "step_env"):
            raise EnvError(
                f"The gymnax wrapper {type(self.env).__name__} is not supported. Pass the env inside it: "
                "upswing flattens observations and logs episodes by itself."
            )
        self.observation_space = _convert(self.env.observation_space(self.params))
        self.action_space = _convert(self.env.action_space(self.params))

    def reset(self, key: Any) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation

    def step(self, key: Any, state: Any, action: Any) -> tuple[Any, ...]:
        observation, state, reward, ended, info = self.env.step_env(key, state, action, self.params)
        if hasattr(self.env, "is_truncated"):
            return state, observation, reward, ended, self.env.is_truncated(state, self.params), info
        # Before 1.0 one flag covers both ends. It is a termination if it would also be one with the clock at zero.
        late = state.time >= self.params.max_steps_in_episode
        terminal = self.env.is_terminal(dataclasses.replace(state, time=0 * state.time), self.params)
        return state, observation, reward, ended & (terminal | ~late), ended & late, info


def _convert(space: Any) -> Any:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        shape = (space.shape,) if isinstance(space.shape, int) else tuple(space.shape)
        low, high = (np.broadcast_to(np.asarray(bound, space.dtype), shape) for bound in (space.low, space.high))
        return spaces.Box(low, high, shape, np.dtype(space.dtype).type)
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _convert(part) for key, part in space.spaces.items()})
    return spaces.Tuple([_convert(part) for part in space.spaces]) if hasattr(space, "spaces") else space
