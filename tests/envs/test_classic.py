"""The built-in JAX envs against Gymnasium's."""

import functools

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from upswing.envs.compiled.tracing import TracedEnv
from upswing.envs.open import open_env
from upswing.envs.tasks.classic import BUILT_IN
from upswing.settings.run import EnvSettings

COUNT = 1000
# Each range reaches past the env's walls, speed limits and goal.
STATE_RANGES = {
    "Acrobot-v1": ([-np.pi, -np.pi, -4, -9], [np.pi, np.pi, 4, 9]),
    "CartPole-v1": ([-2.6, -3, -0.25, -3], [2.6, 3, 0.25, 3]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-10, -8], [10, 8]),
}
TIME_LIMITS = dict(zip(STATE_RANGES, [500, 500, 200, 999, 200], strict=True))
every_env = pytest.mark.parametrize("name", BUILT_IN)


@functools.cache
def batched_step(name):
    env = BUILT_IN[name]()
    return jax.jit(jax.vmap(lambda state, action: env.step(jax.random.key(0), state, action)))


def random_actions(space, rng):
    if isinstance(space, gymnasium.spaces.Discrete):
        return rng.integers(space.n, size=COUNT, dtype=np.int32)
    return rng.uniform(1.5 * space.low, 1.5 * space.high, (COUNT, 1)).astype(np.float32)


def assert_same_steps(name, states, actions, tolerance=2e-5):
    """Step both versions from each state. Gives Gymnasium's observations and termination flags."""
    real, rows = gymnasium.make(name).unwrapped, []
    states = np.asarray(states, np.float32)
    for state, action in zip(states, actions, strict=True):
        real.reset(seed=0)
        real.state = state.astype(np.float64)
        rows.append((*real.step(action)[:4], np.array(real.state, np.float64)))
    observation, reward, terminated, truncated, state = map(np.array, zip(*rows, strict=True))
    found = batched_step(name)(states, actions)
    for ours, theirs in zip(found[:3], (state, observation, reward), strict=True):
        assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    assert_array_equal(found[3], terminated)
    assert_array_equal(found[4], truncated)
    return observation, terminated


@every_env
def test_spaces_are_gymnasiums(name):
    ours, real = BUILT_IN[name](), gymnasium.make(name)
    assert ours.observation_space == real.observation_space
    assert ours.action_space == real.action_space


@every_env
def test_resets_have_gymnasiums_distribution(name):
    real, env = gymnasium.make(name).unwrapped, BUILT_IN[name]()
    real.reset(seed=0)
    expected = np.array([np.concatenate([real.reset()[0], real.state]) for _ in range(COUNT)])
    keys = np.random.default_rng(0).integers(2**32, size=(COUNT, 2), dtype=np.uint32)
    state, observation = jax.jit(jax.vmap(lambda data: env.reset(jax.random.wrap_key_data(data))))(keys)
    found = np.concatenate([observation, state], axis=1)
    assert stats.ks_2samp(found, expected.astype(np.float32)).pvalue.min() > 1e-4
    varying = np.asarray(state)[:, np.ptp(state, axis=0) > 0]
    assert_allclose(np.corrcoef(varying.T), np.eye(varying.shape[1]), atol=4 / COUNT**0.5)


@every_env
def test_steps_match_all_over_the_state_space(name):
    rng, (low, high) = np.random.default_rng(0), STATE_RANGES[name]
    states = rng.uniform(low, high, (COUNT, len(low)))
    _, terminated = assert_same_steps(name, states, random_actions(BUILT_IN[name].action_space, rng))
    assert terminated.any() == (name != "Pendulum-v1")
    assert not terminated.all()


def test_acrobot_matches_at_its_speed_limits():
    rng, limits = np.random.default_rng(0), np.array([np.pi, np.pi, 4 * np.pi, 9 * np.pi])
    states, actions = rng.uniform(-limits, limits, (COUNT, 4)), rng.integers(3, size=COUNT, dtype=np.int32)
    # At these speeds one Runge-Kutta step sums terms in the thousands, which magnifies float32's rounding.
    observation, _ = assert_same_steps("Acrobot-v1", states, actions, tolerance=5e-3)
    assert_allclose(np.abs(observation[:, 4:]).max(axis=0), limits[2:], rtol=1e-6)


@every_env
def test_steps_match_along_gymnasiums_episodes(name):
    real, states = gymnasium.make(name), []
    actions = random_actions(real.action_space, np.random.default_rng(1))
    real.reset(seed=1)
    for action in actions:
        states.append(np.array(real.unwrapped.state))
        if any(real.step(action)[2:4]):
            real.reset()
    assert_same_steps(name, states, actions)


@every_env
def test_the_id_is_compiled_and_truncates_at_gymnasiums_time_limit(name):
    source, limit = open_env(name, EnvSettings(backend="auto")), TIME_LIMITS[name]
    assert source.is_compiled
    assert gymnasium.spec(name).max_episode_steps == limit
    env, action = TracedEnv(source).current(), {leaf: rows[0] for leaf, rows in source.spec.action.zeros(1).items()}

    @jax.jit
    def truncations():
        def advance(state, _):
            state, outcome = env.step(jax.random.key(0), state, action)
            return state, outcome.truncated

        return jax.lax.scan(advance, env.reset(jax.random.key(0)), length=limit)[1]

    assert np.flatnonzero(truncations()).tolist() == [limit - 1]
