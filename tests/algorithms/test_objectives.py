"""Losses, gradients and adaptation rules against a float64 NumPy twin of the agent."""

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import (
    BOX,
    DISCRETE,
    OWN,
    SEPARATE,
    derivative,
    flatten,
    forward,
    log_prob,
    make_agent,
    make_rollout,
    samples_of,
    standardised,
    traced,
    unflatten,
)
from scipy import integrate, special, stats

from upswing.algorithms.parts.batch import make_batch
from upswing.algorithms.parts.phase import minibatches
from upswing.algorithms.penalty_ppo import PenaltyPPO
from upswing.algorithms.ppo import PPO
from upswing.algorithms.vpg import VPG

SHARED = {"returns": "monte-carlo", "normalise_advantages": True, "entropy_weight": 0.0, "minibatch_size": 32}


def penalty(**settings):
    return PenaltyPPO(**SHARED | OWN["penalty-ppo"] | SEPARATE | settings)


def ppo(**settings):
    return PPO(**SHARED | OWN["ppo"] | settings)


@traced
def prepare(algorithm, agent, rollout):
    return make_batch(algorithm, agent, rollout, jax.random.key(0))


@traced
def loss_and_gradient(algorithm, agent, batch):
    (loss, metrics), gradient = jax.value_and_grad(algorithm.loss, has_aux=True)(agent, batch)
    return loss, metrics, gradient


@traced
def adapt(algorithm, agent, batch, metrics):
    """All but the actor's pace, which test_training_aids.py covers."""
    adapted = algorithm.adapt(agent, batch, {"kl": 0.0} | metrics, jax.random.key(0))
    return {name: value for name, value in adapted.items() if name != "actor_pace"}


def q_value(critic, states, actions):
    return forward(critic, np.concatenate([states, np.clip(actions, -1, 1)], axis=1))[:, 0]


class Midway:
    """A batch, and an agent whose actor and critic have both moved since it was prepared."""

    def __init__(self, algorithm):
        self.old = make_agent(BOX, algorithm.critic_design)
        rollout = make_rollout(self.old)
        self.batch = prepare(algorithm, self.old, rollout)
        self.states, self.actions, self.returns = samples_of(rollout)
        start = flatten(self.old)
        self.agent = unflatten(self.old, start + np.random.default_rng(1).normal(0, 0.15, start.size))
        self.actor, self.critic = self.agent.policy.actor, self.agent.critic

    def ratio(self, actor):
        new, old = (log_prob(one, self.states, self.actions) for one in (actor, self.old.policy.actor))
        return np.exp(new - old)

    def clipped_loss(self, actor, advantage):
        ratio = self.ratio(actor)
        return -np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).mean()

    def actor_term(self, actor, critic):
        probes = np.moveaxis(self.batch.probes, 1, 0)
        baseline = np.mean([q_value(critic, self.states, action) for action in probes], axis=0)
        return self.clipped_loss(actor, standardised(self.returns - baseline))

    def critic_term(self, critic):
        return np.mean((self.returns - q_value(critic, self.states, self.actions)) ** 2)


@pytest.fixture(scope="module")
def q():
    return Midway(penalty())


@pytest.fixture(scope="module")
def v():
    return Midway(ppo())


def test_v_hat_is_the_exact_sum_over_discrete_actions():
    agent = make_agent(DISCRETE, penalty().critic_design)
    rollout = make_rollout(agent)
    batch, states = prepare(penalty(), agent, rollout), samples_of(rollout)[0]
    outputs = forward(agent.critic, states)
    values = outputs[:, :1] + outputs[:, 1:]
    chances = special.softmax(forward(agent.policy.actor, states), axis=1)
    assert_allclose(batch.value, (chances * values).sum(axis=1), atol=1e-6)
    taken = jax.jit(lambda agent, batch: agent.prediction(batch.inputs, batch.action))(agent, batch)
    assert_allclose(taken, np.take_along_axis(values, batch.action[0], axis=1)[:, 0], atol=1e-6)


def test_a_truncated_return_bootstraps_from_v_hat_of_the_final_observation():
    algorithm = penalty(returns="gae", gamma=0.9)
    agent = make_agent(DISCRETE, algorithm.critic_design)
    rollout = make_rollout(agent)
    states, _, rewards = samples_of(rollout)
    final = {name: 1 - array for name, array in rollout.observation.items()}
    rollout = rollout._replace(terminated=~rollout.valid, truncated=rollout.valid, final_observation=final)
    outputs, chances = forward(agent.critic, 1 - states), special.softmax(forward(agent.policy.actor, 1 - states), 1)
    v_hat = outputs[:, 0] + (chances * outputs[:, 1:]).sum(axis=1)
    assert_allclose(prepare(algorithm, agent, rollout).target, rewards + 0.9 * v_hat, atol=1e-6)


def test_v_hat_tends_to_the_integral_over_gaussian_actions():
    algorithm = penalty(value_samples=20_000)
    agent = make_agent(BOX, algorithm.critic_design, initial_std=0.8)
    agent = eqx.tree_at(lambda a: a.critic, agent, jax.tree.map(lambda weight: 4 * weight, agent.critic))
    rollout = make_rollout(agent, time=2, lanes=2)
    states = samples_of(rollout)[0]
    mean, grid = forward(agent.policy.actor, states), np.linspace(-8, 8, 2001)
    values = np.array([q_value(agent.critic, states, mean + 0.8 * z) for z in grid])
    pairs, density = (values + values[::-1]) / 2, stats.norm.pdf(grid)[:, None]
    exact = integrate.simpson(density * values, x=grid, axis=0)
    error = np.sqrt(integrate.simpson(density * (pairs - exact) ** 2, x=grid, axis=0) / 10_000)
    assert (np.abs(prepare(algorithm, agent, rollout).value - exact) < 4 * error).all()
    assert (np.abs(q_value(agent.critic, states, mean) - exact) > 20 * error).any(), "Q(s, mean) must not pass"


def test_gaussian_probes_are_antithetic_pairs(q):
    unclipped = (np.abs(q.batch.probes) < 1).all(axis=(1, 2))
    assert unclipped.sum() > 10
    mean = forward(q.old.policy.actor, q.states)
    assert_allclose(q.batch.probes.mean(axis=1)[unclipped], mean[unclipped], atol=1e-6)


@pytest.mark.parametrize("live", [True, False])
def test_a_live_advantage_follows_the_critic_and_a_fixed_one_does_not(q, live):
    now, before = q.actor_term(q.actor, q.critic), q.actor_term(q.actor, q.old.critic)
    assert abs(now - before) > 1e-3
    loss, metrics, _ = loss_and_gradient(penalty(live_advantage=live, penalty_weight=0.3), q.agent, q.batch)
    assert_allclose(metrics["policy_loss"], now if live else before, atol=1e-5)
    assert_allclose(loss, (now if live else before) + 0.3 * q.critic_term(q.critic), atol=1e-5)


@pytest.mark.parametrize("literal", [False, True])
def test_the_actors_term_moves_the_critic_only_with_baseline_gradient(q, literal):
    through_baseline = derivative(lambda critic: q.actor_term(q.actor, critic), q.critic)
    assert np.abs(through_baseline).max() > 1e-3, "it must dwarf the tolerance below"
    _, _, gradient = loss_and_gradient(penalty(baseline_gradient=literal, penalty_weight=0.3), q.agent, q.batch)
    expected = 0.3 * derivative(q.critic_term, q.critic) + literal * through_baseline
    assert_allclose(flatten(gradient.critic), expected, atol=1e-5)
    expected = derivative(lambda actor: q.actor_term(actor, q.critic), q.actor)
    assert_allclose(flatten(gradient.policy.actor), expected, atol=1e-5)


@pytest.mark.parametrize("layers", [(3,), (3, 2)])
def test_a_shared_trunk_gets_the_gradient_of_every_term(layers):
    algorithm = penalty(shared_trunk=True, baseline_gradient=True, penalty_weight=0.3)
    old = make_agent(BOX, algorithm.critic_design, hidden_sizes=layers)
    rollout = make_rollout(old)
    batch, (states, actions, returns) = prepare(algorithm, old, rollout), samples_of(rollout)

    def objective(networks):
        actor, critic = networks
        hidden = np.float64(states)
        for layer in actor.body.layers:
            hidden = np.tanh(hidden @ layer.weight + layer.bias)
        baseline = np.mean([q_value(critic, hidden, action) for action in np.moveaxis(batch.probes, 1, 0)], axis=0)
        # At the old policy no ratio is clipped.
        ratio = np.exp(log_prob(actor, states, actions) - log_prob(old.policy.actor, states, actions))
        error = returns - q_value(critic, hidden, actions)
        return -np.mean(ratio * standardised(returns - baseline)) + 0.3 * np.mean(error**2)

    _, _, gradient = loss_and_gradient(algorithm, old, batch)
    expected = derivative(objective, (old.policy.actor, old.critic))
    assert_allclose(flatten((gradient.policy.actor, gradient.critic)), expected, atol=1e-5)


def test_the_literal_objective_does_not_pay_the_critic_to_lower_its_baseline(q):
    _, _, gradient = loss_and_gradient(penalty(baseline_gradient=True, penalty_weight=0.0), q.agent, q.batch)
    assert_allclose(gradient.critic.output.bias, 0, atol=1e-6)


@pytest.mark.parametrize("rule", ["losses", "gradients"])
@pytest.mark.parametrize(("ratio", "factor"), [(0.01, 2), (0.66, 2), (0.68, 1), (1.49, 1), (1.51, 0.5), (100, 0.5)])
def test_lambda_moves_towards_balance(q, rule, ratio, factor):
    """`ratio` is λ times the critic's measure, over the actor's."""
    if rule == "losses":
        actor, critic = 0.2, 4.0
    else:
        actor = np.linalg.norm(derivative(lambda actor: q.actor_term(actor, q.critic), q.actor))
        critic = np.linalg.norm(derivative(q.critic_term, q.critic))
    weight = float(ratio * actor / critic)
    algorithm = penalty(penalty_rule=rule, penalty_weight=weight, min_penalty_weight=1e-9, max_penalty_weight=1e9)
    found = adapt(algorithm, q.agent, q.batch, {"policy_loss": -0.2, "value_loss": 4.0})
    assert found == {"penalty_weight": pytest.approx(factor * weight, rel=1e-6)}


@pytest.mark.parametrize(("actor", "critic", "expected"), [(1, 0, 1.25), (0, 1, 0.75), (0, 0, 1)])
def test_lambda_stays_within_its_bounds(q, actor, critic, expected):
    algorithm = penalty(penalty_rule="losses", penalty_weight=1.0, min_penalty_weight=0.75, max_penalty_weight=1.25)
    metrics = {"policy_loss": float(actor), "value_loss": float(critic)}
    assert adapt(algorithm, q.agent, q.batch, metrics) == {"penalty_weight": expected}


def test_fixed_weights_are_not_adapted(q):
    algorithm = penalty(penalty_rule="fixed", surrogate="kl-fixed")
    assert adapt(algorithm, q.agent, q.batch, {"policy_loss": 1.0, "value_loss": 99.0, "kl": 9.0}) == {}


@pytest.mark.parametrize(("kl", "expected"), [(0.0, 2), (0.0133, 2), (0.0134, 4), (0.0299, 4), (0.0301, 8)])
def test_beta_halves_under_the_band_and_doubles_over_it(v, kl, expected):
    algorithm = ppo(surrogate="kl-adaptive", kl_weight=4.0, adaptive_kl_target=0.02)
    assert adapt(algorithm, v.agent, v.batch, {"kl": kl}) == {"kl_weight": expected}


@pytest.mark.parametrize("surrogate", ["clip", "kl-adaptive", "kl-fixed", "none"])
def test_ppos_loss_with_an_entropy_bonus(v, surrogate):
    advantage, ratio = standardised(v.returns - forward(v.old.critic, v.states)[:, 0]), v.ratio(v.actor)
    old, new = (stats.norm(forward(a, v.states), np.exp(a.log_std)) for a in (v.old.policy.actor, v.actor))
    kl = np.mean(np.log(new.std() / old.std()) + (old.var() + (old.mean() - new.mean()) ** 2) / new.var() / 2 - 0.5)
    plain = -np.mean(ratio * advantage)
    policy_loss = {"clip": v.clipped_loss(v.actor, advantage), "none": plain}.get(surrogate, plain + 3 * kl)
    value_loss = np.mean((v.returns - forward(v.critic, v.states)[:, 0]) ** 2)
    algorithm = ppo(surrogate=surrogate, kl_weight=3.0, entropy_weight=0.1, value_weight=0.7)
    loss, metrics = traced(PPO.loss)(algorithm, v.agent, v.batch)
    assert_allclose(loss, policy_loss - 0.1 * new.entropy().mean() + 0.7 * value_loss, atol=1e-5)
    assert_allclose([metrics["policy_loss"], metrics["value_loss"]], [policy_loss, value_loss], atol=1e-5)
    assert 0 < metrics["clip_fraction"] == np.mean(np.abs(ratio - 1) > 0.2)


def test_vpgs_gradient_is_the_score_function_estimate(v):
    actor, advantage = v.old.policy.actor, standardised(v.returns - forward(v.old.critic, v.states)[:, 0])
    scores = derivative(lambda actor: log_prob(actor, v.states, v.actions), actor)
    gradient = jax.jit(jax.grad(VPG(**SHARED).loss, has_aux=True))(v.old, v.batch)[0]
    assert_allclose(flatten(gradient.policy.actor), -advantage @ scores / len(advantage), atol=1e-5)


def test_uneven_minibatches_hold_each_sample_once(v):
    split = jax.device_get(jax.jit(lambda batch: minibatches(batch, 15, jax.random.key(0)))(v.batch))
    assert split.weight.shape == (3, 11)
    real = split.weight > 0
    assert_allclose(split.weight, real / real.sum(axis=1, keepdims=True))
    order, expected = np.argsort(split.target[real]), np.argsort(v.returns)
    assert_array_equal(split.target[real][order], v.returns[expected])
    assert_array_equal(split.action[0][real][order], v.actions[expected])
