"""Sparse features get an ordinary size, features that are noise are turned down, and a rare signal is still used."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose
from probes import BOX, forward, train

import upswing
from upswing.algorithms.replay.algorithm import outcomes_of
from upswing.core.rollout import Rollout
from upswing.core.spaces import Layout
from upswing.extend import PPO, make_batch
from upswing.learning.stages.normaliser import keep_outputs
from upswing.learning.stages.relevance import evidence_in
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.networks.encoder import Encoder
from upswing.networks.focus import focus
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.settings.run import NetworkSettings

ROWS, LAYOUT = 1000, Layout.of(spaces.Box(-np.inf, np.inf, (3,)), "observation")
VALID = np.ones((ROWS, 1), bool)
observe = jax.jit(Encoder.observe, static_argnums=3)


def readings(seed=0, unit=1.0):
    """A normal feature, and two that are ±5 on a share of 0.04 and of 0.01 of the steps."""
    rng, values = np.random.default_rng(seed), np.zeros((ROWS, 3), np.float32)
    values[:, 0] = rng.normal(size=ROWS)
    for column, count in ((1, 40), (2, 10)):
        values[rng.choice(ROWS, count, replace=False), column] = np.resize([5, -5], count)
    return {"observation": unit * values}


def fitted(design=CriticDesign(), weigh=True, unit=1.0):  # noqa: B008
    builder = Builder(NetworkSettings(hidden_sizes=(4,), weight_init="uniform"), np.random.default_rng(0))
    agent = Agent.create(Policy.create(LAYOUT, Layout.of(BOX, "action"), builder), Layout(()), design, builder)
    return agent.with_encoders(observe(agent.policy.encoder, readings(unit=unit), VALID, weigh))


def with_relevance(agent, *relevance):
    return agent.with_encoders(dataclasses.replace(agent.policy.encoder, relevance=np.float32(relevance)))


def one_step_episodes(view, reward, final=None):
    view, final = ({"observation": x["observation"][:, None]} for x in (view, final or view))
    return Rollout(view, (np.zeros((ROWS, 1, 1), np.float32),), None, reward[:, None], VALID, ~VALID, final, VALID)


@pytest.mark.parametrize("unit", [1e-6, 1e4])
@pytest.mark.parametrize(("weigh", "sizes"), [(True, [1 / 0.7, 1 / 0.7]), (False, [5, 10])])
def test_a_sparse_feature_has_one_size_when_present_however_rare_it_is(weigh, sizes, unit):
    features = fitted(weigh=weigh, unit=unit).policy.encoder(readings(unit=unit))
    assert_allclose([features[:, 0].std(), *features[:, 1:].max(axis=0)], [1, *sizes], rtol=1e-3)


def test_the_absolute_deviation_is_a_mean_over_all_rollouts_and_leaves_padding_out():
    encoder, later, valid = fitted().policy.encoder, readings(1), np.arange(ROWS)[:, None] < 600
    later["observation"][600:] = 3
    both = np.concatenate([readings()["observation"], later["observation"][:600]])
    expected = np.abs(both - both.mean(axis=0)).mean(axis=0)
    assert_allclose(observe(encoder, later, valid, True).absolute_deviation, expected, rtol=0.08)


@pytest.mark.parametrize("normalise", [True, False])
def test_only_a_normalised_feature_has_a_gain(normalise):
    encoder = Encoder.create(Layout.of(spaces.Box(-1, 1, (1,)), "observation"), normalise)
    rare = {encoder.layout.leaves[0].name: np.float32(np.arange(100) % 10 == 0).reshape(100, 1, 1)}
    gain = encoder.observe(rare, jnp.ones((100, 1), bool), weigh=True).gain
    # Its mean absolute deviation is 0.18, and its standard one 0.3.
    assert_allclose(gain, 0.18 / 0.3 / 0.7 if normalise else 1, rtol=1e-3)


def test_focus_does_not_turn_a_feature_up_again():
    agent, view = with_relevance(fitted(), 0.25, 1, 1), readings(1)
    features = focus(agent, view, np.ones(ROWS, np.float32), weigh=True).inputs(view).features
    assert_allclose([features[:, 0].std(), *features[:, 1:].max(axis=0)], [0.25, 1 / 0.7, 1 / 0.7], rtol=0.05)


def test_a_trained_start_keeps_its_outputs_when_the_gains_change():
    agent, view = fitted(weigh=False), readings(2)
    moved = with_relevance(agent.with_encoders(observe(agent.policy.encoder, readings(1), VALID, True)), 0.3, 1, 1)
    view["observation"] *= 0.9
    outputs = [one.policy.outputs(view)[0] for one in (agent, keep_outputs(agent, moved.policy.encoder))]
    assert_allclose(*outputs, atol=1e-5)


def test_the_evidence_is_the_regression_of_the_error_on_each_features_effect():
    agent, view = fitted(), readings(1)
    reward = np.random.default_rng(3).normal(view["observation"][:, 0]).astype(np.float32)
    batch = make_batch(PPO().at(0), agent, one_step_episodes(view, reward), jax.random.key(0))
    features = np.asarray(batch.inputs.features, np.float64)
    sides = [[forward(agent.critic, features + step * unit)[:, 0] for unit in np.eye(3)] for step in (1e-6, -1e-6)]
    effects = np.subtract(*sides).T / 2e-6 * (features - features.mean(axis=0))
    error = reward - forward(agent.critic, features)[:, 0]
    expected = np.array([(error - error.mean()) @ effects, np.square(effects).sum(axis=0)]) / (ROWS * error.var())
    assert_allclose(evidence_in(agent, batch), expected, rtol=2e-3, atol=1e-7)


def test_a_feature_that_is_turned_down_counts_for_less_in_the_forecast():
    agent = with_relevance(fitted(CriticDesign(True, 0, forecasts=True)), 0.5, 1, 1)
    rollout = one_step_episodes(readings(1), readings(2)["observation"][:, 0], readings(3))
    sizes = np.square([1, 0.5, 0.2 / 0.7, 0.1 / 0.7])
    assert_allclose(outcomes_of(agent, rollout).std(axis=0), sizes / np.sqrt(np.mean(sizes**2)), rtol=1e-2)


class Cluttered:
    """The reward follows the first feature. The second is ±1 on a twentieth of the steps, when the action must match
    it. The other ten are noise."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (12,)), BOX

    def reset(self, key):
        values = jax.random.normal(key, (12,))
        values = values.at[1].set(jnp.sign(values[1]) * (jnp.abs(values[1]) > 1.96))
        return values, values

    def step(self, key, state, action):
        reward = state[0] - 10 * (jnp.abs(state[1]) - state[1] * action[0])
        return *self.reset(key), reward, True, False


# A critic of one small layer cannot learn how the rare feature and the action interact.
REPLAY = {"critic_sizes": (32, 32), "warm_up_steps": 8000, "target_entropy": 0.5, "learning_rate": 3e-3}
REPLAY |= {"buffer_size": 8192, "critic_learning_rate": 1e-2}


@pytest.mark.parametrize("algo", ["ppo", "penalty-ppo-replay"])
def test_training_turns_down_the_noise_and_uses_the_rare_feature(algo, tmp_path):
    train(Cluttered, algo, updates=100, out=tmp_path, report=False, **(REPLAY if "replay" in algo else {}))
    policy, cues = upswing.load_policy(tmp_path), np.zeros((2, 12), np.float32)
    relevance, cues[:, 1] = np.asarray(policy.encoder.relevance), (-1, 1)
    assert relevance[0] > 0.9 and relevance[2:].mean() < 0.85
    assert_allclose(policy.act(cues).ravel(), [-1, 1], atol=0.1)
