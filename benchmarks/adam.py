"""The time of an update with our Adam, and with Optax's on the same flat vector or on each part's pytree.

taskset -c 0 python benchmarks/adam.py
"""

import time

import jax
import numpy as np
import optax

import upswing
from upswing.algorithms.parts import optimisers

UPDATES, ROUNDS = 20, 7


class FlatOptax(optimisers.Adam):
    def make(self, rate: float) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.settings.max_grad_norm)
        return optax.chain(clip, optax.adam(rate, eps=self.settings.adam_epsilon))

    def init(self) -> optax.OptState:
        return self.make(0.0).init(self.parameters.vector)

    def step(self, state: optax.OptState, step: optimisers.Step) -> tuple[jax.Array, optax.OptState]:
        change, state = self.make(step.rates[0]).update(step.gradient, state)
        return step.vector + change, state


def seconds_per_update(algo: str, variant: str) -> float:
    """The median over a run's updates, each with its rollout."""
    ours, times = optimisers.Adam, []
    optimisers.Adam = FlatOptax if variant == "optax, flat" else ours
    jax.clear_caches()
    settings = {"optimiser": optax.adam} if variant == "optax, by part" else {}
    quiet = {"progress": False, "eval_every": 0, "score_episodes": 0, "preset": False}
    upswing.train(
        "Pendulum-v1", algo, UPDATES * 2048, callback=lambda _: times.append(time.process_time()), **quiet | settings
    )
    optimisers.Adam = ours
    return float(np.median(np.diff(times)))


if __name__ == "__main__":
    variants = ("ours", "optax, flat", "optax, by part")
    for algo in ("ppo", "penalty-ppo"):
        seconds = np.array([[seconds_per_update(algo, variant) for variant in variants] for _ in range(ROUNDS)])
        for variant, ratios in zip(variants[1:], (seconds[:, 1:] / seconds[:, :1]).T, strict=True):
            print(f"{algo}, {variant}: {np.median(ratios):.3f} times ours ({ratios.min():.3f} to {ratios.max():.3f})")
