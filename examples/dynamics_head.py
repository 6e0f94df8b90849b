"""PPO with an auxiliary head, which predicts the change in the observation from the policy's features and the action.

    upswing train Pendulum-v1 --algo examples/dynamics_head.py:DynamicsPPO

The head's error trains the policy's hidden layers too. The head is in the checkpoint, and not in the policy file.
"""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from upswing.extend import PPO, Agent, Batch, Rollout, setting, to_rows


@dataclass(frozen=True)
class DynamicsPPO(PPO):
    dynamics_weight: float = setting(0.5, "The weight of the head's squared error.", at_least=0)

    def create_auxiliary(self, agent: Agent, key: Array) -> dict[str, eqx.Module]:
        policy = agent.policy
        return {"head": eqx.nn.MLP(policy.hidden_size + policy.action_size, policy.feature_size, 64, 1, key=key)}

    def prepare(self, agent: Agent, rollout: Rollout, key: Array) -> Batch:
        batch = super().prepare(agent, rollout, key)
        following = agent.inputs(to_rows(agent, rollout.final_observation))
        # Focus gives `features` new units on each update, and the head would have to chase them.
        return batch.with_extra(change=agent.unfocused_features(following) - agent.unfocused_features(batch.inputs))

    def loss(self, agent: Agent, batch: Batch) -> tuple[Array, dict[str, Array]]:
        batch = batch.read_by(agent)
        loss, metrics = super().loss(agent, batch)
        inputs = jnp.concatenate([agent.hidden(batch.inputs), agent.policy.encode_action(batch.action)], axis=1)
        predicted = jax.vmap(agent.auxiliary["head"])(inputs)
        error = batch.mean(jnp.mean((predicted - batch.extra["change"]) ** 2, axis=1))
        return loss + self.dynamics_weight * error, metrics | {"dynamics_loss": error}
