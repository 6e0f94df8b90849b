"""Small plants in their own units, each with a controller. They have no part in choosing the defaults.

Each controller's default gains were tuned by Nelder-Mead on 100 episodes.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Reservoir(gymnasium.Env):
    """Half a year of daily releases, in m³/s, to keep 60 million m³ stored and the river below near 40 m³/s."""

    observation_space = spaces.Dict(
        {"stored_m3": spaces.Box(0, 1.2e8, (1,), np.float64), "inflow": spaces.Box(0, np.inf, (1,), np.float64)}
    )
    action_space = spaces.Box(0, 150, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.day, self.stored, self.wetness = 0, self.np_random.uniform(4e7, 8e7), self.np_random.normal(0, 0.4)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        release = float(action[0])
        self.stored = float(np.clip(self.stored + 86_400 * (40 * np.exp(self.wetness) - release), 0, 1.2e8))
        self.day, self.wetness = self.day + 1, 0.8 * self.wetness + self.np_random.normal(0, 0.25)
        cost = ((self.stored - 6e7) / 1e7) ** 2 + ((release - 40) / 20) ** 2
        return self._observe(), -1e4 * cost, False, self.day == 180, {}

    def _observe(self) -> dict[str, np.ndarray]:
        return {"stored_m3": np.array([self.stored]), "inflow": np.array([40 * np.exp(self.wetness)])}


def linear_release(
    observation: dict[str, np.ndarray], base: float = 42.0, per_m3: float = 1.83e-6, passed_on: float = 0.471
) -> np.ndarray:
    surplus, flood = observation["stored_m3"] - 6e7, observation["inflow"] - 40
    return np.clip(base + per_m3 * surplus + passed_on * flood, 0, 150)


class Servers(gymnasium.Env):
    """Four hours of starting or stopping one server a minute. Each serves 600 requests, and a backlog is dear."""

    observation_space = spaces.Box(0, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.minute, self.servers, self.backlog, self.load = 0, 10, 0.0, self.np_random.uniform(4000, 7000)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.servers = int(np.clip(self.servers + action, 1, 40))
        self.load = max(self.load + 0.02 * (6000 - self.load) + self.np_random.normal(0, 250), 0)
        self.backlog = max(self.backlog + self.np_random.poisson(self.load) - 600 * self.servers, 0)
        self.minute += 1
        cost = 0.002 * (self.servers + 0.5 * abs(action) + self.backlog / 200)
        return self._observe(), -cost, False, self.minute == 240, {}

    def _observe(self) -> np.ndarray:
        return np.array([self.servers, self.backlog, self.load], np.float32)


def track_load(observation: np.ndarray, spare: float = 0.495, catch_up: float = 0.549, slack: float = 0.622) -> int:
    """Move towards enough servers for the load and part of the backlog, unless already within `slack` of it."""
    servers, backlog, load = observation
    short = (load + catch_up * backlog) / 600 + spare - servers
    return int(np.sign(short)) if abs(short) > slack else 0


class Ship(gymnasium.Env):
    """Ten minutes of holding a course in waves, with the rudder in degrees. The yaw follows Nomoto's model."""

    observation_space = spaces.Dict(
        {"off_course_deg": spaces.Box(-180, 180, (), np.float32), "deg_per_s": spaces.Box(-10, 10, (), np.float32)}
    )
    action_space = spaces.Box(-35, 35, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.seconds, self.off_course, self.turning = 0, self.np_random.uniform(-30, 30), 0.0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rudder = float(action[0])
        self.turning += 3 / 30 * (0.08 * rudder - self.turning) + self.np_random.normal(0, 0.08)
        self.off_course = (self.off_course + 3 * self.turning + 180) % 360 - 180
        self.seconds += 3
        return self._observe(), -(self.off_course**2 + 0.1 * rudder**2), False, self.seconds == 600, {}

    def _observe(self) -> dict[str, np.ndarray]:
        return {
            "off_course_deg": np.array(self.off_course, np.float32),
            "deg_per_s": np.array(self.turning, np.float32),
        }


def autopilot(observation: dict[str, np.ndarray], rudder: float = 2.74, counter_rudder: float = 30.0) -> np.ndarray:
    return np.clip([-rudder * observation["off_course_deg"] - counter_rudder * observation["deg_per_s"]], -35, 35)


class Battery(gymnasium.Env):
    """A week of hourly choices for a 12 kWh home battery: supply the house, rest or charge. The cost is in euros."""

    observation_space = spaces.Box(0, np.array([23, 12_000, 2000], np.float32))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.hour, self.stored = 0, self.np_random.uniform(0, 6000)
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        demand = self.np_random.uniform(600, 1400)
        change = float(np.clip((-demand, 0, 3000)[action], -self.stored, 12_000 - self.stored))
        cost = self.price * (demand + change + 0.1 * max(change, 0)) / 1e6
        self.hour, self.stored = self.hour + 1, self.stored + change
        return self._observe(), -cost, False, self.hour == 168, {}

    def _observe(self) -> np.ndarray:
        """The hour of the day, the charge in Wh, and this hour's price per MWh, which peaks at six in the evening."""
        self.price = 220 * np.exp(0.7 * np.cos(np.pi * (self.hour - 18) / 12) + self.np_random.normal(0, 0.15))
        return np.array([self.hour % 24, self.stored, self.price], np.float32)


def buy_low(observation: np.ndarray, charge_below: float = 134.0, supply_above: float = 204.0) -> int:
    price = observation[2]
    return 2 if price < charge_below else 0 if price > supply_above else 1
