"""A JAX env behind Gymnasium's interface, for checking and watching it one step at a time."""

from typing import Any

import gymnasium
import jax

from upswing.core.errors import EnvError
from upswing.core.spaces import MASK, MASK_KEY
from upswing.envs.open import OpenEnv


class SteppedJaxEnv(gymnasium.Env):
    render_mode = "rgb_array"

    def __init__(self, source: OpenEnv) -> None:
        self.source = source
        self.observation_space, self.action_space = source.space("observation"), source.space("action")
        self.metadata = getattr(source.env, "metadata", {})
        self._reset, self._step = jax.jit(source.compiled.reset), jax.jit(source.compiled.step)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self._reset(self._key())
        return self._observation(), {}

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        arrays = {leaf.name: leaf.find(action) for leaf in self.source.layouts.action.leaves}
        self.state, outcome = self._step(self._key(), self.state, arrays)
        return self._observation(), *jax.device_get(outcome)

    def action_masks(self) -> Any:
        return jax.device_get(self.state.observation[MASK])

    def render(self) -> Any:
        if not hasattr(self.source.env, "render"):
            raise EnvError(f"{self.source.name} cannot be drawn. Give it a render(state) that returns an RGB array.")
        return self.source.env.render(jax.device_get(self.state.inner))

    def _key(self) -> jax.Array:
        return jax.random.key(self.np_random.integers(2**31), impl="threefry2x32")

    def _observation(self) -> Any:
        observation = self.source.layouts.observation.join(jax.device_get(self.state.observation))
        return observation | {MASK_KEY: self.action_masks()} if self.source.layouts.mask == "key" else observation
