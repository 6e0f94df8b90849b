"""Two simulators in their own units, which had no part in choosing the defaults."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

MEAN_DEMAND = (20, 22, 25, 30, 45, 60, 15)


class Shop(gymnasium.Env):
    """Eight weeks of ordering each morning. A unit left overnight costs 1, and a lost sale costs 5."""

    observation_space = spaces.Tuple([spaces.Box(0, 10_000, (), np.int64), spaces.Discrete(7, start=1)])
    action_space = spaces.Box(0, 100, (), np.int64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stock = 0, int(self.np_random.integers(30))
        return (np.array(self.stock), 1), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        surplus = self.stock + int(action) - int(self.np_random.poisson(MEAN_DEMAND[self.day % 7]))
        self.day, self.stock = self.day + 1, max(surplus, 0)
        cost = surplus if surplus > 0 else -5 * surplus
        return (np.array(self.stock), self.day % 7 + 1), -float(cost), False, self.day == 56, {}


def order_up_to(observation: Any, safety: float) -> np.ndarray:
    """The newsvendor's rule: stock the day's mean demand and `safety` standard deviations more."""
    stock, weekday = observation
    demand = MEAN_DEMAND[weekday - 1]
    return np.array(np.clip(round(demand + safety * demand**0.5) - stock, 0, 100))


class Stage(gymnasium.Env):
    """A 50 g microscope stage to centre on two axes against vibration, in metres and newtons, at 100 Hz."""

    observation_space = spaces.Box(-np.inf, np.inf, (2, 2), np.float64)
    action_space = spaces.Dict({axis: spaces.Box(-2e-3, 2e-3, (), np.float64) for axis in "xy"})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.state = 0, np.array([self.np_random.uniform(-1e-4, 1e-4, 2), np.zeros(2)])
        return self.state.copy(), {}

    def step(self, action: dict[str, np.ndarray]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        force = np.array([action["x"], action["y"]])
        shaken = force + self.np_random.normal(0, 4e-4, 2) - 0.1 * self.state[1]
        self.state[1] += 0.01 * shaken / 0.05
        self.state[0] += 0.01 * self.state[1]
        self.time += 1
        cost = self.state[0] @ self.state[0] + 1e-3 * force @ force
        return self.state.copy(), -cost, False, self.time == 100, {}


def proportional_derivative(observation: np.ndarray, stiffness: float, damping: float) -> dict[str, np.ndarray]:
    force = np.clip(-stiffness * observation[0] - damping * observation[1], -2e-3, 2e-3)
    return {"x": force[0], "y": force[1]}
