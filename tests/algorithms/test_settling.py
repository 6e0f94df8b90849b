"""Replay's focus: dropping a poor start, and updating in the units of what is left."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kill_and_resume import fingerprint
from numpy.testing import assert_allclose
from probes import BOX, DISCRETE, Match, flatten, make_agent, make_rollout, traced, train
from small_runs import stop_at

import upswing
from upswing.algorithms.parts.batch import Batch, make_batch
from upswing.algorithms.replay.algorithm import PenaltyPPOReplay
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.algorithms.replay.settling import drop_poor_start, fit_value_level, keep_output_small, next_unit
from upswing.core.rollout import CostPrices, Rollout
from upswing.networks.history import History
from upswing.networks.layers import Dense

ROWS = 200
ROW = np.arange(ROWS)
drop = jax.jit(drop_poor_start)


def rows_kept(rewards, is_focused=False, episode=10, terminated=False, costs=0):
    """Of a buffer with one lane and rollouts of one step, once it drops no more. `rewards` are oldest first."""
    reward, terminated, costs, row = (np.broadcast_to(x, ROWS)[:, None] for x in (rewards, terminated, costs, ROW))
    phase = np.float32(row % episode)
    ends, costs = phase == episode - 1, np.float32(costs)[..., None]
    rows = Rollout(
        {"x": phase}, (), None, np.float32(reward), terminated, ends, {"x": phase + 1}, row >= 0, costs=costs
    )
    first = jax.tree.map(lambda array: array[:1], rows)
    buffer = ReplayBuffer.empty(first, 4 * ROWS, History(1, 0)).extended(rows)
    units = first._replace(reward_scale=np.float32(2), cost_prices=CostPrices(*np.float32([[0.5], [0]])))
    for _ in range(ROWS // 4):
        buffer = drop(buffer, units, is_focused)
    return int(buffer.held)


def start(first, then):
    return np.where(ROW < 40, first, then)


@pytest.mark.parametrize(
    ("rewards", "is_focused", "kept"),
    [
        (start(-1000, -1), False, 160),
        (start(-1000, 1), False, 160),
        (start(-4.9, -1), False, 200),
        # Over 26% of the oldest tenth must be costly for its mean to pass 2. That is 8 of 16, and not 4 of 16.
        (start(-4.9, -1), True, 164),
        (start(1000, 0), False, 200),
        (start(0, 0), False, 200),
        # One row in ten costs 10, which is a root mean square of 3.2.
        (start(-15, -10 * (ROW % 10 == 0)), False, 200),
        # Of 176 rows, the oldest 17 cost 15.6 against 5 × 3.02. Of 172, they cost 11.9.
        (start(-16, -10 * (ROW % 10 == 0)), False, 172),
    ],
)
def test_only_a_start_that_cost_far_more_is_dropped(rewards, is_focused, kept):
    assert rows_kept(rewards, is_focused) == kept


def test_failures_that_end_episodes_are_no_reason_to_drop_and_recent_ones_are_a_reason_not_to():
    failed = ROW % 10 == 9
    assert rows_kept(np.where(failed & (ROW < 40), -1000, -1), terminated=failed) == ROWS
    assert rows_kept(np.where(failed, -100, start(-10, -0.1)), terminated=failed) == ROWS


def test_a_success_that_has_not_recurred_is_kept():
    """Row 29 comes into the oldest tenth once 12 rows have gone."""
    assert rows_kept(np.where(ROW == 29, 10, start(-4, -0.04))) == ROWS - 12


def test_a_start_is_judged_with_the_constraints_penalties():
    assert rows_kept(start(-1000, -1), costs=start(0, 999)) == ROWS
    assert rows_kept(-1, costs=start(999, 0)) == 160


@pytest.mark.parametrize(("episode", "kept"), [(200, 200), (100, 200), (25, 96), (10, 52)])
def test_a_whole_episode_and_a_quarter_of_the_run_are_kept(episode, kept):
    """The last 50 rows hold the starts of two episodes of 25 steps, and the last 48 do not."""
    assert rows_kept(-(0.8**ROW), episode=episode) == kept


def returns(*values):
    return Batch(*4 * [None], jnp.float32(values), None, None, jnp.full(len(values), 1 / len(values)), None)


@pytest.mark.parametrize(
    ("unit", "dropped", "deviation", "expected"),
    [(1, 0, 0.9, 1), (1, 1, 0.9, 0.9), (0.1, 0, 2, 0.2), (0.1, 0, 0.1, 0.08), (0.6, 0, 2, 1), (1e-4, 1, 0, 1e-4)],
)
def test_the_unit_follows_the_returns_from_the_first_drop(unit, dropped, deviation, expected):
    assert_allclose(next_unit(unit, returns(9 - deviation, 9 + deviation), bool(dropped)), expected, rtol=1e-5)


@pytest.mark.parametrize(("size", "is_focused", "kept"), [(1.6, True, 0.25), (1.6, False, 1), (0.3, True, 1)])
def test_large_output_weights_shrink_every_value_towards_the_mean_return(size, is_focused, kept):
    agent = make_agent(DISCRETE, PenaltyPPOReplay(critic_sizes=(3,)).critic_design)
    output = agent.critic.output
    critic = dataclasses.replace(agent.critic, output=Dense(size * np.sign(output.weight), output.bias))
    shrunk = keep_output_small(dataclasses.replace(agent, critic=critic), returns(-8, -6), is_focused).critic
    before, after = (own.action_values(own.hidden(np.float32([[-1], [2]]))) for own in (critic, shrunk))
    assert_allclose(after, -7 + kept * (before + 7), rtol=1e-5, atol=1e-6)


@traced
def values_before_and_after(algorithm, agent, rollout, is_focused):
    batch = make_batch(algorithm, agent, rollout, jax.random.key(0))
    return [own.prediction(batch.inputs, batch.action) for own in (agent, fit_value_level(agent, batch, is_focused))]


def test_a_focused_update_starts_from_values_with_the_returns_mean():
    algorithm = PenaltyPPOReplay(critic_sizes=(3,))
    agent = make_agent(DISCRETE, algorithm.critic_design)
    rollout = make_rollout(agent)
    rollout = rollout._replace(reward=rollout.reward - 50)
    before, after = values_before_and_after(algorithm, agent, rollout, True)
    assert_allclose(after, before - before.mean() + rollout.reward.mean(), rtol=1e-5)
    assert_allclose(*values_before_and_after(algorithm, agent, rollout, False))


@traced
def update_in_unit(algorithm, agent, rollout, unit):
    state = algorithm.init(agent, rollout)._replace(reward_unit=unit)
    agent, _, metrics = algorithm.update(agent, state, rollout, jax.random.key(0))
    return agent, metrics


def test_a_focused_update_has_other_units_and_gives_the_same_networks_back():
    still = {"learning_rate": 0.0, "critic_learning_rate": 0.0, "forecast_weight": None, "target_entropy": None}
    algorithm = PenaltyPPOReplay(critic_sizes=(3,), update_ratio=2, buffer_size=64, **still)
    agent = make_agent(BOX, algorithm.critic_design, normalise_observations=True)
    rollout = make_rollout(agent)._replace(reward_scale=np.float32(1))
    wide = jax.tree.map(lambda array: 5 * array + 3, rollout.observation)
    agent = agent.with_encoders(jax.jit(type(agent.policy.encoder).observe)(agent.policy.encoder, wide, rollout.valid))
    critic = jax.tree.map(lambda array: array / 100, agent.critic)
    agent = dataclasses.replace(agent, critic=critic, average_critic=critic)
    (one, coarse), (other, fine) = (update_in_unit(algorithm, agent, rollout, np.float32(x)) for x in (0.5, 0.125))
    assert_allclose(fine["value_loss"], 16 * coarse["value_loss"], rtol=1e-4)
    assert_allclose(flatten(one), flatten(other), atol=1e-6)
    # Only the values' level has been fitted.
    before, after = ((own.policy, own.critic.body, own.critic.output.weight) for own in (agent, other))
    assert_allclose(flatten(before), flatten(after), atol=1e-6)


class Steep(Match):
    """The cost falls from 400 to 0.002 across the action's range."""

    def step(self, key, state, action):
        state, observation, *_ = super().step(key, state, action)
        return state, observation, -jnp.exp(6 * action[0]), False, True


def test_a_run_drops_its_poor_start_and_resumes_exactly(tmp_path):
    settings = {"updates": 30, "buffer_size": 8192, "report": False}
    metrics = train(Steep(), "penalty-ppo-replay", out=tmp_path / "whole", **settings).metrics
    first = np.argmax(metrics["buffer_samples"] < metrics["step"])
    assert 0 < first < 25
    assert (metrics["reward_unit"][: first + 1] == 1).all()
    assert metrics["reward_unit"][-1] < 0.1
    train(Steep(), "penalty-ppo-replay", out=tmp_path / "parts", callback=stop_at(first + 2), **settings)
    upswing.resume(tmp_path / "parts", env=Steep(), progress=False)
    assert fingerprint(tmp_path / "parts") == fingerprint(tmp_path / "whole")
