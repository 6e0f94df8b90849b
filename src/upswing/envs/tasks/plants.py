"""Small plants in their own units, each with a controller. The defaults are chosen with their help."""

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


class Lorry(gymnasium.Env):
    """A 12 t lorry to keep 40 m behind a car that changes speed, for two minutes, in steps of a second."""

    observation_space = spaces.Dict(
        {
            "gap_m": spaces.Box(-np.inf, np.inf, (1,), np.float64),
            "speeds_kmh": spaces.Box(-np.inf, np.inf, (2,), np.float64),
        }
    )
    action_space = spaces.Box(-30_000, 15_000, (1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.gap = 0, self.np_random.uniform(30, 50)
        self.speed, self.lead = self.np_random.uniform(20, 24, 2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        force = float(action[0])
        self.speed = max(self.speed + (force - 4 * self.speed**2) / 12_000, 0)
        self.lead += 0.05 * (22 - self.lead) + self.np_random.normal(0, 0.5)
        self.time, self.gap = self.time + 1, self.gap + self.lead - self.speed
        cost = abs(self.gap - 40) + (force / 10_000) ** 2
        return self._observe(), -cost, False, self.time == 120, {}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"gap_m": np.array([self.gap]), "speeds_kmh": 3.6 * np.array([self.speed, self.lead])}


def follow(observation: dict[str, np.ndarray], per_metre: float, per_kmh: float, cruise: float) -> np.ndarray:
    own, lead = observation["speeds_kmh"]
    return np.clip(cruise + per_metre * (observation["gap_m"] - 40) + per_kmh * (lead - own), -30_000, 15_000)


class Lathe(gymnasium.Env):
    """200 shifts with a cutting tool that wears. A new tool costs 400; a worn one makes scrap, and may break."""

    observation_space = spaces.Dict({"wear_m": spaces.Box(0, np.inf, (), np.float64), "hard": spaces.MultiBinary(1)})
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.shift, self.wear, self.hard = 0, 0.0, False
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        cost, self.wear = (400.0, 0.0) if action else (0.0, self.wear)
        self.wear += self.np_random.gamma(4, 1e-5 if self.hard else 5e-6)
        cost += 30 * (self.wear / 3e-4) ** 2
        if self.np_random.random() < (self.wear / 8e-4) ** 4:
            cost, self.wear = cost + 2500, 0.0
        self.shift, self.hard = self.shift + 1, self.np_random.random() < 0.3
        return self._observe(), -cost, False, self.shift == 200, {}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"wear_m": np.array(self.wear), "hard": np.array([self.hard], np.int8)}


def change_at(observation: dict[str, np.ndarray], soft: float, hard: float) -> int:
    """A wear limit for each material, which is the form of the best policy."""
    return int(observation["wear_m"] > (hard if observation["hard"][0] else soft))
