"""Whole runs on envs whose true values and best actions are known."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import (
    BOX,
    COMMON,
    DISCRETE,
    OBSERVATIONS,
    OWN,
    SEPARATE,
    Delayed,
    Endless,
    Match,
    assert_solves_match,
    flatten,
    make_agent,
    make_rollout,
    train,
)

from upswing.algorithms.replay.algorithm import PenaltyPPOReplay
from upswing.core.clock import Clock
from upswing.core.programs import persistent_cache
from upswing.envs.spec import AgentSpec
from upswing.learning.learner import Learner, LearnerState
from upswing.settings.run import NetworkSettings
from upswing.training.config import resolve_config

every_algorithm = pytest.mark.parametrize("algo", OWN)


def undefined_metrics(run):
    """These runs make no evaluations, so that column is always empty."""
    return {name for name, column in run.metrics.items() if not np.isfinite(column).all()} - {"eval_return"}


@every_algorithm
def test_a_time_limit_is_bootstrapped_through(algo):
    run = train(Endless(), algo, updates=100, gamma=0.9, learning_rate="linear:5e-2:0")
    assert run.value([1.0]) == pytest.approx(10, rel=0.02)
    assert_array_equal(run.metrics["episode_return"], 5)


@every_algorithm
def test_a_delayed_reward_is_discounted_and_termination_wins(algo):
    run = train(Delayed(), algo, gamma=0.5)
    assert_allclose([run.value([0.0]), run.value([1.0])], [0.5, 1], rtol=0.02)


@every_algorithm
def test_the_best_action_is_learned(algo):
    # Without its default entropy target, replay's spread collapses before its critic has seen the best action.
    own = {"target_entropy": PenaltyPPOReplay.target_entropy} if algo == "penalty-ppo-replay" else {}
    # The critic trails the reward scale, which is still falling after 60 updates.
    run = train(Match(), algo, updates=200, **own)
    assert_solves_match(run.policy)
    assert run.value([1.0]) == pytest.approx(run.metrics["episode_return"][-5:].mean(), abs=0.01)


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        pytest.param(DISCRETE, {"surrogate": "kl-fixed", "kl_weight": 1.0}, id="exact Q critic, kl-fixed"),
        pytest.param(BOX, {"critic": "v", "penalty_rule": "losses", "surrogate": "none"}, id="V critic, losses, none"),
        pytest.param(BOX, SEPARATE, id="stopped gradient, separate networks"),
    ],
)
def test_variants_learn_the_best_action_and_its_value(space, settings):
    run = train(Match(space), "penalty-ppo", **{"penalty_rule": "fixed", "scale_rewards": False} | settings)
    assert_solves_match(run.policy, space)
    assert run.value([1.0]) == pytest.approx(1, abs=0.05)


def train_adaptive(target_kl, updates):
    settings = {"surrogate": "kl-adaptive", "kl_weight": 1.0, "adaptive_kl_target": 0.01, "target_kl": target_kl}
    return train(Match(), "ppo", updates, epochs=4, minibatch_size=64, shared_trunk=True, **settings)


def test_kl_adaptive_learns_and_carries_beta_from_update_to_update():
    run = train_adaptive(target_kl=1e9, updates=60)
    assert_solves_match(run.policy)
    kl, beta = run.metrics["kl"], run.metrics["kl_weight"]
    factor = np.select([kl > 0.015, kl < 0.01 / 1.5], [2, 0.5], 1)
    assert set(factor) == {0.5, 1, 2}
    assert beta[0] == 1
    assert_allclose(beta[1:], np.maximum(beta * factor, 2.0**-20)[:-1])


def test_kl_early_stopping_ends_the_update_after_the_epoch_that_passes_the_limit():
    whole, stopped = train_adaptive(1e9, 1).metrics, train_adaptive(1e-9, 1).metrics
    assert (whole["gradient_steps"], stopped["gradient_steps"]) == (16, 4)
    first_epoch = float(stopped["kl"][0])
    assert train_adaptive(0.99 * first_epoch, 1).metrics["gradient_steps"] == 4
    assert train_adaptive(1.01 * first_epoch, 1).metrics["gradient_steps"] > 4


@every_algorithm
def test_zero_rewards_and_a_constant_observation_change_nothing_but_for_an_entropy_bonus(algo):
    first_entropy = 0.5 * np.log(2 * np.pi * np.e * 0.5**2)
    run = train(Endless(reward=0.0), algo, updates=3, initial_std=0.5, entropy_weight=0.0)
    assert run.value([1.0]) == 0
    assert_allclose(run.metrics["entropy"], first_entropy, rtol=1e-5)
    # A constant return has no variance to explain.
    assert undefined_metrics(run) == {"explained_variance"}
    entropy = train(Endless(reward=0.0), algo, updates=3, initial_std=0.5, entropy_weight=0.1).metrics["entropy"]
    assert (np.diff([first_entropy, *entropy]) > 1e-3).all()


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_the_rewards_unit_does_not_change_what_is_learned(factor):
    plain, scaled = (train(Match(reward=reward), "penalty-ppo", updates=5) for reward in (1.0, factor))
    assert_allclose(flatten(scaled.policy), flatten(plain.policy), atol=1e-3)
    assert_allclose(scaled.metrics["episode_return"], factor * plain.metrics["episode_return"], rtol=1e-3)
    assert scaled.value([1.0]) == pytest.approx(factor * plain.value([1.0]), rel=1e-3)


def test_a_rollout_of_65_with_minibatches_of_64():
    run = train(Match(), "penalty-ppo", num_envs=1, rollout_steps=65, minibatch_size=64, epochs=4, penalty_rule="fixed")
    assert undefined_metrics(run) == set()
    assert_array_equal(run.metrics["gradient_steps"], 8)
    assert_solves_match(run.policy)


@every_algorithm
def test_filler_rows_enter_no_loss_or_statistic(algo):
    algorithm = resolve_config({"env": Match(), "algo": algo} | COMMON | OWN[algo]).algorithm
    agent = make_agent(
        BOX, algorithm.critic_design, hidden_sizes=(16,), weight_init="orthogonal", normalise_observations=True
    )
    rollout = make_rollout(agent, algorithm.rollout_steps, algorithm.num_envs)
    # As from a vector env: an episode is truncated, and the row after it is filler.
    ends = (np.random.default_rng(0).random(rollout.valid.shape) < 0.6) & (np.arange(len(rollout.valid)) % 2 == 0)[
        :, None
    ]
    valid = ~np.roll(ends, 1, axis=0)
    rollout = rollout._replace(terminated=np.zeros_like(ends), truncated=ends)

    def spoil(array):
        return np.where(valid.reshape(*valid.shape, *[1] * (array.ndim - 2)), array, 3 * array + 5)

    spoiled = jax.tree.map(lambda array: array if array.dtype == bool else spoil(array), rollout)

    def learned(result):
        """A replay buffer holds padding as it came, so the algorithm's own state is left out."""
        return flatten((result.state.agent, result.state.stages, result.metrics, result.worst_values))

    with persistent_cache():
        layouts = AgentSpec(OBSERVATIONS, agent.policy.action_layout, OBSERVATIONS)
        first = LearnerState.create(algorithm, NetworkSettings(), layouts, np.zeros(2, np.uint32))._replace(agent=agent)
        learner = Learner(algorithm, layouts, first, Clock())
        start, key = learner.start(), np.zeros(2, np.uint32)
        clean, dirty, counted = (
            learned(learner.learn(algorithm.at(0), start, one, key))
            for one in (rollout._replace(valid=valid), spoiled._replace(valid=valid), spoiled)
        )
    assert np.isfinite(clean).all()
    assert_array_equal(dirty, clean)
    assert not np.allclose(counted, clean)
