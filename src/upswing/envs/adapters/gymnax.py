"""The adapter for gymnax envs. It does not import gymnax, which pins an older Gymnasium."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces
from jaxtyping import PRNGKeyArray, PyTree

from upswing.core.errors import EnvError
from upswing.envs.adapters.jax import JaxAdapter


def is_gymnax(env: object) -> bool:
    """True for an env, and for the `(env, params)` that `gymnax.make` returns."""
    core = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    return not isinstance(core, type) and hasattr(core, "step_env") and hasattr(core, "default_params")


class GymnaxAdapter(JaxAdapter):
    def adapted(self) -> Self:
        return replace(self, instance=GymnaxEnv(self.instance))

    @classmethod
    def name_of(cls, instance: object) -> str:
        return super().name_of(instance[0] if isinstance(instance, tuple) else instance)


class GymnaxEnv:
    """A gymnax env as a JAX env. It calls `step_env`, because gymnax's `step` resets by itself."""

    def __init__(self, env: Any) -> None:
        self.env, self.params = env if isinstance(env, tuple) else (env, env.default_params)
        name = type(self.env).__name__
        if not hasattr(type(self.env), "step_env"):
            raise EnvError(
                f"The gymnax wrapper {name} is not supported. Pass the env inside it: "
                "upswing flattens observations and logs episodes by itself."
            )
        if not hasattr(self.env, "is_truncated"):
            raise EnvError(f"{name} is from a gymnax before 1.0, which has no is_truncated(). Upgrade gymnax.")
        self.observation_space = _convert(self.env.observation_space(self.params))
        self.action_space = _convert(self.env.action_space(self.params))

    def reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        observation, state = self.env.reset_env(key, self.params)
        return state, observation

    def step(self, key: PRNGKeyArray, state: PyTree, action: PyTree) -> tuple[PyTree, ...]:
        observation, state, reward, terminated, info = self.env.step_env(key, state, action, self.params)
        return state, observation, reward, terminated, self.env.is_truncated(state, self.params), info


def _convert(space: Any) -> Space:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        shape = (space.shape,) if isinstance(space.shape, int) else tuple(space.shape)
        low, high = (np.broadcast_to(np.asarray(bound, space.dtype), shape) for bound in (space.low, space.high))
        return spaces.Box(low, high, shape, np.dtype(space.dtype).type)
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict({key: _convert(part) for key, part in space.spaces.items()})
    return spaces.Tuple([_convert(part) for part in space.spaces]) if hasattr(space, "spaces") else space
