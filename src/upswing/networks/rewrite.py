"""Rewriting an agent's first and last layers for a change in the units of its inputs or of its values."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, ScalarLike

from upswing.networks.agent import Agent
from upswing.networks.encoder import Encoder
from upswing.networks.layers import MLP, Dense

Features = Float[Array, " size"]


def scale_values(agent: Agent, factor: ScalarLike) -> Agent:
    """The agent whose critic gives `factor` times this one's values."""
    return eqx.tree_at(lambda a: a.critic.output, agent, jax.tree.map(lambda w: w * factor, agent.critic.output))


def can_rewrite_inputs(agent: Agent) -> bool:
    """Whether it normalises its features and reads them with a built-in layer. A user's network is left alone."""
    body = agent.policy.actor.body
    return agent.policy.encoder.normalise and isinstance(body, MLP) and bool(body.layers)


def rewrite_inputs(agent: Agent, encoder: Encoder, centre: Features, spread: Features) -> Agent:
    """Give the agent an encoder whose features y stand for the old ones x = centre + spread·y, with equal outputs."""

    def first_layers(agent: Agent) -> list[Dense]:
        return [body.layers[0] for body in agent.feature_readers if isinstance(body, MLP)]

    def rewrite(layer: Dense) -> Dense:
        # More may come after the features: images and, for a critic, its own keys and the action.
        read, rest = layer.weight[: len(centre)], layer.weight[len(centre) :]
        return Dense(jnp.concatenate([read * spread[:, None], rest]), layer.bias + centre @ read)

    agent = eqx.tree_at(first_layers, agent, replace_fn=rewrite)
    return dataclasses.replace(agent, policy=dataclasses.replace(agent.policy, encoder=encoder))
