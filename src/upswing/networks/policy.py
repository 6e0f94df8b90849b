"""The policy: everything between a raw observation and a legal action."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, ScalarLike

from upswing.core import references
from upswing.core.controllers import controller_inputs
from upswing.core.errors import UpswingError
from upswing.core.spaces import MASK, MEMORY, Arrays, Layout
from upswing.core.stored import stored
from upswing.core.types import Table
from upswing.maths.distributions import Joint, RawAction
from upswing.networks.action_distribution import ActionDistribution
from upswing.networks.correction import Correction
from upswing.networks.encoder import Encoder, Images, side_by_side
from upswing.networks.heads import BoxHead, Head, heads_of
from upswing.networks.history import History
from upswing.networks.layers import MLP, Body, Builder, Dense
from upswing.networks.previous_action import previous_inputs
from upswing.networks.recurrent import Cell, Sequences, create_cell, run_cell
from upswing.networks.stateful import StatefulPolicy
from upswing.networks.vision import ConvEncoder
from upswing.settings.run import INITIAL_STD

Memory = Float[Array, "n width"] | None


@stored("body", "output", "log_std", "memory", conv_encoders="eyes")
class Actor(eqx.Module):
    """The policy's trainable part: any convolutions, the hidden layers, any recurrent cell, and the output layer."""

    body: Body
    output: Dense
    log_std: Float[Array, " d"]
    conv_encoders: tuple[ConvEncoder, ...]
    memory: Cell | None


@stored("encoder", "actor", "correction")
class Policy(eqx.Module):
    """A trained policy. `act` and `stateful` are public. Training and export use the same parts that they do."""

    encoder: Encoder
    actor: Actor
    action_layout: Layout = eqx.field(static=True)
    family: str = eqx.field(static=True)
    """The distribution of Box actions."""
    rescale_actions: bool = eqx.field(static=True)
    learn_std: bool = eqx.field(static=True)
    network_name: str | None = eqx.field(static=True)
    memory_name: str = eqx.field(static=True)
    masked: bool = eqx.field(static=True)
    """Whether it was trained with action masks."""
    correction: Correction | None = None
    """Set if it corrects a controller, whose action is then among the encoder's leaves."""
    previous_action: bool = eqx.field(static=True, default=False)
    """Whether its own previous action is among them."""

    @classmethod
    def create(cls, observation: Layout, action: Layout, builder: Builder, masked: bool = False) -> "Policy":
        settings = builder.settings
        frames = settings.frame_stack or 1
        correction = None if settings.improve is None else Correction.create(observation, action, settings)
        if correction:
            observation = Layout(observation.leaves + controller_inputs(action).leaves)
        if settings.previous_action:
            observation = Layout(observation.leaves + previous_inputs(action).leaves)
        encoder = Encoder.create(observation, settings.normalise_observations, frames, settings.convolve)
        heads = heads_of(action, settings.distribution, settings.rescale_actions)
        conv_encoders = tuple(ConvEncoder.create(image, builder) for image in encoder.image_leaves)
        body = builder.body(encoder.size + sum(conv.width for conv in conv_encoders))
        memory = create_cell(body.width, builder)
        # With a zero output the first rollout does not depend on the normaliser, which has seen nothing yet.
        output = builder.dense(body.width, sum(head.outputs for head in heads), gain=0)
        normals = sum(head.dimensions for head in heads if isinstance(head, BoxHead) and head.family != "beta")
        log_std: PyTree = np.full(normals, np.log(settings.initial_std or INITIAL_STD), np.float32)
        names = settings.network and references.name_of(settings.network), references.name_of(settings.memory)
        actor = Actor(body, output, log_std, conv_encoders, memory)
        sampling = settings.distribution, settings.rescale_actions, settings.learn_std
        return cls(encoder, actor, action, *sampling, *names, masked, correction, settings.previous_action)

    def act(self, observation: PyTree, mask: PyTree = None, sample: bool = False, *, seed: int | None = None) -> PyTree:
        """The action for one raw observation, or a batch of actions for a batch, in the env's own types.

        `mask` is true for each legal option of the discrete actions, laid side by side. With `sample` the action
        is drawn from the policy, repeatably if `seed` is given; otherwise it is the deterministic one.
        """
        return self._for_one_step("act(observation)").act(observation, mask, sample, seed=seed)

    def log_prob(self, observation: PyTree, action: PyTree, mask: PyTree = None) -> float | np.ndarray:
        """log π(action | observation) for one row or a batch, in the env's units: see `ActionDistribution.log_prob`."""
        return self._for_one_step("log_prob(observation, action)").log_prob(observation, action, mask)

    def action_distribution(self, observation: PyTree, mask: PyTree = None) -> ActionDistribution:
        """The distribution from which `act` samples, for one raw observation or a batch."""
        (actor := self._for_one_step("act(observation) and then actor.distribution")).act(observation, mask)
        return actor.distribution

    def _for_one_step(self, call: str) -> StatefulPolicy:
        if self.history or self.correction:
            raise UpswingError(
                f"This policy {'depends on earlier steps' if self.history else 'has a controller in it'}. Use actor = "
                f"policy.stateful(), then actor.{call} at each step and actor.reset() between episodes."
            )
        return self.stateful()

    def stateful(self) -> StatefulPolicy:
        """An object with the same `act` and a `reset`, which keeps any history and any controller."""
        return StatefulPolicy(self)

    def constant_inputs(self) -> list[str]:
        """The Box inputs that never varied in training, and that the policy therefore ignores."""
        return self.encoder.constant_inputs()

    @property
    def observation_layout(self) -> Layout:
        """What it reads of the env's observation."""
        return self.encoder.layout.without(self.added_inputs)

    @property
    def added_inputs(self) -> Layout:
        """The encoder's leaves that the env does not give: a controller's action, and its own previous one."""
        advice = controller_inputs(self.action_layout).leaves if self.correction else ()
        return Layout(advice + (previous_inputs(self.action_layout).leaves if self.previous_action else ()))

    @property
    def history(self) -> History:
        width = self.actor.memory.state_size if self.actor.memory else 0
        return History(self.encoder.frames, width, self.action_layout if self.previous_action else None)

    @property
    def feature_size(self) -> int:
        """The width of the encoded observation, less any images."""
        return self.encoder.size

    @property
    def hidden_size(self) -> int:
        return self.actor.body.width

    @property
    def action_size(self) -> int:
        """The width of `encode_action`."""
        return sum(head.encoded_size for head in self.heads)

    @property
    def heads(self) -> tuple[Head, ...]:
        return heads_of(self.action_layout, self.family, self.rescale_actions)

    @property
    def architecture(self) -> Table:
        """The network settings that rebuild this policy's structure."""
        body = self.actor.body
        layers: Table = {}
        if isinstance(body, MLP):
            layers = {"hidden_sizes": [len(layer.bias) for layer in body.layers], "activation": body.activation}
        if self.actor.conv_encoders:
            layers |= {"conv_width": len(self.actor.conv_encoders[0].convolutions[0].bias)}
        if self.correction:
            controller = references.name_of(self.correction.controller.code)
            layers |= {"improve": controller, "max_correction": self.correction.limit}
        if self.previous_action:
            layers |= {"previous_action": True}
        return layers | {
            "convolve": self.encoder.convolve,
            "frame_stack": self.encoder.frames,
            "memory": self.memory_name,
            "network": self.network_name,
            "distribution": self.family,
            "learn_std": self.learn_std,
            "normalise_observations": self.encoder.normalise,
            "rescale_actions": self.rescale_actions,
        }

    def hidden(
        self, features: Array | None, images: Images, memory: Memory, sequences: Sequences | None
    ) -> tuple[Array, Memory]:
        """The last hidden layer, to which any recurrent cell's output is added, and the next recurrent state."""
        hidden = self.actor.body(side_by_side(features, *self.encoder.embed_images(self.actor.conv_encoders, images)))
        if self.actor.memory is None or memory is None:
            return hidden, None
        output, memory = run_cell(self.actor.memory, hidden, memory, sequences)
        return hidden + output, memory

    def outputs(self, view: Arrays) -> tuple[Float[Array, "n outputs"], Memory]:
        hidden, memory = self.hidden(self.encoder(view), self.encoder.images(view), rows_of(view, MEMORY), None)
        return self.output(hidden, self.head_start(view)), memory

    def head_start(self, view: Arrays) -> Array | None:
        """The logits that favour the options of a controller that it corrects."""
        return self.correction.head_start(self.heads, self.encoder, view) if self.correction else None

    def output(self, hidden: Array, head_start: Array | None) -> Float[Array, "n outputs"]:
        return self.actor.output(hidden) if head_start is None else self.actor.output(hidden) + head_start

    def distribution_from(self, outputs: Float[Array, "n outputs"], mask: Array | None = None) -> Joint:
        log_std = self.actor.log_std if self.learn_std else jax.lax.stop_gradient(self.actor.log_std)
        parts, start = [], 0
        for head in self.heads:
            parts.append(head.distribution(outputs[:, start : start + head.outputs], log_std, mask))
            start += head.outputs
        return Joint(tuple(parts))

    def respond(self, view: Arrays) -> tuple[Joint, Memory]:
        """The action distribution for a batch of centred views, and the next recurrent state."""
        outputs, memory = self.outputs(view)
        return self.distribution_from(outputs, rows_of(view, MASK)), memory

    def distribution(self, view: Arrays) -> Joint:
        return self.respond(view)[0]

    def noise(
        self, key: PRNGKeyArray, shape: tuple[int, ...], antithetic: bool = False, correlation: ScalarLike | None = None
    ) -> tuple[Array, ...]:
        """Noise for `shape` samples. Along the first axis it may be mirrored, for a Gaussian, or correlated."""
        keys = [key] if len(self.heads) == 1 else jax.random.split(key)
        return tuple(
            head.noise(own, shape, antithetic, correlation) for head, own in zip(self.heads, keys, strict=True)
        )

    def encode_action(self, action: RawAction) -> Float[Array, "n encoded"]:
        """The action as a network's input: Box parts within their bounds, and discrete parts one-hot."""
        parts = [
            self.correction.cut(raw) if self.correction and isinstance(head, BoxHead) else head.encode(raw)
            for head, raw in zip(self.heads, action, strict=True)
        ]
        return jnp.concatenate(parts, axis=1)

    def off_centre(self, distribution: Joint) -> Array:
        """As `BoxHead.off_centre`. It is 0 for a correction, whose actions are the controller's."""
        if self.correction or not isinstance(head := self.heads[0], BoxHead):
            return jnp.zeros(())
        return head.off_centre(distribution.parts[0])

    def overshoot(self, distribution: Joint) -> Array:
        """The squared distance by which the mean Box action lies beyond its bounds."""
        if not isinstance(head := self.heads[0], BoxHead):
            return jnp.zeros(())
        if not self.correction:
            return head.overshoot(distribution.parts[0])
        mean = distribution.parts[0].mode()
        return jnp.sum(jnp.square(mean - self.correction.cut(mean)), axis=1)

    def to_env(self, action: RawAction, view: Arrays) -> Arrays:
        """Legal actions from raw samples, by squashing, rescaling and clipping, or by correcting a controller's."""
        correction = self.correction
        parts = [
            correction.box_action(head, raw, view) if correction and isinstance(head, BoxHead) else head.to_env(raw)
            for head, raw in zip(self.heads, action, strict=True)
        ]
        return {name: array for part in parts for name, array in part.items()}

    def decide(self, view: Arrays, key: PRNGKeyArray | None = None) -> tuple[Arrays, Memory]:
        """Legal actions for a batch, sampled with `key` and deterministic without, and the next memory."""
        distribution, memory = self.respond(view)
        if key is None:
            return self.to_env(distribution.mode(), view), memory
        noise = self.noise(key, jax.tree.leaves(distribution)[0].shape[:1])
        return self.to_env(distribution.sample(noise), view), memory

    def in_env_types(self, actions: Arrays) -> Arrays:
        """Writable NumPy copies of a batch of actions, each in its space's dtype."""
        return self.action_layout.in_own_types(actions)


def rows_of(view: Arrays, key: str) -> Array | None:
    """A view's mask or memory with its leading axes as one, or None."""
    return view[key].reshape(-1, view[key].shape[-1]) if key in view else None
