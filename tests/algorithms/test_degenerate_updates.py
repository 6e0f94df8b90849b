"""Corners in which an update could go wrong without any error."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import DISCRETE, Echo, Inspector, Match, train

import upswing
from upswing.maths.statistics import standardise
from upswing.training.config import resolve_config


@pytest.mark.parametrize("constant", [0.1, 0.7, 10 / 3, -123.456])
def test_equal_advantages_standardise_to_zero(constant):
    assert_allclose(jax.jit(standardise)(np.full(200, constant, np.float32), np.ones(200, np.float32)), 0, atol=1e-3)


def test_the_first_ratio_is_one_when_the_policy_starts_with_random_outputs():
    settings = {"weight_init": "uniform", "normalise_observations": True, "scale_rewards": False}
    assert_allclose(train(Echo(), Inspector, updates=2, **settings).metrics["ratio_error"], 0, atol=1e-5)


def test_the_critic_keeps_its_values_while_the_reward_scale_shrinks():
    run = train(Match(DISCRETE), "penalty-ppo", scale_rewards=True, penalty_rule="gradients")
    assert run.value([1.0]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        {"penalty_weight": "linear:1:0.1", "penalty_rule": "gradients"},
        {"kl_weight": "linear:1:0.1", "surrogate": "kl-adaptive"},
    ],
)
def test_a_schedule_for_a_weight_that_a_rule_adapts_is_refused(settings):
    with pytest.raises(upswing.UpswingError, match="schedule"):
        resolve_config({"env": "Pendulum-v1", "algo": "penalty-ppo"} | settings)
