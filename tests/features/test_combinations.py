"""The features together, and the gallery's commands."""

import shlex

import jax
import numpy as np
import pytest
from cue import MaskedCue
from fake_envs import TINY
from gallery import TASKS
from small_runs import ROOT

import upswing
from upswing.cli import train
from upswing.cli.flags import Parser
from upswing.training.config import resolve_config

EVERYTHING = {"memory": "gru", "frame_stack": 2, "noise_correlation": 0.5, "novelty_weight": 1.0}


@pytest.mark.parametrize("algo", ["vpg", "trpo"])
def test_masks_memory_frames_and_exploration_need_nothing_of_an_algorithm(algo):
    run = upswing.train(MaskedCue, steps=72, **TINY | EVERYTHING | {"algo": algo})
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.policy))
    assert (run.metrics["kl"] > 0).all() and not run.metrics["info/illegal"].any()


@pytest.mark.parametrize("name", TASKS)
def test_the_gallery_shows_the_command_that_was_run(name):
    page, parser = (ROOT / "docs" / "gallery.md").read_text(encoding="utf-8"), Parser("upswing train", "")
    assert f"upswing train {TASKS[name].words}\n" in page
    assert f"images/gallery/{name}.png" in page
    train.declare(parser)
    assert resolve_config(parser.read(shlex.split(TASKS[name].words))).algo.startswith("penalty-ppo")
