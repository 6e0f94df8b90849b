"""Critics: V(s), Q(s, ·) for one Discrete action, and Q(s, a) for any action space.

Each has a `prediction` that is fitted to returns, and a `state_value` that serves as the baseline. Both start from
`hidden`, which is all that the network computes from the state alone. For a Q critic the baseline is V̂(s), the mean of
Q over the old policy, and `probes` are the actions or the probabilities for that mean, drawn once per rollout.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from upswing.core.stored import stored
from upswing.maths.distributions import Joint
from upswing.maths.kernels import tile_rows
from upswing.networks.encoder import Encoder
from upswing.networks.heads import ChoiceHead
from upswing.networks.layers import Body, Builder, Dense
from upswing.networks.policy import Policy
from upswing.networks.vision import ConvEncoder

States = Float[Array, "n size"]
Hidden = Float[Array, "n hidden"]
Values = Float[Array, " n"]


class CriticDesign(NamedTuple):
    """The critic that an algorithm asks for."""

    action_values: bool = False
    """Whether it learns Q(s, a), and not V(s)."""
    samples: int = 1
    """How many of the old policy's actions are averaged into V̂(s)."""
    shared_trunk: bool = False
    normalised_sizes: tuple[int, ...] | None = None
    """The widths of normalised layers of its own, in place of layers like the actor's."""
    forecasts: bool = False
    """Whether a critic that takes the action as input also forecasts the reward and the change in the features."""
    averaged: bool = False
    """Whether the agent also holds a running average of the critic's weights, which the algorithm keeps up."""


class _Layers(eqx.Module):
    body: Body
    output: Dense
    conv_encoders: tuple[ConvEncoder, ...]

    def hidden(self, states: States) -> Hidden:
        return self.output(self.body(states))


@stored("body", "output", conv_encoders="eyes")
class ValueCritic(_Layers):
    """V(s)."""

    def probes(self, policy: Policy, old: Joint, key: PRNGKeyArray) -> None:
        return None

    def prediction(self, hidden: Hidden, action: Array) -> Values:
        return hidden[:, 0]

    def state_value(self, hidden: Hidden, probes: None) -> Values:
        return hidden[:, 0]


@stored("body", "output", conv_encoders="eyes")
class ExactQCritic(_Layers):
    """Q(s, ·) for one Discrete action, so V̂ = Σ π_old(a|s)·Q(s, a) exactly.

    Q is a term common to all actions plus one of each action's own, so a rare action's value is not left behind.
    """

    def probes(self, policy: Policy, old: Joint, key: PRNGKeyArray) -> Float[Array, "n actions"]:
        return jnp.exp(old.parts[0].log_probs[:, 0])

    def prediction(self, hidden: Hidden, action: Float[Array, "n actions"]) -> Values:
        return self.state_value(hidden, action)

    def state_value(self, hidden: Hidden, probes: Float[Array, "n actions"]) -> Values:
        return hidden[:, 0] + jnp.sum(probes * hidden[:, 1:], axis=1)

    def action_values(self, hidden: Hidden) -> Float[Array, "actions n"]:
        return (hidden[:, :1] + hidden[:, 1:]).T


@stored("body", "output", "forecaster", conv_encoders="eyes")
class SampledQCritic(_Layers):
    """Q(s, a) for any action space, with V̂ the mean over N actions of the old policy, or for N = 0 Q at its mode."""

    samples: int = eqx.field(static=True)
    forecaster: Dense | None = None

    def probes(self, policy: Policy, old: Joint, key: PRNGKeyArray) -> Float[Array, "n samples encoded"]:
        if not self.samples:
            return policy.encode_action(old.mode())[:, None]
        noise = policy.noise(key, (self.samples, len(jax.tree.leaves(old)[0])), antithetic=True)
        # XLA would otherwise work the noise out again for each unit of the layer that reads it.
        noise = jax.lax.optimization_barrier(noise)
        return jax.vmap(lambda one: policy.encode_action(old.sample(one)), out_axes=1)(noise)

    def hidden(self, states: States) -> Hidden:
        return self.body.begin(states)

    def prediction(self, hidden: Hidden, action: Float[Array, "n encoded"]) -> Values:
        return self.forecast(hidden, action)[0]

    def forecast(self, hidden: Hidden, action: Float[Array, "n encoded"]) -> tuple[Values, Array | None]:
        """The prediction, and from the same pass the forecast."""
        last = self.body.finish(hidden, action)
        return self.output(last)[:, 0], self.forecaster(last) if self.forecaster else None

    def state_value(self, hidden: Hidden, probes: Float[Array, "n samples encoded"]) -> Values:
        return jnp.mean(self.action_values(hidden, probes.swapaxes(0, 1)), axis=0)

    def action_values(self, hidden: Hidden, actions: Float[Array, "k n encoded"]) -> Float[Array, "k n"]:
        values = self.prediction(tile_rows(hidden, len(actions)), actions.reshape(-1, actions.shape[2]))
        return values.reshape(actions.shape[:2])


Critic = ValueCritic | ExactQCritic | SampledQCritic


def create_critic(policy: Policy, privileged: Encoder | None, design: CriticDesign, builder: Builder) -> Critic:
    first = policy.heads[0]
    exact = design.action_values and isinstance(first, ChoiceHead) and len(first.choices) == 1
    sampled = design.action_values and not exact
    image_leaves = (
        *(() if design.shared_trunk else policy.encoder.image_leaves),
        *(privileged.image_leaves if privileged else ()),
    )
    conv_encoders = tuple(ConvEncoder.create(image, builder) for image in image_leaves)
    extra = sum(conv.width for conv in conv_encoders) + (privileged.size if privileged else 0)
    extra += policy.action_size if sampled else 0
    width = policy.hidden_size if design.shared_trunk else policy.encoder.size + policy.history.width
    body: Body
    if design.normalised_sizes is not None:
        body = builder.normalised_mlp(width + extra, design.normalised_sizes)
    elif design.shared_trunk:
        # Inputs that join after the trunk need a hidden layer of their own to interact with the state.
        body = builder.mlp(width + extra, [width] if extra else [])
    else:
        body = builder.body(width + extra)
    output = builder.dense(body.width, 1 + first.outputs if exact else 1, gain=0)
    if sampled:
        forecaster = builder.dense(body.width, 1 + policy.encoder.size, gain=0) if design.forecasts else None
        return SampledQCritic(body, output, conv_encoders, design.samples, forecaster)
    return ExactQCritic(body, output, conv_encoders) if exact else ValueCritic(body, output, conv_encoders)
