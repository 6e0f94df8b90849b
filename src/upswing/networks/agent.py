"""The agent: the policy, the critic and any auxiliary modules, as an algorithm sees them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, ScalarLike

from upswing.core.spaces import MASK, MEMORY, Arrays, Layout
from upswing.core.stored import stored
from upswing.maths.distributions import Joint, RawAction
from upswing.networks.critics import Critic, CriticDesign, ExactQCritic, SampledQCritic, create_critic
from upswing.networks.encoder import Encoder, Images, side_by_side
from upswing.networks.layers import MLP, Body, Builder, Dense, UserModule
from upswing.networks.policy import Memory, Policy, rows_of
from upswing.networks.recurrent import Sequences

PARTS = ("actor", "critic", "auxiliary")
"""The trainable parts of an agent."""


class Inputs(NamedTuple):
    """n observations, encoded for the networks."""

    features: Float[Array, "n size"] | None
    """The normalised Box leaves and the one-hot discrete leaves that the policy sees, or None if it has only images."""
    images: Images
    privileged: Float[Array, "n extra"] | None
    privileged_images: Images
    mask: Array | None
    memory: Memory
    """The recurrent state before each step, as it was when the step was taken."""
    sequences: Sequences | None = None
    hidden: Float[Array, "n width"] | None = None
    critic_hidden: Array | None = None
    """With `hidden`, what `Agent.cache_hidden` has computed."""
    head_start: Array | None = None
    """For a policy that corrects a controller's discrete action, the logits that favour that action."""


@stored("policy", "critic", "privileged", "average_critic", auxiliary_modules="auxiliary")
class Agent(eqx.Module):
    policy: Policy
    critic: Critic
    privileged: Encoder | None
    """Encodes the observation keys that only the critic sees."""
    auxiliary_modules: UserModule
    shared_trunk: bool = eqx.field(static=True)
    memory_span: int = eqx.field(static=True)
    average_critic: Critic | None = None

    @classmethod
    def create(cls, policy: Policy, privileged: Layout, design: CriticDesign, builder: Builder) -> "Agent":
        like = policy.encoder
        encoder = Encoder.create(privileged, like.normalise, like.frames, like.convolve) if privileged.leaves else None
        critic = create_critic(policy, encoder, design, builder)
        static = design.shared_trunk, builder.settings.memory_span
        return cls(policy, critic, encoder, UserModule.of({}), *static, critic if design.averaged else None)

    @property
    def auxiliary(self) -> dict[str, PyTree]:
        """The modules of the algorithm's `create_auxiliary`, as they are now."""
        return self.auxiliary_modules.combined

    def inputs(self, view: Arrays) -> Inputs:
        """Encode a rollout's observations. All their leading axes become one."""
        seen, hidden = self.policy.encoder, self.privileged
        privileged = (hidden(view), hidden.images(view)) if hidden else (None, ())
        inputs = Inputs(seen(view), seen.images(view), *privileged, rows_of(view, MASK), rows_of(view, MEMORY))
        return inputs._replace(head_start=self.policy.head_start(view))

    def unfocused_features(self, inputs: Inputs) -> Float[Array, "n size"] | None:
        """`inputs.features` in the normaliser's units, which unlike those of `focus` last from update to update."""
        if inputs.features is None or self.policy.encoder.focus is None:
            return inputs.features
        centre, spread = self.policy.encoder.focus
        return inputs.features * spread + centre

    def hidden(self, inputs: Inputs) -> Float[Array, "n width"]:
        """The policy's last hidden layer, which its output layer reads."""
        if inputs.hidden is not None:
            return inputs.hidden
        return self.policy.hidden(inputs.features, inputs.images, inputs.memory, inputs.sequences)[0]

    def cache_hidden(self, inputs: Inputs) -> Inputs:
        """The inputs with all that this agent's networks compute from the state alone.

        XLA merges repeats of a forward pass, but each would get a backward pass of its own.
        """
        inputs = inputs._replace(hidden=self.hidden(inputs))
        return inputs._replace(critic_hidden=self._critic_hidden(inputs))

    def distribution(self, inputs: Inputs) -> Joint:
        """π(·|s)."""
        return self.policy.distribution_from(self.policy.output(self.hidden(inputs), inputs.head_start), inputs.mask)

    def probes(self, old: Joint, key: PRNGKeyArray) -> Array | None:
        """The actions of the distribution `old`, or their probabilities, over which `state_value` averages Q."""
        return self.critic.probes(self.policy, old, key)

    def state_value(self, inputs: Inputs, probes: PyTree) -> Float[Array, " n"]:
        """V(s), or V̂(s) for a Q critic."""
        return self.critic.state_value(self._critic_hidden(inputs), probes)

    def prediction(self, inputs: Inputs, action: RawAction) -> Float[Array, " n"]:
        """What is fitted to the return: V(s), or Q(s, a) for a Q critic."""
        return self.critic.prediction(self._critic_hidden(inputs), self.policy.encode_action(action))

    def forecast(self, inputs: Inputs, action: RawAction) -> tuple[Float[Array, " n"], Array | None]:
        """Q(s, a) and the forecast of the step's outcome, for a critic that makes one."""
        assert isinstance(self.critic, SampledQCritic)
        return self.critic.forecast(self._critic_hidden(inputs), self.policy.encode_action(action))

    def action_values(self, inputs: Inputs, actions: RawAction | None) -> Float[Array, "k n"]:
        """Q(s, a) of k actions in each state, or with no `actions` of every option of a Discrete space."""
        if isinstance(self.critic, ExactQCritic):
            return self.critic.action_values(self._critic_hidden(inputs))
        assert isinstance(self.critic, SampledQCritic) and actions
        return self.critic.action_values(self._critic_hidden(inputs), jax.vmap(self.policy.encode_action)(actions))

    def squared_slope(self, inputs: Inputs, action: RawAction) -> Float[Array, " n"]:
        """‖∇ prediction‖², with respect to the state's features and the continuous part of the action."""

        def total(point: tuple[Array | None, RawAction]) -> Array:
            alone = inputs._replace(features=point[0], sequences=None, hidden=None, critic_hidden=None)
            return self.prediction(alone, point[1]).sum()

        slopes = jax.tree.leaves(eqx.filter_grad(total)((inputs.features, action)))
        return sum((jnp.sum(jnp.square(slope), axis=1) for slope in slopes), jnp.zeros(len(action[0])))

    @property
    def encoders(self) -> tuple[Encoder, ...]:
        return (self.policy.encoder, self.privileged) if self.privileged else (self.policy.encoder,)

    @property
    def feature_readers(self) -> list[Body]:
        """The networks whose first inputs are the policy's features."""
        return [self.policy.actor.body, *(() if self.shared_trunk else (critic.body for critic in self.critics))]

    @property
    def critics(self) -> list[Critic]:
        return [self.critic, self.average_critic] if self.average_critic else [self.critic]

    def centred(self, view: Arrays) -> Arrays:
        """As `Encoder.centred`, for the critic's keys too."""
        view = self.policy.encoder.centred(view)
        return self.privileged.centred(view) if self.privileged else view

    def parts(self, names: Sequence[str]) -> tuple[PyTree, ...]:
        parts = dict(zip(PARTS, (self.policy.actor, self.critic, self.auxiliary_modules), strict=True))
        return tuple(parts[name] for name in names)

    def with_parts(self, names: Sequence[str], parts: Sequence[PyTree]) -> "Agent":
        given = dict(zip(PARTS, self.parts(PARTS), strict=True)) | dict(zip(names, parts, strict=True))
        policy = dataclasses.replace(self.policy, actor=given["actor"])
        return dataclasses.replace(self, policy=policy, critic=given["critic"], auxiliary_modules=given["auxiliary"])

    def with_auxiliary(self, modules: dict[str, PyTree]) -> "Agent":
        return dataclasses.replace(self, auxiliary_modules=UserModule.of(modules))

    def with_encoders(self, encoder: Encoder, privileged: Encoder | None = None) -> "Agent":
        policy = dataclasses.replace(self.policy, encoder=encoder)
        return dataclasses.replace(self, policy=policy, privileged=privileged)

    def _critic_hidden(self, inputs: Inputs) -> Array:
        """Without a shared trunk, the critic has its own convolutions, and reads the actor's stored recurrent state."""
        if inputs.critic_hidden is not None:
            return inputs.critic_hidden
        convolutions = self.critic.conv_encoders
        count = len(convolutions) - len(inputs.privileged_images)
        parts: list[Array | None]
        if self.shared_trunk:
            parts = [self.hidden(inputs)]
        else:
            images = self.policy.encoder.embed_images(convolutions[:count], inputs.images)
            parts = [inputs.features, *images, inputs.memory]
        if self.privileged:
            parts += [inputs.privileged, *self.privileged.embed_images(convolutions[count:], inputs.privileged_images)]
        return self.critic.hidden(side_by_side(*parts))


def scale_values(agent: Agent, factor: ScalarLike) -> Agent:
    """The agent whose critic gives `factor` times this one's values."""
    scaled = [jax.tree.map(lambda array: array * factor, critic.output) for critic in agent.critics]
    return eqx.tree_at(lambda own: [critic.output for critic in own.critics], agent, scaled)


def blend(start: PyTree, end: PyTree, share: ScalarLike) -> PyTree:
    """`start`, with its weights moved a share of the way to those of `end`."""
    return jax.tree.map(
        lambda own, other: own + share * (other - own) if eqx.is_inexact_array(own) else own, start, end
    )


def taken_back(before: Agent, after: Agent, share: ScalarLike, names: Sequence[str] = PARTS) -> Agent:
    """The agent after an update, with a share of that update undone in the named parts."""
    return after.with_parts(names, blend(after.parts(names), before.parts(names), share))


def can_rewrite_inputs(agent: Agent) -> bool:
    """Whether it normalises its features and reads them with a built-in layer. A user's network is left alone."""
    have_layers = all(body.layers for body in agent.feature_readers if isinstance(body, MLP))
    return agent.policy.encoder.normalise and isinstance(agent.policy.actor.body, MLP) and have_layers


def rewrite_inputs(agent: Agent, encoder: Encoder, centre: Array, spread: Array) -> Agent:
    """Give the agent an encoder whose features y stand for the old ones x = centre + spread·y, with equal outputs."""

    def first_layers(agent: Agent) -> list[Dense]:
        return [body.layers[0] for body in agent.feature_readers if isinstance(body, MLP)]

    def rewrite(layer: Dense) -> Dense:
        # More may come after the features: images and, for a critic, its own keys and the action.
        read, rest = layer.weight[: len(centre)], layer.weight[len(centre) :]
        return Dense(jnp.concatenate([read * spread[:, None], rest]), layer.bias + centre @ read)

    agent = eqx.tree_at(first_layers, agent, replace_fn=rewrite)
    return agent.with_encoders(encoder, agent.privileged)
