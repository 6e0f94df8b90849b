"""The features together, and the gallery's commands."""

import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gallery import TASKS
from gymnasium import spaces
from probes import train as train_probe
from small_runs import ROOT

from upswing.cli.flags import Parser
from upswing.cli.training import add_train_flags
from upswing.training.config import resolve_config

EVERYTHING = {"memory": "gru", "frame_stack": 2, "noise_correlation": 0.5, "novelty_weight": 0.1}


class Recall:
    """Shows a bit, and pays 1 for naming it two steps later, when two frames no longer hold it. Chance earns a half."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)

    def reset(self, key):
        bit = jax.random.randint(key, (), 0, 2)
        return (bit, 0), jnp.array([2.0 * bit - 1, 0])

    def step(self, key, state, action):
        bit, time = state
        reward = (time == 2) & (action == bit)
        return (bit, time + 1), jnp.array([0, (time + 1) / 3]), reward, time == 2, False, {"illegal": action == 2}

    def action_masks(self, state):
        return jnp.array([True, True, False])


@pytest.mark.parametrize("algo", ["vpg", "trpo", "ppo", "penalty-ppo", "penalty-ppo-replay"])
def test_every_algorithm_learns_with_masks_memory_frames_and_exploration_together(algo):
    run = train_probe(Recall(), algo, updates=30, **EVERYTHING)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.policy))
    # Replay's actor asks the critic of earlier updates, so it moves from the second on.
    assert (run.metrics["kl"]["replay" in algo :][:3] > 0).all() and not run.metrics["info/illegal"].any()
    assert run.metrics["episode_return"][0] < 0.65 and run.metrics["episode_return"][-1] > 0.9


@pytest.mark.parametrize("name", TASKS)
def test_the_gallery_shows_the_command_that_was_run(name):
    page, parser = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8"), Parser("upswing train", "")
    assert f"upswing train {TASKS[name].words}\n" in page
    assert f"images/gallery/{name}.png" in page
    add_train_flags(parser)
    assert resolve_config(parser.read(shlex.split(TASKS[name].words))).algo.startswith("penalty-ppo")
