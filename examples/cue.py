"""A JAX env that needs memory: one of four lamps flashes, and ten steps later the agent must name it."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

LAMPS, DELAY = 4, 10


class Trial(NamedTuple):
    lamp: jax.Array
    time: jax.Array
    legal: jax.Array
    pressed: jax.Array


class Cue:
    """Naming the right lamp earns 1, so chance earns 0.25. Buttons pressed before then do nothing."""

    action_space = spaces.Discrete(LAMPS)
    observation_space = spaces.Dict(lamps=spaces.MultiBinary(LAMPS), asked=spaces.Discrete(2))
    metadata: ClassVar = {"render_fps": 4}

    def reset(self, key: jax.Array) -> tuple[Trial, dict[str, Any]]:
        lamp_key, legal_key = jax.random.split(key)
        state = Trial(jax.random.randint(lamp_key, (), 0, LAMPS), jnp.int32(0), jnp.ones(LAMPS, bool), jnp.int32(-1))
        return self.observe(legal_key, state)

    def step(self, key: jax.Array, state: Trial, action: jax.Array) -> tuple[Any, ...]:
        asked, illegal = state.time == DELAY, ~state.legal[action]
        moved, observation = self.observe(key, state._replace(time=state.time + 1, pressed=action))
        reward = 1.0 * (asked & (action == state.lamp)) - illegal
        return moved, observation, reward, asked | illegal, False, {"illegal": illegal}

    def observe(self, key: jax.Array, state: Trial) -> tuple[Trial, dict[str, Any]]:
        return state, {"lamps": (jnp.arange(LAMPS) == state.lamp) & (state.time == 0), "asked": state.time == DELAY}

    def render(self, state: Trial) -> np.ndarray:
        """The lamps, the time gone by, and the buttons."""
        cells = np.full((7, 2 * LAMPS + 3, 3), 255, np.uint8)
        cells[1, 2:-1:2], cells[3, : state.time] = 210, (91, 100, 112)
        cells[5, 2:-1:2] = np.where(state.legal[:, None], 210, 255)
        if state.time == 0:
            cells[1, 2 + 2 * state.lamp] = 245, 180, 30
        if state.time > DELAY:
            cells[5, 2 + 2 * state.pressed] = (63, 174, 106) if state.pressed == state.lamp else (209, 67, 47)
        return cells


class MaskedCue(Cue):
    """Two buttons are locked at each step, and pressing one costs 1 and ends the trial. Chance now earns 0.5."""

    def action_masks(self, state: Trial) -> jax.Array:
        return state.legal

    def observe(self, key: jax.Array, state: Trial) -> tuple[Trial, dict[str, Any]]:
        rank = jax.random.uniform(key, (LAMPS,)) + ((jnp.arange(LAMPS) == state.lamp) & (state.time == DELAY))
        return super().observe(key, state._replace(legal=rank >= jnp.sort(rank)[-2]))
