"""The simple controller that each of our own envs is compared with, tuned on other episodes than it is scored on."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize

from upswing.core.references import load
from upswing.core.seeding import Stream, env_seeds, stream_key

_ROOT = Path(__file__).resolve().parents[1]
_THERMOSTAT = _ROOT / "examples" / "thermostat.py"
_OWN, _UNSEEN = "upswing.envs.tasks.plants", "upswing.envs.tasks.held_out_plants"

# Each env's controller, and a first guess at its gains.
CONTROLLERS = {
    f"{_THERMOSTAT}:Thermostat": (f"{_THERMOSTAT}:proportional", {"gain": 1200.0, "bias": 900.0}),
    f"{_OWN}:Shop": (f"{_OWN}:order_up_to", {"safety": 1.0}),
    f"{_OWN}:Stage": (f"{_OWN}:proportional_derivative", {"stiffness": 25.0, "damping": 1.5}),
    f"{_OWN}:Lorry": (f"{_OWN}:follow", {"per_metre": 5000.0, "per_kmh": 2500.0, "cruise": 2000.0}),
    f"{_OWN}:Lathe": (f"{_OWN}:change_at", {"soft": 2.5e-4, "hard": 2.3e-4}),
    f"{_UNSEEN}:Reservoir": (f"{_UNSEEN}:linear_release", {"base": 42.0, "per_m3": 1.8e-6, "passed_on": 0.4}),
    f"{_UNSEEN}:Servers": (f"{_UNSEEN}:track_load", {"spare": 0.4, "catch_up": 0.8, "slack": 0.6}),
    f"{_UNSEEN}:Ship": (f"{_UNSEEN}:autopilot", {"rudder": 2.5, "counter_rudder": 30.0}),
    f"{_UNSEEN}:Battery": (f"{_UNSEEN}:buy_low", {"charge_below": 140.0, "supply_above": 210.0}),
}


def mean_return(env: Any, act: Callable[[Any], Any], episodes: int, seed: int) -> float:
    """Over the same episodes that `upswing.evaluate` plays with this seed."""
    total = 0.0
    for episode_seed in env_seeds(stream_key(seed, Stream.SCORE), episodes):
        observation, done = env.reset(seed=episode_seed)[0], False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, done = total + reward, terminated or truncated
    return total / episodes


def tuned_return(name: str, episodes: int, seed: int) -> float:
    env, (controller, guess) = load(name)(), CONTROLLERS[name]

    def score(factors: np.ndarray, episodes: int, seed: int) -> float:
        gains = {gain: value * factor for (gain, value), factor in zip(guess.items(), factors, strict=True)}
        return mean_return(env, functools.partial(load(controller), **gains), episodes, seed)

    simplex = np.vstack([np.ones(len(guess)), 1 + 0.4 * np.eye(len(guess))])
    options = {"initial_simplex": simplex, "maxfev": 40}
    best = minimize(lambda x: -score(x, 60, seed + 1), simplex[0], method="Nelder-Mead", options=options)
    return score(best.x, episodes, seed)
