"""The figures for the Penalty PPO paper's three claims, from a finished penalty-ppo-paper study.

    python benchmarks/paper_claims.py STUDY_FOLDER

A critic is tried on states from fresh episodes of its run's final, sampling policy. The truth is what it was trained to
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
from upswing.analysis.records import read_record
from upswing.analysis.statistics import Estimate, difference, mean_of_means
from upswing.envs.tasks.classic import Pendulum
from upswing.storage.study_folder import StudyIndex

STATES, CONTINUATIONS, EPISODE, FAR = 200, 16, 200, 700
ENV = Pendulum()


@jax.jit
def play(policy: upswing.Policy, start: Any, steps: Any, gamma: float, key: Any) -> tuple[Any, Any]:
    """Each lane plays its own number of steps. Gives where it then is, and its discounted return."""

    def step(time: Any, carry: Any) -> Any:
        (state, observation), total = carry
        arrays = {"observation": observation}
        noise = policy.noise(jax.random.fold_in(key, time), (len(steps),))
        action = policy.to_env(policy.distribution(arrays).sample(noise), arrays)["action"]
        *moved, reward, _, _ = jax.vmap(ENV.step, (None, 0, 0))(key, state, action)
        live = time < steps
        place = tuple(jnp.where(live[:, None], new, old) for new, old in zip(moved, (state, observation), strict=True))
        return place, total + live * gamma**time * reward

    return jax.lax.fori_loop(0, steps.max(), step, (start, jnp.zeros(len(steps))))


def errors(folder: Path, seed: int) -> tuple[float, float, float]:
    """The root mean squared error, that over the deviation of the true values, and their mean."""
    with tempfile.TemporaryDirectory() as scratch:
        run = upswing.resume(shutil.copytree(folder, Path(scratch, "run")), progress=False, score_episodes=0)
    gamma, keys = run.settings["gamma"], jax.random.split(jax.random.key(seed), 4)
    times = jax.random.randint(keys[0], (STATES,), 0, EPISODE)
    fresh, _ = play(run.policy, jax.vmap(ENV.reset)(jax.random.split(keys[1], STATES)), times, gamma, keys[2])
    left = EPISODE - times if run.settings["returns"] == "monte-carlo" else jnp.full(STATES, FAR)
    copies, left = jax.tree.map(lambda array: array.repeat(CONTINUATIONS, axis=0), (fresh, left))
    truth = np.asarray(play(run.policy, copies, left, gamma, keys[3])[1]).reshape(STATES, -1).mean(axis=1)
    error = float(np.sqrt(np.mean(np.square(truth - [run.value(seen) for seen in np.asarray(fresh[1])]))))
    return error, error / float(truth.std()), float(truth.mean())


def measures(folder: Path, seed: int) -> dict[str, float]:
    record = read_record(folder, seed)
    assert record.curve is not None, f"{folder} has not finished"
    curve = {
        "thousand steps to −400, or all that it had": min(record.steps_to(-400), record.steps) / 1000,
        "best return over 20 episodes": record.curve.best_return[-1],
    }
    return curve | dict(
        zip(("critic's error", "error ÷ deviation", "mean true value"), errors(folder, seed), strict=True)
    )


def shown(estimate: Estimate) -> str:
    return f"{number(estimate.value)} ({interval(estimate)})"


if __name__ == "__main__":
    root = Path(sys.argv[1])
    groups = [group for group in StudyIndex.read(root).entries if group.seeds]
    runs = {group.variant: [measures(group.run(root, seed), seed) for seed in group.seeds] for group in groups}
    readings = [variant for variant in runs if variant.startswith("penalty-ppo")]
    pairs = [(ours, rival) for ours in readings for rival in runs if rival not in readings]
    head = ["", *(f"`{variant}`" for variant in runs), *(f"`{ours}` − `{rival}`" for ours, rival in pairs)]
    print("| " + " | ".join(head) + " |\n|" + " --- |" * len(head))
    for name in runs[readings[0]][0]:
        samples = {variant: [np.array([run[name] for run in found])] for variant, found in runs.items()}
        gaps = [difference(samples[ours], samples[rival], paired=True)[0] for ours, rival in pairs]
        print("| " + " | ".join([name, *map(shown, [*map(mean_of_means, samples.values()), *gaps])]) + " |")
