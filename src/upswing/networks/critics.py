"""Critics. Each has a `prediction` that is fitted to returns, and a `state_value` that serves as the baseline.

Both start from a `reading`, which is all that can be computed from the state alone.
`probes` stand for the old policy in V̂(s) = E[Q(s, a)]. They are drawn once per rollout, one row per state.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from upswing.maths.distributions import Joint
from upswing.networks.encoder import Encoder
from upswing.networks.heads import ChoiceHead
from upswing.networks.layers import Body, Builder, Dense
from upswing.networks.policy import Policy
from upswing.networks.vision import ConvEncoder

States = Float[Array, "n size"]
Reading = Float[Array, "n read"]
Values = Float[Array, " n"]


class CriticDesign(NamedTuple):
    """The critic that an algorithm asks for."""

    action_values: bool = False
    samples: int = 1
    shared_trunk: bool = False
    normalised_sizes: tuple[int, ...] | None = None
    """The widths of normalised layers of its own, in place of layers like the actor's."""
    forecasts: bool = False
    """Whether a critic that takes the action as input also forecasts the reward and the change in the features."""


class ValueCritic(eqx.Module):
    """V(s)."""

    body: Body
    output: Dense
    eyes: tuple[ConvEncoder, ...]

    def probes(self, policy: Policy, old: Joint, key: PRNGKeyArray) -> None:
        return None

    def read(self, states: States) -> Reading:
        return self.output(self.body(states))

    def prediction(self, reading: Reading, action: Array) -> Values:
        return self.state_value(reading, None)

    def state_value(self, reading: Reading, probes: None) -> Values:
        return reading[:, 0]


class ExactQCritic(eqx.Module):
    """Q(s, ·) for one Discrete action, so V̂ = Σ π_old(a|s)·Q(s, a) exactly.

    Q is a term common to all actions plus one of each action's own, so a rare action's value is not left behind.
    """

    body: Body
    output: Dense
    eyes: tuple[ConvEncoder, ...]

    def probes(self, policy: Policy, old: Joint, key: PRNGKeyArray) -> Float[Array, "n actions"]:
        return jnp.exp(old.parts[0].log_probs[:, 0])

    def read(self, states: States) -> Reading:
        return self.output(self.body(states))

    def prediction(self, reading: Reading, action: Float[Array, "n actions"]) -> Values:
        return self.state_value(reading, action)

    def state_value(self, reading: Reading, probes: Float[Array, "n actions"]) -> Values:
        return reading[:, 0] + jnp.sum(probes * reading[:, 1:], axis=1)

    def action_values(self, reading: Reading, actions: None) -> Float[Array, "actions n"]:
        return (reading[:, :1] + reading[:, 1:]).T


class SampledQCritic(eqx.Module):
    """Q(s, a) for any action space, with V̂ the mean over N actions of the old policy, or for N = 0 Q at its mode."""

    body: Body
    output: Dense
    eyes: tuple[ConvEncoder, ...]
    samples: int = eqx.field(static=True)
    forecaster: Dense | None = None

    def probes(self, policy: Policy, old: Joint, key: PRNGKeyArray) -> Float[Array, "n samples described"]:
        if not self.samples:
            return policy.describe(old.mode())[:, None]
        noise = policy.noise(key, (self.samples, len(jax.tree.leaves(old)[0])), antithetic=True)
        return jax.vmap(lambda one: policy.describe(old.sample(one)), out_axes=1)(noise)

    def read(self, states: States) -> Reading:
        return self.body.begin(states)

    def prediction(self, reading: Reading, action: Float[Array, "n described"]) -> Values:
        return self.forecast(reading, action)[0]

    def forecast(self, reading: Reading, action: Float[Array, "n described"]) -> tuple[Values, Array | None]:
        """The prediction, and from the same pass the forecast."""
        hidden = self.body.finish(reading, action)
        return self.output(hidden)[:, 0], self.forecaster(hidden) if self.forecaster else None

    def state_value(self, reading: Reading, probes: Float[Array, "n samples described"]) -> Values:
        count, samples, size = probes.shape
        values = self.prediction(jnp.repeat(reading, samples, axis=0), probes.reshape(-1, size))
        return jnp.mean(values.reshape(count, samples), axis=1)

    def action_values(self, reading: Reading, actions: Float[Array, "k n described"]) -> Float[Array, "k n"]:
        values = self.prediction(jnp.tile(reading, (len(actions), 1)), actions.reshape(-1, actions.shape[2]))
        return values.reshape(actions.shape[:2])


Critic = Any
"""One of the three critics above."""


def create_critic(policy: Policy, privileged: Encoder | None, design: CriticDesign, builder: Builder) -> Critic:
    first = policy.heads[0]
    exact = design.action_values and isinstance(first, ChoiceHead) and len(first.choices) == 1
    sampled = design.action_values and not exact
    pictures = (*(() if design.shared_trunk else policy.encoder.pictures), *(privileged.pictures if privileged else ()))
    eyes = tuple(ConvEncoder.create(picture, builder) for picture in pictures)
    extra = sum(eye.width for eye in eyes) + (privileged.size if privileged else 0)
    extra += sum(head.described_size for head in policy.heads) if sampled else 0
    width = policy.actor.body.width if design.shared_trunk else policy.encoder.size + policy.history.width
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
        return SampledQCritic(body, output, eyes, design.samples, forecaster)
    return ExactQCritic(body, output, eyes) if exact else ValueCritic(body, output, eyes)
