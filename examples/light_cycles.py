"""A PettingZoo parallel env for two: both riders leave a wall behind them, and the first to crash loses."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

SIDE, SIGHT = 9, 3
HEADINGS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)])
COLOURS = np.array([(255, 255, 255), (91, 100, 112), (240, 170, 160), (160, 190, 235), (209, 67, 47), (40, 100, 200)])


class LightCycles(ParallelEnv):
    """A rider turns left, goes on, or turns right. A win earns 1, a loss −1, and crashing together 0."""

    metadata: ClassVar = {"render_fps": 6}
    possible_agents: ClassVar = ["red", "blue"]
    _observation_space = spaces.Dict(
        walls=spaces.Box(0, 1, ((2 * SIGHT + 1) ** 2,), np.uint8), rival=spaces.Box(-SIDE - 1, SIDE + 1, (4,))
    )
    _action_space = spaces.Discrete(3)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode, self.rng = render_mode, np.random.default_rng()

    def observation_space(self, agent: str) -> spaces.Dict:
        return self._observation_space

    def action_space(self, agent: str) -> spaces.Discrete:
        return self._action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.grid = np.pad(np.zeros((SIDE, SIDE), np.uint8), SIGHT + 1, constant_values=1)
        start = self.rng.integers((1, 1), (SIDE - 1, SIDE // 2))
        self.places = SIGHT + 1 + np.array([start, SIDE - 1 - start])
        self.headings = (self.rng.integers(4) + np.array([0, 2])) % 4
        self.grid[*self.places.T] = 2, 3
        return self._observe(), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, int]) -> tuple[dict[str, Any], ...]:
        riders = self.agents
        self.headings = (self.headings + [actions[agent] - 1 for agent in riders]) % 4
        self.places = self.places + HEADINGS[self.headings]
        crashed = (self.grid[*self.places.T] > 0) | (self.places[0] == self.places[1]).all()
        self.grid[*self.places.T] = 2, 3
        over, lead = bool(crashed.any()), float(crashed[1]) - float(crashed[0])
        self.agents = [] if over else riders
        rewards = dict(zip(riders, (lead, -lead), strict=True))
        return self._observe(), rewards, dict.fromkeys(riders, over), dict.fromkeys(riders, False), {}

    def render(self) -> np.ndarray:
        cells = self.grid.copy()
        cells[*self.places.T] = 4, 5
        return COLOURS[cells[SIGHT:-SIGHT, SIGHT:-SIGHT]].astype(np.uint8)

    def _observe(self) -> dict[str, Any]:
        """Each rider sees the world turned so that it faces up."""
        seen = {}
        for own, agent in enumerate(self.possible_agents):
            (row, column), heading = self.places[own], self.headings[own]
            walls = self.grid[row - SIGHT : row + SIGHT + 1, column - SIGHT : column + SIGHT + 1] > 0
            axes = HEADINGS[[heading, (heading + 1) % 4]].T
            rival = np.array([self.places[1 - own] - self.places[own], HEADINGS[self.headings[1 - own]]]) @ axes
            seen[agent] = {
                "walls": np.rot90(walls, heading).ravel().astype(np.uint8),
                "rival": rival.ravel().astype("f"),
            }
        return seen
