"""Algorithms that share nothing with the built-in ones but `init` and `update`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from probes import ROLLOUT, Echo, Inspector, Match, assert_solves_match, train

from upswing.extend import Algorithm, CriticDesign, setting


def test_a_wide_gaussian_stores_its_raw_sample_and_starts_each_update_at_ratio_one():
    metrics = train(Echo(), Inspector, updates=3, initial_std=5.0, scale_rewards=False).metrics
    assert_allclose(metrics["raw_std"], 5, rtol=4 / np.sqrt(2 * ROLLOUT))
    assert_array_equal(metrics["clipping_error"], 0)
    assert_allclose(metrics["ratio_error"], 0, atol=1e-5)


@dataclass(frozen=True)
class Replay(Algorithm):
    """For one-step tasks: fits Q to a ring of past rollouts, and moves the policy's mean up Q's slope."""

    capacity: int = setting(4, "Rollouts kept.", at_least=1)

    @property
    def critic_design(self):
        return CriticDesign(action_values=True, samples=2)

    def init(self, agent, example):
        return jnp.int32(0), jax.tree.map(lambda a: jnp.zeros((self.capacity, *a.shape), a.dtype), example)

    def update(self, agent, state, rollout, key):
        count, buffer = state
        buffer = jax.tree.map(lambda kept, new: kept.at[count % self.capacity].set(new), buffer, rollout)
        inputs, weight = agent.inputs(buffer.observation), buffer.valid.ravel() / buffer.valid.sum()

        def loss(learner):
            error = learner.prediction(inputs, (buffer.action[0].reshape(-1, 1),)) - buffer.reward.ravel()
            value = jax.lax.stop_gradient(learner).prediction(inputs, learner.distribution(inputs).mode())
            return weight @ (error**2 - 0.05 * value)

        def step(_, learner):
            moved = jax.tree.map(lambda p, g: p - self.learning_rate * g, learner, jax.grad(loss)(learner))
            return moved.with_encoders(*agent.encoders)

        return jax.lax.fori_loop(0, self.epochs, step, agent), (count + 1, buffer), {"stored": buffer.valid.sum()}


def test_an_algorithm_can_own_a_replay_buffer():
    run = train(Match(), Replay, updates=30, capacity=3, epochs=50, learning_rate=0.05, scale_rewards=False)
    assert_array_equal(run.metrics["stored"][:5], ROLLOUT * np.array([1, 2, 3, 3, 3]))
    assert_solves_match(run.policy)
