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
