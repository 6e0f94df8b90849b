"""A JAX env with one reward, at the far end of a winding corridor."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

PLAN = """
#############
#S          #
#           #
##########  #
#           #
#           #
#  ##########
#           #
#           #
##########  #
#           #
#G          #
#############
"""
CELLS = np.array([list(row) for row in PLAN.strip().splitlines()])
START, GOAL = (np.argwhere(mark == CELLS)[0] for mark in "SG")
MOVES, MOST_STEPS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)]), 100


class Maze:
    """The goal is 44 steps away and earns 1. The agent sees only its own row and column."""

    action_space = spaces.Discrete(len(MOVES))
    observation_space = spaces.MultiDiscrete(CELLS.shape)
    metadata: ClassVar = {"render_fps": 12}

    def reset(self, key: jax.Array) -> tuple[Any, jax.Array]:
        return (jnp.array(START), 0), jnp.array(START)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        place, time = state
        ahead = place + jnp.array(MOVES)[action]
        place = jnp.where(jnp.array(CELLS == "#")[ahead[0], ahead[1]], place, ahead)
        arrived = jnp.all(place == GOAL)
        return (place, time + 1), place, 1.0 * arrived, arrived, time + 1 >= MOST_STEPS

    def render(self, state: Any) -> np.ndarray:
        cells = np.where((CELLS == "#")[..., None], (91, 100, 112), 255).astype(np.uint8)
        cells[*GOAL], cells[*state[0]] = (63, 174, 106), (209, 67, 47)
        return cells
