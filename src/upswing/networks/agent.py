"""The policy and the critic together, as an algorithm sees them."""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from upswing.core.spaces import MASK, MEMORY, Arrays, Layout
from upswing.maths.distributions import Joint, RawAction
from upswing.networks.critics import Critic, CriticDesign, create_critic
from upswing.networks.encoder import Encoder, Images, side_by_side
from upswing.networks.layers import Builder
from upswing.networks.policy import Memory, Policy, rows_of
from upswing.networks.recurrent import Sequences


class Inputs(NamedTuple):
    """What the networks read of n states. Algorithms pass it along and never look inside."""

    features: Float[Array, "n size"] | None
    images: Images
    privileged: Float[Array, "n extra"] | None
    privileged_images: Images
    mask: Any
    memory: Memory
    """As it was before each step, when the step was taken."""
    runs: Sequences | None = None
    hidden: Float[Array, "n width"] | None = None
    reading: Array | None = None
    """With `hidden`, the work that `Agent.read` has already done."""


class Agent(eqx.Module):
    policy: Policy
    critic: Critic
    privileged: Encoder | None
    """Encodes the observation keys that only the critic sees."""
    shared_trunk: bool = eqx.field(static=True)
    memory_span: int = eqx.field(static=True)

    @classmethod
    def create(cls, policy: Policy, privileged: Layout, design: CriticDesign, builder: Builder) -> "Agent":
        like = policy.encoder
        encoder = Encoder.create(privileged, like.normalise, like.frames, like.convolve) if privileged.leaves else None
        critic = create_critic(policy, encoder, design, builder)
        return cls(policy, critic, encoder, design.shared_trunk, builder.settings.memory_span)

    def inputs(self, view: Arrays) -> Inputs:
        """Encode a rollout's observations. All their leading axes become one."""
        seen, hidden = self.policy.encoder, self.privileged
        privileged = (hidden(view), hidden.images(view)) if hidden else (None, ())
        return Inputs(seen(view), seen.images(view), *privileged, rows_of(view, MASK), rows_of(view, MEMORY))

    def read(self, inputs: Inputs) -> Inputs:
        """The inputs with the work done that depends only on the state. They then suit no other agent.

        XLA merges repeats of a forward pass, but each would get a backward pass of its own.
        """
        inputs = inputs._replace(hidden=self._hidden(inputs))
        return inputs._replace(reading=self._reading(inputs))

    def distribution(self, inputs: Inputs) -> Joint:
        return self.policy.distribution_from(self.policy.actor.output(self._hidden(inputs)), inputs.mask)

    def probes(self, old: Joint, key: PRNGKeyArray) -> Any:
        """What `state_value` needs to average a Q critic over the distribution `old`."""
        return self.critic.probes(self.policy, old, key)

    def state_value(self, inputs: Inputs, probes: Any) -> Float[Array, " n"]:
        """V(s), or V̂(s) for a Q critic."""
        return self.critic.state_value(self._reading(inputs), probes)

    def prediction(self, inputs: Inputs, action: RawAction) -> Float[Array, " n"]:
        """What is fitted to the return: V(s), or Q(s, a) for a Q critic."""
        return self.critic.prediction(self._reading(inputs), self.policy.describe(action))

    def forecast(self, inputs: Inputs, action: RawAction) -> tuple[Float[Array, " n"], Float[Array, "n outcome"]]:
        """Q(s, a) and the step's outcome, for a critic that has a forecaster."""
        return self.critic.forecast(self._reading(inputs), self.policy.describe(action))

    def action_values(self, inputs: Inputs, actions: RawAction | None) -> Float[Array, "k n"]:
        """Q(s, a) of k actions in each state, or with no `actions` of every option of a Discrete space."""
        return self.critic.action_values(self._reading(inputs), actions and jax.vmap(self.policy.describe)(actions))

    def squared_slope(self, inputs: Inputs, action: RawAction) -> Float[Array, " n"]:
        """‖∇ prediction‖², with respect to the state's features and the continuous part of the action."""

        def total(point: tuple[Array | None, RawAction]) -> Array:
            alone = inputs._replace(features=point[0], runs=None, hidden=None, reading=None)
            return self.prediction(alone, point[1]).sum()

        slopes = jax.tree.leaves(eqx.filter_grad(total)((inputs.features, action)))
        return sum((jnp.sum(jnp.square(slope), axis=1) for slope in slopes), jnp.zeros(len(action[0])))

    @property
    def encoders(self) -> tuple[Any, Any]:
        return self.policy.encoder, self.privileged

    def centred(self, view: Arrays) -> Arrays:
        view = self.policy.encoder.centred(view)
        return self.privileged.centred(view) if self.privileged else view

    def with_encoders(self, encoder: Encoder, privileged: Encoder | None) -> "Agent":
        return dataclasses.replace(
            self, policy=dataclasses.replace(self.policy, encoder=encoder), privileged=privileged
        )

    def _hidden(self, inputs: Inputs) -> Array:
        if inputs.hidden is not None:
            return inputs.hidden
        return self.policy.hidden(inputs.features, inputs.images, inputs.memory, inputs.runs)[0]

    def _reading(self, inputs: Inputs) -> Array:
        """A critic apart from the trunk has its own eyes. It reads the actor's memory, and cannot change it."""
        if inputs.reading is not None:
            return inputs.reading
        count = len(self.critic.eyes) - len(inputs.privileged_images)
        parts: list[Array | None]
        if self.shared_trunk:
            parts = [self._hidden(inputs)]
        else:
            parts = [inputs.features, *self.policy.encoder.look(self.critic.eyes[:count], inputs.images), inputs.memory]
        if self.privileged:
            parts += [inputs.privileged, *self.privileged.look(self.critic.eyes[count:], inputs.privileged_images)]
        return self.critic.read(side_by_side(*parts))
