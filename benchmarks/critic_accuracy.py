"""Is Penalty PPO's V̂ nearer the truth than PPO's V? Reads a finished penalty-ppo-paper study.

    python benchmarks/critic_accuracy.py STUDY_FOLDER

The states come from fresh episodes of each run's final, sampling policy. The truth is what that critic was trained to
predict: the mean discounted return of many continuations, to the episode's end or, if it bootstraps, far beyond it.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import upswing
from upswing.analysis.formatting import interval, number
from upswing.analysis.statistics import difference, mean_of_means
from upswing.envs.classic.pendulum import Pendulum
from upswing.storage.study_folder import Index

STATES, CONTINUATIONS, EPISODE, FAR = 200, 16, 200, 700
ENV = Pendulum()


@jax.jit
def play(policy: upswing.Policy, start: Any, steps: Any, gamma: float, key: Any) -> tuple[Any, Any]:
    """Each lane plays its own number of steps. Gives where it then is, and its discounted return."""

    def step(time: Any, carry: Any) -> Any:
        (state, observation), total = carry
        arrays = {"observation": observation}
        noise = policy.noise(jax.random.fold_in(key, time), (len(steps),))
        action = policy.to_env(policy.distribution(arrays).sample(noise))["action"]
        *moved, reward, _, _ = jax.vmap(ENV.step, (None, 0, 0))(key, state, action)
        live = time < steps
        place = tuple(jnp.where(live[:, None], new, old) for new, old in zip(moved, (state, observation), strict=True))
        return place, total + live * gamma**time * reward

    return jax.lax.fori_loop(0, steps.max(), step, (start, jnp.zeros(len(steps))))


def errors(folder: Path, seed: int) -> tuple[float, float]:
    """The root mean squared error, and that over the deviation of the true values."""
    with tempfile.TemporaryDirectory() as scratch:
        run = upswing.resume(shutil.copytree(folder, Path(scratch, "run")), progress=False, score_episodes=0)
    gamma, keys = run.settings["gamma"], jax.random.split(jax.random.key(seed), 4)
    times = jax.random.randint(keys[0], (STATES,), 0, EPISODE)
    fresh, _ = play(run.policy, jax.vmap(ENV.reset)(jax.random.split(keys[1], STATES)), times, gamma, keys[2])
    left = EPISODE - times if run.settings["returns"] == "monte-carlo" else jnp.full(STATES, FAR)
    copies, left = jax.tree.map(lambda array: array.repeat(CONTINUATIONS, axis=0), (fresh, left))
    truth = np.asarray(play(run.policy, copies, left, gamma, keys[3])[1]).reshape(STATES, -1).mean(axis=1)
    error = float(np.sqrt(np.mean(np.square(truth - [run.value(seen) for seen in np.asarray(fresh[1])]))))
    return error, error / float(truth.std())


if __name__ == "__main__":
    root, baseline = Path(sys.argv[1]), None
    print("| variant | error | minus the first's | error ÷ deviation | minus the first's |\n|" + " --- |" * 5)
    for group in filter(lambda group: group.seeds, Index.read(root).groups):
        measured = np.array([errors(group.run(root, seed), seed) for seed in group.seeds]).T
        baseline, cells = measured if baseline is None else baseline, [group.variant]
        for ours, theirs in zip(measured, baseline, strict=True):
            mean, gap = mean_of_means([ours]), difference([ours], [theirs])[0]
            cells += [f"{number(mean.value)} ({interval(mean)})"]
            cells += ["" if measured is baseline else f"{number(gap.value)} ({interval(gap)})"]
        print("| " + " | ".join(cells) + " |", flush=True)
