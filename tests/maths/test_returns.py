import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from upswing.maths.returns import RewardScaler, lambda_returns, monte_carlo_returns

NEVER = [0, 0, 0, 0]
observe = jax.jit(RewardScaler.observe)


def lane(values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


def returns(reward, next_value, terminated=NEVER, truncated=NEVER, gamma=0.5, gae_lambda=0.5):
    flags = lane(terminated, bool), lane(truncated, bool)
    return np.asarray(jax.jit(lambda_returns)(lane(reward), lane(next_value), *flags, gamma, gae_lambda))[:, 0]


@pytest.mark.parametrize(
    ("gae_lambda", "expected"),
    [(0.0, [5, 10, 15, 20]), (0.5, [5.375, 9.5, 14, 20]), (1.0, [5.25, 8.5, 13, 20])],
)
def test_lambda_returns_by_hand(gae_lambda, expected):
    assert_allclose(returns([1, 2, 3, 4], [8, 16, 24, 32], gae_lambda=gae_lambda), expected)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        pytest.param([0, 1, 0, 0], NEVER, [3.5, 2, 14, 20], id="termination drops the bootstrap"),
        pytest.param(NEVER, [0, 1, 0, 0], [5.5, 10, 14, 20], id="truncation keeps it"),
        pytest.param([0, 1, 0, 0], [0, 1, 0, 0], [3.5, 2, 14, 20], id="termination wins"),
    ],
)
def test_either_flag_cuts_the_trace(terminated, truncated, expected):
    assert_allclose(returns([1, 2, 3, 4], [8, 16, 24, 32], terminated, truncated), expected)


def test_a_huge_reward_does_not_leak_into_the_truncated_episode_before_it():
    found = returns([1, 1, 1e9, 1e9], [2, 2, 0, 0], truncated=[0, 1, 0, 1], gae_lambda=1.0)
    assert_allclose(found, [2, 2, 1.5e9, 1e9])


def test_a_reward_on_the_rollouts_last_step_counts():
    assert_allclose(returns([0, 0, 0, 1], NEVER), [1 / 64, 1 / 16, 1 / 4, 1])


def test_monte_carlo_returns_stop_at_each_end_and_never_bootstrap():
    found = jax.jit(monte_carlo_returns)(lane([1, 2, 4, 8]), lane([0, 1, 0, 0], bool), 0.5)
    assert_allclose(found, lane([2, 2, 8, 8]))


@pytest.mark.parametrize("seed", range(5))
def test_return_minus_value_is_the_discounted_sum_of_td_errors(seed):
    rng = np.random.default_rng(seed)
    reward, value, next_value = rng.normal(size=(3, 20, 3))
    terminated, truncated = rng.random((2, 20, 3)) < 0.15
    gamma, gae_lambda = rng.uniform(0.5, 1, 2).tolist()
    done = terminated | truncated
    next_value[:-1] = np.where(done[:-1], next_value[:-1], value[1:])
    error = reward + gamma * next_value * ~terminated - value
    advantage = np.zeros_like(error)
    for start, column in np.ndindex(error.shape):
        for time in range(start, len(error)):
            advantage[start, column] += (gamma * gae_lambda) ** (time - start) * error[time, column]
            if done[time, column]:
                break
    found = jax.jit(lambda_returns)(reward, next_value, terminated, truncated, gamma, gae_lambda)
    assert_allclose(np.asarray(found) - value, advantage, atol=1e-5)


def scaler_after(reward, done, valid=None, gamma=0.5):
    """The rewards are fed three at a time, so that episodes straddle rollouts."""
    scaler = RewardScaler.empty(1)
    columns = lane(reward), lane(done, bool), lane(valid or [1] * len(reward), bool)
    for start in range(0, len(reward), 3):
        scaler, _ = observe(scaler, *(column[start : start + 3] for column in columns), gamma)
    return scaler


def test_reward_scale_over_four_step_episodes():
    # Each episode's discounted sums are 1, 1.5, 1.75 and 1.875.
    scaler = scaler_after([1] * 12, [0, 0, 0, 1] * 3)
    assert scaler.moments.seen == 12
    assert_allclose(scaler.moments.mean, [49 / 32], rtol=1e-6)
    assert_allclose(scaler.moments.variance, [115 / 1024], rtol=1e-5)
    assert_allclose(scaler.scale, np.sqrt(115) / 32, rtol=1e-5)


def test_reward_scale_ignores_filler_rows():
    scaler = scaler_after([1, 1, 1, 1, 999] * 3, [0, 0, 0, 1, 0] * 3, [1, 1, 1, 1, 0] * 3)
    assert scaler.moments.seen == 12
    assert_allclose(scaler.scale, np.sqrt(115) / 32, rtol=1e-5)


@pytest.mark.parametrize(("reward", "scale"), [(0, 1), (-50, 5)])
def test_reward_scale_of_a_constant_return(reward, scale):
    assert_allclose(scaler_after([reward] * 6, [1] * 6).scale, scale, rtol=1e-6)
