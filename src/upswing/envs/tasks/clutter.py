"""Tasks whose observations hold many features that say nothing, as a real plant's do."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

_SPARSE_SHARE = 0.03
_DRIFT = 0.95


def _sparse_noise(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.normal(size=size) * (rng.random(size) < _SPARSE_SHARE)


class _ClutteredPendulum(gymnasium.ObservationWrapper):
    """Pendulum, with `size` more features."""

    size = 20

    def __init__(self) -> None:
        super().__init__(gymnasium.make("Pendulum-v1", disable_env_checker=True))
        self.observation_space = spaces.Box(-np.inf, np.inf, (3 + self.size,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.clutter = self.np_random.normal(size=self.size)
        return self.observation(observation), info

    def observation(self, observation: np.ndarray) -> np.ndarray:
        self.clutter = self.next_clutter()
        return np.concatenate([observation, self.clutter], dtype=np.float32)

    def next_clutter(self) -> np.ndarray:
        raise NotImplementedError


class SparseClutter(_ClutteredPendulum):
    """Pendulum with 60 random features, each of which is 0 on 97% of the steps."""

    size = 60

    def next_clutter(self) -> np.ndarray:
        return _sparse_noise(self.np_random, self.size)


class NoisyClutter(_ClutteredPendulum):
    """Pendulum with 20 features of white noise. Half are normal, and half have Cauchy's heavy tails."""

    def next_clutter(self) -> np.ndarray:
        half = self.size // 2
        return np.concatenate([self.np_random.normal(size=half), self.np_random.standard_cauchy(half)])


class DriftingClutter(_ClutteredPendulum):
    """Pendulum with 20 random features that change as slowly as its own state."""

    def next_clutter(self) -> np.ndarray:
        return _DRIFT * self.clutter + np.sqrt(1 - _DRIFT**2) * self.np_random.normal(size=self.size)


class Alarm(gymnasium.Env):
    """A mass to hold at 0 with the first action. On 1% of the steps an alarm reads ±1, and the second must match it.

    The alarm lies among 30 sparse features that say nothing. Ignoring it costs 40 an episode.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (33,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, (self.position, self.speed) = 0, self.np_random.uniform(-1, 1, 2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        push, answer = action.tolist()
        cost = abs(self.position) + 0.1 * answer**2 + 20 * abs(self.alarm) * (1 - self.alarm * answer)
        self.speed = 0.9 * self.speed + 0.2 * push + self.np_random.normal(0, 0.05)
        self.time, self.position = self.time + 1, self.position + 0.1 * self.speed
        return self._observe(), -cost, False, self.time == 200, {}

    def _observe(self) -> np.ndarray:
        draw = self.np_random.random()
        self.alarm = (draw < 0.005) - (draw > 0.995)
        state = self.position, self.speed, self.alarm
        return np.concatenate([state, _sparse_noise(self.np_random, 30)], dtype=np.float32)


class Compressor(gymnasium.Env):
    """An air tank to hold at 700 kPa. On 2% of the steps a machine gives notice that it will draw a blast of air.

    The pressure and that notice lie among 22 readings that say nothing. Ignoring the notice costs about 65 an episode,
    and the best control about 1. A random policy's cost is over 10,000.
    """

    observation_space = spaces.Dict(
        {
            name: spaces.Box(-np.inf, np.inf, (size,), np.float32)
            for name, size in {"pascals": 1, "blast": 1, "volts": 6, "vibration": 4, "doors": 10, "kelvin": 2}.items()
        }
    )
    action_space = spaces.Box(0, 0.2, (1,), np.float32)
    """The compressor's flow, in kg/s like the blast."""
    set_point = 700e3

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.pascals = 0, self.set_point + self.np_random.uniform(-30e3, 30e3)
        self.warmth = self.np_random.normal(0, 3, 2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict[str, np.ndarray], float, bool, bool, dict[str, Any]]:
        inflow = action.item() - 0.05 * self.pascals / self.set_point - self.blast
        self.pascals = min(max(self.pascals + 1e6 * inflow + self.np_random.normal(0, 2e3), 100e3), 1e6)
        self.time += 1
        return self._observe(), -(((self.pascals - self.set_point) / 20e3) ** 2), False, self.time == 100, {}

    def _observe(self) -> dict[str, np.ndarray]:
        rng = self.np_random
        self.blast = rng.uniform(0.08, 0.14) * (rng.random() < 0.02)
        self.warmth = 0.99 * self.warmth + rng.normal(0, 0.42, 2)
        readings = {
            "pascals": [self.pascals],
            "blast": [self.blast],
            "volts": rng.normal(400, 3, 6),
            "vibration": rng.standard_t(1.5, 4),
            "doors": rng.integers(1, 5, 10) * (rng.random(10) < 0.02),
            "kelvin": 293 + self.warmth,
        }
        return {name: np.asarray(values, np.float32) for name, values in readings.items()}
