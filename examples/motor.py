"""Current control of a DC motor from gym-electric-motor (`pip install gym-electric-motor`), and a PI controller."""

import gym_electric_motor  # noqa: F401 (registers its envs)
import gymnasium
import numpy as np


def motor(supply_volts: float = 60.0) -> gymnasium.Env:
    """Its task Cont-CC-PermExDc-v0, in episodes of 20 ms. The action is the converter's duty cycle.

    The reward is minus the current's error. Too much current trips the drive, which ends the episode.
    """
    supply = {"u_nominal": supply_volts}
    return gymnasium.make("Cont-CC-PermExDc-v0", max_episode_steps=200, visualization=(), supply=supply)


class CurrentPI:
    """A PI loop with a feed-forward of the back EMF. Its gains were tuned by Nelder-Mead on 30 episodes."""

    def __init__(self, p: float = 0.639, i: float = 0.0554, back_emf: float = 1.10237) -> None:
        self.p, self.i, self.back_emf, self.integral = p, i, back_emf, 0.0

    def act(self, observation: tuple[np.ndarray, np.ndarray]) -> list[float]:
        (speed, _, current, *_), (wanted,) = observation
        self.integral += self.i * (wanted - current)
        return [min(max(self.p * (wanted - current) + self.integral + self.back_emf * speed, -1.0), 1.0)]
