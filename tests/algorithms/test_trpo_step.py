import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from probes import (
    BOX,
    DISCRETE,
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
from scipy import special, stats

from upswing.algorithms.parts.batch import make_batch
from upswing.algorithms.trpo import TRPO
from upswing.networks.critics import CriticDesign

both_spaces = pytest.mark.parametrize("space", [BOX, DISCRETE], ids=["gaussian", "categorical"])


@traced
def policy_step(algorithm, agent, rollout, advantage):
    batch = make_batch(algorithm, agent, rollout, jax.random.key(0))
    return algorithm.policy_step(agent, batch._replace(advantage=advantage))


def trpo(max_kl=0.01, cg_damping=0.1):
    search = {"cg_iterations": 30, "backtrack_steps": 10, "backtrack_ratio": 0.8}
    return TRPO(max_kl=max_kl, cg_damping=cg_damping, returns="monte-carlo", entropy_weight=0.0, **search)


def fisher_matrix(actor, states):
    """E[∇log π ∇log πᵀ], by a sum over the options or by a quadrature that is exact for a Gaussian."""
    outputs = forward(actor, states)
    if actor.log_std.size:
        nodes, weights = np.polynomial.hermite_e.hermegauss(5)
        actions = [outputs + np.exp(actor.log_std) * node for node in nodes]
        chances = np.outer(weights / weights.sum(), np.ones(len(states)))
    else:
        actions, chances = [np.full((len(states), 1), a) for a in range(3)], special.softmax(outputs, axis=1).T
    scores = derivative(lambda actor: [log_prob(actor, states, action) for action in actions], actor)
    return np.einsum("an,anp,anq->pq", chances, scores, scores) / len(states)


def exact_kl(old, new, states):
    p, q = forward(old, states), forward(new, states)
    if old.log_std.size:
        s, t = np.exp(old.log_std), np.exp(new.log_std)
        return np.mean(np.log(t / s) + (s**2 + (p - q) ** 2) / (2 * t**2) - 0.5)
    return stats.entropy(special.softmax(p, axis=1), special.softmax(q, axis=1), axis=1).mean()


@both_spaces
@pytest.mark.parametrize(("max_kl", "damping"), [(0.01, 0.1), (0.5, 0.01), (5.0, 0.01)])
def test_the_step_matches_an_explicit_fisher_matrix_and_line_search(space, max_kl, damping):
    agent = make_agent(space, CriticDesign())
    actor, rollout = agent.policy.actor, make_rollout(agent)
    states, actions, reward = samples_of(rollout)
    advantage, start = standardised(reward), flatten(actor)

    def surrogate(new):
        return np.mean(np.exp(log_prob(new, states, actions) - log_prob(actor, states, actions)) * advantage)

    def acceptable(new):
        return exact_kl(actor, new, states) <= max_kl and surrogate(new) > surrogate(actor)

    fisher = fisher_matrix(actor, states) + damping * np.eye(start.size)
    direction = np.linalg.solve(fisher, derivative(surrogate, actor))
    full = direction * np.sqrt(2 * max_kl / (direction @ fisher @ direction))
    expected = next((f for f in 0.8 ** np.arange(10) if acceptable(unflatten(actor, start + f * full))), 0)

    moved, fraction = policy_step(trpo(max_kl, damping), agent, rollout, advantage)
    assert_allclose(fraction, expected, rtol=1e-5)
    assert_allclose(flatten(moved.policy.actor) - start, expected * full, atol=1e-3 * np.abs(full).max())
    assert_array_equal(flatten(moved.critic), flatten(agent.critic))


@both_spaces
@pytest.mark.parametrize("damping", [0.0, 0.1])
def test_zero_advantages_are_rejected(space, damping):
    agent = make_agent(space, CriticDesign())
    moved, fraction = policy_step(trpo(cg_damping=damping), agent, make_rollout(agent), np.zeros(32))
    assert fraction == 0
    assert_array_equal(flatten(moved), flatten(agent))


@both_spaces
@pytest.mark.parametrize("damping", [0.0, 0.1])
@pytest.mark.parametrize("sharpness", [30, 80])
def test_a_near_deterministic_policy_is_rejected_with_no_nan(space, damping, sharpness):
    agent = make_agent(space, CriticDesign(), initial_std=np.exp(-sharpness))
    if space == DISCRETE:
        agent = eqx.tree_at(lambda a: a.policy.actor.output.bias, agent, np.array([sharpness, 0, 0], np.float32))
    rollout = make_rollout(agent)
    moved, fraction = policy_step(trpo(cg_damping=damping), agent, rollout, standardised(samples_of(rollout)[2]))
    assert fraction == 0
    assert_array_equal(flatten(moved), flatten(agent))
