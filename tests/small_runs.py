"""One small shape of run, shared so that the suite compiles it once."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import upswing

ROOT = Path(__file__).resolve().parents[1]
THERMOSTAT = f"{ROOT / 'examples' / 'thermostat.py'}:Thermostat"
ROLLOUT = 256
SMALL = {
    "preset": False,
    "surrogate": "kl-adaptive",
    "num_envs": 4,
    "rollout_steps": 64,
    "eval_every": 0,
    "score_episodes": 0,
    "report": False,
}
SMALL_FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", str(value))]


def train_small(env="Pendulum-v1", rollouts=4, **settings):
    return upswing.train(env, steps=rollouts * ROLLOUT, **{**SMALL, "progress": False, **settings})


def stop_at(rollouts):
    return lambda update: update.step >= rollouts * ROLLOUT and update.stop()


def same_arrays(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.array_equal(a, b) for a, b in pairs)


def assert_same_run(first, second):
    assert first.evaluation == second.evaluation
    assert first.metrics.keys() == second.metrics.keys()
    for name in first.metrics.keys() - {"seconds", "cpu_seconds", "compile_seconds"}:
        np.testing.assert_array_equal(first.metrics[name], second.metrics[name], err_msg=name)
    jax.tree.map(np.testing.assert_array_equal, first.policy, second.policy)


def python(code, *arguments, **options):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
