"""A pendulum that pays only at the top, and a weak controller that gets it there but cannot hold it."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

STEP_SECONDS, STEPS = 0.05, 250
GRAVITY, MOTOR, FRICTION = 10.0, 3.0, 0.1  # as angular accelerations
TOP = math.cos(0.3)


class SwingUp(gymnasium.Env):
    """It starts hanging, and a step pays 1 within 0.3 rad of upright. The motor is too weak to lift it in one swing.

    Random torques never get near the top, so training from scratch sees no reward. The observation is the cosine and
    the sine of the angle from upright, and the angular speed.
    """

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Box(-np.inf, np.inf, (3,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.angle, self.speed = 0, math.pi + self.np_random.uniform(-0.3, 0.3), 0.0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.speed += STEP_SECONDS * (GRAVITY * math.sin(self.angle) + MOTOR * float(action[0]) - FRICTION * self.speed)
        self.angle += STEP_SECONDS * self.speed
        self.time += 1
        return self.observe(), float(math.cos(self.angle) > TOP), False, self.time == STEPS, {}

    def observe(self) -> np.ndarray:
        return np.array([math.cos(self.angle), math.sin(self.angle), self.speed], np.float32)


def pump(observation: np.ndarray) -> np.ndarray:
    """Push along the swing until there is energy to pass the top. Nothing catches it there, so it keeps going round."""
    height, _, speed = observation.tolist()
    missing = GRAVITY * (1 - height) - speed**2 / 2 + 1.0
    return np.array([min(max(0.5 * missing * speed, -1), 1)])
