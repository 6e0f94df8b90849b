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
from upswing.algorithms.parts.batch import Batch
from upswing.algorithms.replay.algorithm import PenaltyPPOReplay
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.algorithms.replay.settling import Settling, drop_poor_start, keep_output_small
from upswing.core.rollout import Rollout
from upswing.networks.history import History
from upswing.networks.layers import Dense

ROWS = 200
drop = jax.jit(drop_poor_start)


def rows_kept(rewards, unit=1.0, episodes=100.0, terminated=False):
    """Of a buffer with one lane and rollouts of one step, once it drops no more. `rewards` are oldest first."""
    reward, no = np.float32(rewards)[:, None], np.zeros((ROWS, 1), bool)
    rows = Rollout({"x": reward}, (), None, reward, no | np.reshape(terminated, (-1, 1)), no, {"x": reward}, ~no)
    buffer = ReplayBuffer.empty(jax.tree.map(lambda array: array[:1], rows), 4 * ROWS, History(1, 0)).extended(rows)
    for _ in range(ROWS // 4):
        buffer = drop(buffer, Settling(np.float32(unit), np.float32(episodes)))
    return int(buffer.held)


def start(first, then, length=40):
    return np.where(np.arange(ROWS) < length, first, then)


@pytest.mark.parametrize(
    ("rewards", "unit", "kept"),
    [
        (start(-1000, -1), 1, 160),
        (start(-1000, 1), 1, 160),
        (start(-4.9, -1), 1, 200),
        # Over 26% of the oldest tenth must be costly for its mean to pass 2. That is 8 of 16.8, and not 4 of 16.4.
        (start(-4.9, -1), 0.5, 164),
        (start(1000, 0), 1, 200),
        (start(0, 0), 1, 200),
        # One row in ten costs 10, which is a root mean square of 3.2.
        (start(-15, -10 * (np.arange(ROWS) % 10 == 0)), 1, 200),
    ],
)
def test_only_a_start_that_cost_far_more_is_dropped(rewards, unit, kept):
    assert rows_kept(rewards, unit) == kept


def test_failures_that_end_episodes_are_kept():
    assert rows_kept(start(-1000, -1), terminated=np.arange(ROWS) < 40) == ROWS


@pytest.mark.parametrize(("episodes", "kept"), [(0, 200), (2, 200), (4, 100), (100, 52)])
def test_two_episodes_and_a_quarter_of_the_run_are_kept(episodes, kept):
    assert rows_kept(-(0.8 ** np.arange(ROWS)), episodes=episodes) == kept


def returns(*values):
    return Batch(*4 * [None], jnp.float32(values), None, None, jnp.full(len(values), 1 / len(values)), None)


@pytest.mark.parametrize(
    ("unit", "dropped", "deviation", "expected"),
    [(1, False, 0.5, 1), (1, True, 0.5, 0.5), (0.1, False, 2, 0.2), (0.6, False, 2, 1), (0.1, True, 0, 1e-4)],
)
def test_the_unit_follows_the_returns_from_the_first_drop(unit, dropped, deviation, expected):
    ended = np.array([[1, 0], [1, 1], [1, 0]], bool)
    rollout = Rollout({}, (), None, None, ended, ended, {}, np.array([[1, 1], [1, 1], [0, 1]], bool))
    after = Settling(jnp.float32(unit), jnp.float32(7)).after(rollout, returns(9 - deviation, 9 + deviation), dropped)
    assert_allclose(after, [expected, 8.5], rtol=1e-6)


@pytest.mark.parametrize(("size", "is_focused", "kept"), [(0.4, True, 0.25), (0.4, False, 1), (0.05, True, 1)])
def test_large_output_weights_shrink_every_value_towards_the_mean_return(size, is_focused, kept):
    agent = make_agent(DISCRETE, PenaltyPPOReplay(critic_sizes=(3,)).critic_design)
    output = agent.critic.output
    critic = dataclasses.replace(agent.critic, output=Dense(size * np.sign(output.weight), output.bias))
    shrunk = keep_output_small(dataclasses.replace(agent, critic=critic), returns(-8, -6), is_focused).critic
    before, after = (own.action_values(own.hidden(np.float32([[-1], [2]]))) for own in (critic, shrunk))
    assert_allclose(after, -7 + kept * (before + 7), rtol=1e-5, atol=1e-6)


@traced
def update_in_unit(algorithm, agent, rollout, unit):
    state = algorithm.init(agent, rollout)._replace(settling=Settling(unit, jnp.float32(0)))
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
    (_, plain), (after, focused) = (update_in_unit(algorithm, agent, rollout, np.float32(unit)) for unit in (1, 0.25))
    assert_allclose(focused["value_loss"], 16 * plain["value_loss"], rtol=1e-4)
    assert_allclose(flatten(after), flatten(agent), atol=1e-6)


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
