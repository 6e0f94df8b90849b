"""Freezing, the target entropy, the KL limit, and the critic's own learning rate, passes and gradient penalty."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from probes import (
    BOX,
    DISCRETE,
    OWN,
    SEPARATE,
    Match,
    derivative,
    flatten,
    forward,
    make_agent,
    make_rollout,
    samples_of,
    traced,
    train,
)
from scipy import special, stats

import upswing
from upswing.algorithms.penalty_ppo import PenaltyPPO
from upswing.algorithms.ppo import PPO
from upswing.algorithms.vpg import VPG

ONE_STEP = {"returns": "monte-carlo", "minibatch_size": 32, "epochs": 1, "max_grad_norm": None, "adam_epsilon": 1e-12}
PLAIN = PenaltyPPO(**OWN["penalty-ppo"] | SEPARATE | ONE_STEP | {"learning_rate": 0.01, "penalty_rule": "fixed"})
AGENT = make_agent(BOX, PLAIN.critic_design)
ROLLOUT = make_rollout(AGENT)
STATES, ACTIONS, RETURNS = samples_of(ROLLOUT)


def q_value(critic, states=STATES, actions=ACTIONS):
    return forward(critic, np.c_[states, actions.clip(-1, 1)])[:, 0]


@traced
def update(algorithm, agent):
    return algorithm.update(agent, algorithm.init(agent, ROLLOUT), ROLLOUT, jax.random.key(0))[0]


@traced
def loss(algorithm, agent, rollout):
    return algorithm.loss(agent, algorithm.prepare(agent, rollout, jax.random.key(0)))[0]


def steps_taken(**settings):
    """How far the actor's and the critic's parameters move. Adam's first step is the learning rate, in every one."""
    after = update(dataclasses.replace(PLAIN, **settings), AGENT)
    parts = (after.policy.actor, AGENT.policy.actor), (after.critic, AGENT.critic)
    return [np.abs(flatten(new) - flatten(old)).max() for new, old in parts]


@pytest.mark.parametrize("part", ["actor", "critic"])
@pytest.mark.parametrize(("side", "factor"), [("above", 0.99), ("above", 1.01), ("below", 0.99), ("below", 1.01)])
def test_a_part_is_frozen_on_its_side_of_the_threshold(part, side, factor):
    error = np.sqrt(np.mean((RETURNS - q_value(AGENT.critic)) ** 2)) / RETURNS.std()
    open_limits = {f"freeze_{p}_{s}": x for p in ("actor", "critic") for s, x in (("above", 1e9), ("below", 1e-9))}
    frozen = (side == "above") == (factor < 1)
    expected = [0 if frozen and part == own else 0.01 for own in ("actor", "critic")]
    assert_allclose(steps_taken(**open_limits | {f"freeze_{part}_{side}": float(factor * error)}), expected, atol=1e-6)


def test_limits_that_freeze_a_part_for_good_are_refused():
    with pytest.raises(upswing.UpswingError, match="the actor never moves"):
        upswing.train("Pendulum-v1", freeze_actor_above=0.2, freeze_actor_below=0.3)


def test_the_critic_has_its_own_learning_rate_and_passes():
    assert_allclose(steps_taken(critic_learning_rate=0.001), [0.01, 0.001], atol=1e-6)
    # So small a step leaves the gradient as it was, and each of the 3 + 1 then moves as far as the first.
    assert_allclose(steps_taken(critic_learning_rate=1e-4, critic_epochs=3), [0.01, 4e-4], rtol=0.01)


def test_the_gradient_penalty_is_the_squared_slope_in_state_and_action():
    def shifted(shift):
        return q_value(AGENT.critic, STATES + shift[0], np.float64(ACTIONS) + shift[1])

    slope = np.mean(np.sum(derivative(shifted, np.zeros(2)) ** 2, axis=1))
    without, added = (loss(dataclasses.replace(PLAIN, gradient_penalty=w), AGENT, ROLLOUT) for w in (0.0, 100.0))
    assert_allclose(added - without, PLAIN.penalty_weight * 100 * slope, rtol=1e-3)


@pytest.mark.parametrize("space", [BOX, DISCRETE], ids=["number", "choice"])
def test_only_a_shortfall_from_the_target_entropy_is_penalised(space):
    agent = make_agent(space, PLAIN.critic_design, initial_std=0.2)
    rollout = make_rollout(agent)
    if space == BOX:
        entropy, uniform = stats.norm(0, 0.2).entropy(), stats.uniform(-1, 2).entropy()
    else:
        chances = special.softmax(forward(agent.policy.actor, samples_of(rollout)[0]), axis=1)
        entropy, uniform = stats.entropy(chances, axis=1).mean(), np.log(3)
    least, low, full = (loss(dataclasses.replace(PLAIN, target_entropy=x), agent, rollout) for x in (1e-3, 0.3, 1.0))
    assert low == least
    assert_allclose(full - low, 5 * (uniform - entropy) ** 2, rtol=1e-2)


def test_a_part_that_thaws_takes_a_first_step_of_the_usual_size():
    @traced
    def freeze_then_step(algorithm, agent):
        frozen, key = dataclasses.replace(algorithm, freeze_actor_above=1e-9, epochs=200), jax.random.key(0)
        agent, state, _ = frozen.update(agent, algorithm.init(agent, ROLLOUT), ROLLOUT, key)
        return algorithm.update(agent, state, ROLLOUT, key)[0]

    after = freeze_then_step(dataclasses.replace(PLAIN, freeze_actor_above=1e9), AGENT)
    assert_allclose(np.abs(flatten(after.policy.actor) - flatten(AGENT.policy.actor)), 0.01, rtol=1e-3)


@pytest.mark.parametrize(
    ("pace", "kl", "limit", "expected"),
    [
        (1, 0.125, 0.08, 0.8),
        (1, 5, 0.08, 0.5),
        (0.5, 0, 0.08, 0.6),
        (0.9, 0.01, 0.08, 1),
        (0.01, 5, 0.08, 0.01),
        (0.3, 5, None, 1),
    ],
)
def test_the_actors_pace_follows_the_root_of_the_kl_within_bounds(pace, kl, limit, expected):
    algorithm = PPO(kl_limit=limit).at(0).with_floats({"actor_pace": pace})
    assert algorithm.adapt(None, None, {"kl": np.float32(kl)}, None) == {"actor_pace": pytest.approx(expected)}


def test_kl_limit_brings_large_updates_down_to_it_and_leaves_the_critic_its_rate():
    free, limited = (train(Match, "ppo", updates=12, learning_rate=0.03, kl_limit=x).metrics for x in (100.0, 0.005))
    assert set(free["actor_pace"]) == {1} and limited["actor_pace"][-1] < 0.2
    assert np.median(limited["kl"][6:]) < 0.01 < np.median(free["kl"][6:])
    rates = PPO(learning_rate=0.01).at(0).with_floats({"actor_pace": 0.25}).phases()["main"].learning_rates
    assert rates == {"actor": pytest.approx(0.0025)}


def test_vpg_keeps_the_kl_limit_and_gives_its_momentum_to_the_policy_step_alone():
    free, limited = (
        train(Match, "vpg", updates=12, policy_learning_rate=0.1, kl_limit=x).metrics for x in (1e3, 0.005)
    )
    assert set(free["actor_pace"]) == {1} and np.median(limited["kl"][6:]) < 0.01 < np.median(free["kl"][6:])
    phases = VPG(policy_momentum=0.25).at(0).with_floats({"actor_pace": 1.0}).phases()
    assert (phases["actor"].momentum, phases["main"].momentum) == (0.25, 0.9)
