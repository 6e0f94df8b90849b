"""benchmarks/memory.py measures what runs really use."""

import gymnasium
import numpy as np
import pytest

from upswing.envs.spec import AgentSpec
from upswing.training.config import resolve_config
from upswing.training.footprint import estimate_bytes


def rollout_bytes(shape, dtype, **settings):
    config = resolve_config({"env": "any", **settings})
    spaces = gymnasium.spaces.Box(0, 255, shape, dtype), gymnasium.spaces.Box(-1, 1, (2,))
    return estimate_bytes(config, AgentSpec.of(*spaces, config.env_settings, lambda: None))[0]


@pytest.mark.parametrize(("shape", "patches"), [((4, 84, 84), 20 * 20 * 8 * 8 * 4), ((10, 10, 8), 8 * 8 * 3 * 3 * 8)])
def test_an_image_counts_by_its_patches(shape, patches):
    least = 8 * 256 * 3 * patches * 4
    assert least < rollout_bytes(shape, np.uint8) < 1.25 * least


def test_a_critic_that_reads_only_the_mode_still_makes_a_pass():
    assert rollout_bytes((9,), np.float32, value_samples=0) == rollout_bytes((9,), np.float32, value_samples=1)
