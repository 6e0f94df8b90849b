"""An algorithm of your own: imitate the rollout's actions, each in proportion to how well it turned out.

    upswing train CartPole-v1 --algo examples/custom_algorithm.py:WeightedImitation --temperature 0.5

Returns, minibatches, Adam, logging and checkpoints come from `FirstOrder`. A new setting is also a flag and a TOML
key, and a float one takes a schedule.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from upswing.extend import Agent, Batch, FirstOrder, critic_loss, setting


@dataclass(frozen=True)
class WeightedImitation(FirstOrder):
    temperature: float = setting(1.0, "The lower it is, the more the best actions count.", above=0)
    max_weight: float = setting(20.0, "The most that one action can count.", above=0)

    def loss(self, agent: Agent, batch: Batch) -> tuple[Array, dict[str, Array]]:
        """−E[exp(A / temperature)·log π(a|s)], plus the critic's squared error."""
        weight = jnp.minimum(jnp.exp(batch.advantage / self.temperature), self.max_weight)
        policy_loss = -batch.mean(weight * agent.distribution(batch.inputs).log_prob(batch.action))
        value_loss = critic_loss(agent, batch)
        metrics = {"policy_loss": policy_loss, "value_loss": value_loss, "mean_weight": batch.mean(weight)}
        return policy_loss + value_loss, metrics
