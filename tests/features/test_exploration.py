from types import SimpleNamespace

import jax
import numpy as np
import pytest
from fake_envs import TINY, Counter, counter_policy, policy_for
from gymnasium.spaces import Discrete
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import upswing
from upswing.core.rollout import Rollout
from upswing.learning.stages.novelty import Novelty
from upswing.networks.layers import Builder
from upswing.settings.run import NetworkSettings


def noise_of(policy):
    return np.asarray(jax.jit(lambda key: policy.noise(key, (4, 20_000), correlation=0.8))(jax.random.key(0))[0])


def test_correlated_noise_is_a_standard_normal_at_every_step():
    noise = noise_of(counter_policy())[..., 0]
    assert min(stats.kstest(step, "norm").pvalue for step in noise) > 1e-3
    assert_allclose(np.corrcoef(noise)[0], 0.8 ** np.arange(4), atol=0.02)


def test_correlated_choices_keep_their_probabilities_and_tend_to_repeat():
    chances = np.array([0.6, 0.3, 0.1])
    chosen = np.argmax(np.log(chances) + noise_of(policy_for(Counter.observation_space, Discrete(3)))[:, :, 0], axis=2)
    assert min(stats.chisquare(np.bincount(step), 20_000 * chances).pvalue for step in chosen) > 1e-3
    assert np.mean(chosen[0] == chosen[1]) > chances @ chances + 0.2


def test_correlated_noise_with_a_beta_distribution_is_refused():
    with pytest.raises(upswing.UpswingError, match="noise_correlation does not work with distribution = beta"):
        upswing.train(Counter, noise_correlation=0.9, distribution="beta", **TINY)


def test_the_bonus_is_centred_and_goes_to_the_unfamiliar_state():
    encoder, no = counter_policy().encoder, np.zeros((16, 2), bool)
    novelty = Novelty.create(
        SimpleNamespace(policy=counter_policy()), 2, Builder(NetworkSettings(), np.random.default_rng(0))
    )
    states = np.random.default_rng(0).uniform(0, 0.5, (16, 2, 1)).astype(np.float32)

    @jax.jit
    def reward(novelty, states):
        rollout = Rollout({}, (), None, 0.0 * no, no, no, {"observation": states}, ~no)
        return novelty.reward(encoder, rollout, 0.9, jax.random.key(0))

    errors = []
    for _ in range(10):
        novelty, _, error = reward(novelty, states)
        errors.append(error)
    states[5, 1] = 3
    bonus = np.asarray(reward(novelty, states)[1])
    assert errors[-1] < errors[0] / 100
    assert bonus[5, 1] == bonus.max() > 0
    assert bonus.mean() == pytest.approx(0, abs=1e-5)


def test_the_bonus_changes_what_is_learned_and_no_reported_return():
    without, bonus = (upswing.train(Counter, steps=48, novelty_weight=weight, **TINY).metrics for weight in (0.0, 9.0))
    assert_array_equal([without["episode_return"], bonus["episode_return"]], 6)
    assert (without["value_loss"] != bonus["value_loss"]).all()
