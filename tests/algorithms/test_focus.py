"""An update's finer units change its steps, and not what the networks compute."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import BOX, OBSERVATIONS, flatten, make_agent, make_rollout

from upswing.extend import PPO
from upswing.learning.stages import Context
from upswing.learning.stages.focus import reward_unit
from upswing.learning.stages.normaliser import keep_mean_output
from upswing.learning.stages.stakes import shorten_quiet_updates
from upswing.maths.returns import RewardScaler
from upswing.networks.critics import CriticDesign
from upswing.networks.encoder import Encoder
from upswing.networks.focus import focus, unfocus

ONES, VALID = np.ones(50, np.float32), np.ones((50, 1), bool)


def observations(centre, spread):
    values = np.random.default_rng(0).normal(size=(50, 1))
    return {OBSERVATIONS.leaves[0].name: np.float32(centre + spread * (values - values.mean()) / values.std())}


def fitted_agent(design):
    agent = make_agent(BOX, design, normalise_observations=True)
    return agent.with_encoders(jax.jit(Encoder.observe)(agent.policy.encoder, observations(0, 10), VALID), None)


@jax.jit
def outputs(agent, observation):
    inputs = agent.inputs(observation)
    distribution = agent.distribution(inputs)
    return distribution.mode()[0][:, 0], agent.prediction(inputs, distribution.mode())


@pytest.mark.parametrize("shared_trunk", [False, True])
def test_a_focused_agent_computes_the_same_and_comes_back(shared_trunk):
    agent = fitted_agent(CriticDesign(True, 2, shared_trunk))
    focused, elsewhere = jax.jit(focus)(agent, observations(5, 2), ONES), observations(-20, 30)
    assert_allclose(outputs(focused, elsewhere), outputs(agent, elsewhere), atol=1e-5)
    assert_allclose(flatten(jax.jit(unfocus)(focused)), flatten(agent), atol=1e-6)


@pytest.mark.parametrize(("spread", "expected"), [(2, 1), (0.1, 0.1), (0, 0), (20, 2)])
def test_features_are_stretched_at_most_tenfold_and_never_shrunk(spread, expected):
    narrow = observations(5, spread)
    features = jax.jit(lambda agent: focus(agent, narrow, ONES).inputs(narrow).features)(fitted_agent(CriticDesign()))
    assert_allclose([features.mean(), features.std()], [0, expected], atol=1e-5)


@pytest.mark.parametrize(("size", "expected"), [(1, 1 / np.sqrt(50.5)), (0.01, 1 / 30), (0, 1), (100, 1)])
def test_the_unit_of_reward_follows_the_last_rollout(size, expected):
    scaler, yes, observe = RewardScaler.empty(1), np.ones((2, 1), bool), jax.jit(RewardScaler.observe)
    for reward in (10, size):
        scaler, local = observe(scaler, np.float32([[reward], [-reward]]), yes, yes, 0.9)
    assert_allclose(reward_unit(PPO(), local, scaler.scale), expected, rtol=1e-5)


@pytest.mark.parametrize("shared_trunk", [False, True])
def test_a_moving_normaliser_leaves_the_set_point_where_it_was(shared_trunk):
    agent, steady = fitted_agent(CriticDesign(True, 2, shared_trunk)), observations(8, 1)
    moved = jax.jit(Encoder.observe)(agent.policy.encoder, steady, VALID)
    expected = np.array(outputs(agent, observations(8, 0)))
    carried = jax.jit(keep_mean_output)(agent, moved, steady, ONES)
    assert_allclose(outputs(carried, observations(8, 0)), expected, atol=1e-5)
    assert np.abs(np.array(outputs(agent.with_encoders(moved, None), observations(8, 0))) - expected).max() > 0.01


@pytest.mark.parametrize(
    ("usual", "loss", "focused", "share"),
    [(0, 0, True, 1), (4, 1, True, 1), (4, 0.04, True, 0.2), (4, 0, True, 0.1), (4, 0.04, False, 1)],
)
@pytest.mark.parametrize("shared_trunk", [False, True])
def test_an_update_with_little_at_stake_is_shortened(usual, loss, focused, share, shared_trunk):
    before, after = (make_agent(BOX, CriticDesign(shared_trunk=shared_trunk), seed) for seed in (0, 1))
    context = Context(PPO(focus=focused), before, make_rollout(before), None, {})
    state, done = shorten_quiet_updates(
        np.float32(usual), context, lambda given: given._replace(agent=after, metrics={"value_loss": loss})
    )
    for part, moved in (("actor", share), ("critic", share if shared_trunk else 1)):
        old, new, found = (flatten(agent.parts([part])) for agent in (before, after, done.agent))
        assert_allclose(found, old + moved * (new - old), atol=1e-6)
    assert_allclose(state, (29 * usual + loss) / 30 if focused else usual, rtol=1e-6)
