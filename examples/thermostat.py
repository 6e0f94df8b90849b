"""A room to keep comfortable at the least cost, in SI units and with no wrapper."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

STEP_SECONDS, STEPS_PER_DAY = 900, 96
TARGET_KELVIN = (291.0, 294.0)  # by occupancy: nobody home, somebody home


class Thermostat(gymnasium.Env):
    """One day in 15-minute steps. The action is the heat pump's power in watts; below zero it cools."""

    action_space = spaces.Box(-1000, 4000, (1,))
    observation_space = spaces.Dict(
        {
            "indoor_kelvin": spaces.Box(200, 400, (1,)),
            "outdoor_kelvin": spaces.Box(200, 400, (1,)),
            "cents_per_joule": spaces.Box(0, 1e-4, (1,)),
            "joules_used": spaces.Box(0, np.inf, (1,)),
            "occupied": spaces.Discrete(2),
        }
    )

    def __init__(self, loss_watts_per_kelvin: float = 100.0, joules_per_kelvin: float = 1e6) -> None:
        self.loss, self.capacity = loss_watts_per_kelvin, joules_per_kelvin

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.joules, self.occupied = 0, 0.0, int(self.np_random.integers(2))
        self.indoor, self.weather = self.np_random.uniform(288, 296), self.np_random.uniform(275, 290)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        watts = float(action[0])
        self.indoor += (watts - self.loss * (self.indoor - self.outdoor)) * STEP_SECONDS / self.capacity
        self.indoor += self.np_random.normal(0, 0.1)
        self.joules += abs(watts) * STEP_SECONDS
        bill = self.price * abs(watts) * STEP_SECONDS
        discomfort = 20 * (self.indoor - TARGET_KELVIN[self.occupied]) ** 2
        self.time += 1
        if self.np_random.random() < 0.04:
            self.occupied = 1 - self.occupied
        info = {"bill": bill, "discomfort": discomfort}
        return self.observe(), -(bill + discomfort), False, self.time == STEPS_PER_DAY, info

    @property
    def outdoor(self) -> float:
        return self.weather - 4 * np.cos(2 * np.pi * self.time / STEPS_PER_DAY)

    @property
    def price(self) -> float:
        return 1.5e-5 if 68 <= self.time < 84 else 0.7e-5

    def observe(self) -> dict[str, Any]:
        return {
            "indoor_kelvin": np.array([self.indoor], np.float32),
            "outdoor_kelvin": np.array([self.outdoor], np.float32),
            "cents_per_joule": np.array([self.price], np.float32),
            "joules_used": np.array([self.joules], np.float32),
            "occupied": self.occupied,
        }

    # These two are optional. With them, a resumed run matches an unbroken one bit for bit.
    def upswing_get_state(self) -> tuple[Any, ...]:
        return self.time, self.joules, self.occupied, self.indoor, self.weather

    def upswing_set_state(self, state: tuple[Any, ...]) -> None:
        self.time, self.joules, self.occupied, self.indoor, self.weather = state


def proportional(observation: dict[str, Any], gain: float = 1740.0, bias: float = 966.0) -> np.ndarray:
    """A tuned controller: power in proportion to the temperature error, plus a constant."""
    error = TARGET_KELVIN[observation["occupied"]] - observation["indoor_kelvin"]
    return np.clip(bias + gain * error, -1000, 4000)
