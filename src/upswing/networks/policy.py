"""The policy: everything between a raw observation and a legal action."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from upswing.core import references
from upswing.core.errors import UpswingError
from upswing.core.spaces import MASK, MEMORY, Arrays, Layout
from upswing.maths.distributions import Joint, RawAction
from upswing.networks.acting import StatefulPolicy
from upswing.networks.encoder import Encoder, Images, side_by_side
from upswing.networks.heads import BoxHead, Head, heads_of
from upswing.networks.history import History
from upswing.networks.layers import MLP, Body, Builder, Dense
from upswing.networks.recurrent import GRU, Sequences
from upswing.networks.vision import ConvEncoder
from upswing.settings.run import INITIAL_STD

Memory = Float[Array, "n width"] | None


class Actor(eqx.Module):
    """The policy's trainable part."""

    body: Body
    output: Dense
    log_std: Float[Array, " d"]
    eyes: tuple[ConvEncoder, ...]
    memory: GRU | None


class Policy(eqx.Module):
    """A trained policy. `act` and `stateful` are public; training and export use the same parts that they do."""

    encoder: Encoder
    actor: Actor
    action_layout: Layout = eqx.field(static=True)
    family: str = eqx.field(static=True)
    rescale_actions: bool = eqx.field(static=True)
    learn_std: bool = eqx.field(static=True)
    network_name: str | None = eqx.field(static=True)
    masked: bool = eqx.field(static=True)
    """Whether it was trained with action masks."""

    @classmethod
    def create(cls, observation: Layout, action: Layout, builder: Builder, masked: bool = False) -> "Policy":
        settings = builder.settings
        frames = settings.frame_stack or 1
        encoder = Encoder.create(observation, settings.normalise_observations, frames, settings.convolve)
        heads = heads_of(action, settings.distribution, settings.rescale_actions)
        eyes = tuple(ConvEncoder.create(picture, builder) for picture in encoder.pictures)
        body = builder.body(encoder.size + sum(eye.width for eye in eyes))
        memory = GRU.create(body.width, builder) if settings.memory == "gru" else None
        # With a zero output the first rollout does not depend on the normaliser, which has seen nothing yet.
        output = builder.dense(body.width, sum(head.outputs for head in heads), gain=0)
        normals = sum(head.dimensions for head in heads if isinstance(head, BoxHead) and head.family != "beta")
        log_std: Any = np.full(normals, np.log(settings.initial_std or INITIAL_STD), np.float32)
        name = None if settings.network is None else references.name_of(settings.network)
        actor = Actor(body, output, log_std, eyes, memory)
        return cls(
            encoder, actor, action, settings.distribution, settings.rescale_actions, settings.learn_std, name, masked
        )

    def act(self, observation: Any, mask: Any = None, sample: bool = False, *, seed: int | None = None) -> Any:
        """The action for one raw observation, or a batch of actions for a batch, in the env's own types.

        `mask` is true for each legal option of the discrete actions, laid side by side. With `sample` the action
        is drawn from the policy, repeatably if `seed` is given; otherwise it is the deterministic one.
        """
        if self.history:
            raise UpswingError(
                "This policy depends on earlier steps. Use actor = policy.stateful(), then actor.act(observation) at "
                "each step and actor.reset() between episodes."
            )
        return self.stateful().act(observation, mask, sample, seed=seed)

    def stateful(self) -> StatefulPolicy:
        """An object with the same `act` and a `reset`, which keeps the memory and the stacked frames."""
        return StatefulPolicy(self)

    def constant_inputs(self) -> list[str]:
        """The Box inputs that never varied in training, and that the policy therefore ignores."""
        return self.encoder.constant_inputs()

    @property
    def history(self) -> History:
        return History(self.encoder.frames, self.actor.memory.width if self.actor.memory else 0)

    @property
    def heads(self) -> tuple[Head, ...]:
        return heads_of(self.action_layout, self.family, self.rescale_actions)

    @property
    def architecture(self) -> dict[str, Any]:
        """The network settings that rebuild this policy's structure."""
        body = self.actor.body
        layers: dict[str, Any] = {}
        if isinstance(body, MLP):
            layers = {"hidden_sizes": [len(layer.bias) for layer in body.layers], "activation": body.activation}
        if self.actor.eyes:
            layers |= {"conv_width": len(self.actor.eyes[0].convolutions[0].bias)}
        return layers | {
            "convolve": self.encoder.convolve,
            "frame_stack": self.encoder.frames,
            "memory": "gru" if self.actor.memory else "none",
            "network": self.network_name,
            "distribution": self.family,
            "learn_std": self.learn_std,
            "normalise_observations": self.encoder.normalise,
            "rescale_actions": self.rescale_actions,
        }

    def hidden(
        self, features: Array | None, images: Images, memory: Memory, runs: Sequences | None
    ) -> tuple[Array, Memory]:
        """What the output layer reads, and the next memory. The memory is added to the last hidden layer."""
        hidden = self.actor.body(side_by_side(features, *self.encoder.look(self.actor.eyes, images)))
        if self.actor.memory is None or memory is None:
            return hidden, None
        memory = self.actor.memory(hidden, memory, runs)
        return hidden + memory, memory

    def outputs(self, view: Arrays) -> tuple[Float[Array, "n outputs"], Memory]:
        hidden, memory = self.hidden(self.encoder(view), self.encoder.images(view), rows_of(view, MEMORY), None)
        return self.actor.output(hidden), memory

    def distribution_from(self, outputs: Float[Array, "n outputs"], mask: Any = None) -> Joint:
        log_std = self.actor.log_std if self.learn_std else jax.lax.stop_gradient(self.actor.log_std)
        parts, start = [], 0
        for head in self.heads:
            parts.append(head.distribution(outputs[:, start : start + head.outputs], log_std, mask))
            start += head.outputs
        return Joint(tuple(parts))

    def respond(self, view: Arrays) -> tuple[Joint, Memory]:
        outputs, memory = self.outputs(view)
        return self.distribution_from(outputs, rows_of(view, MASK)), memory

    def distribution(self, view: Arrays) -> Joint:
        return self.respond(view)[0]

    def noise(
        self, key: PRNGKeyArray, shape: tuple[int, ...], antithetic: bool = False, correlation: Any = None
    ) -> tuple[Array, ...]:
        """Noise for `shape` samples. Along the first axis it may be mirrored, for a Gaussian, or correlated."""
        keys = [key] if len(self.heads) == 1 else jax.random.split(key)
        return tuple(
            head.noise(own, shape, antithetic, correlation) for head, own in zip(self.heads, keys, strict=True)
        )

    def describe(self, action: RawAction) -> Float[Array, "n described"]:
        return jnp.concatenate([head.describe(raw) for head, raw in zip(self.heads, action, strict=True)], axis=1)

    def overshoot(self, distribution: Joint) -> Array:
        head = self.heads[0]
        return head.overshoot(distribution.parts[0]) if isinstance(head, BoxHead) else jnp.zeros(())

    def to_env(self, action: RawAction) -> Arrays:
        parts = [head.to_env(raw) for head, raw in zip(self.heads, action, strict=True)]
        return {name: array for part in parts for name, array in part.items()}

    def decide(self, view: Arrays, key: PRNGKeyArray | None = None) -> tuple[Arrays, Memory]:
        """Legal actions for a batch, sampled with `key` and deterministic without, and the next memory."""
        distribution, memory = self.respond(view)
        if key is None:
            return self.to_env(distribution.mode()), memory
        return self.to_env(distribution.sample(self.noise(key, jax.tree.leaves(distribution)[0].shape[:1]))), memory

    def in_env_types(self, actions: Arrays) -> Arrays:
        """Writable NumPy copies of a batch of actions, each in its space's dtype."""
        arrays = {}
        for leaf in self.action_layout.leaves:
            array = np.asarray(actions[leaf.name]).astype(leaf.dtype)
            if leaf.dtype == "float64":
                # A range can be too narrow to hold any float32.
                array = array.clip(np.reshape(leaf.low, leaf.shape), np.reshape(leaf.high, leaf.shape))
            arrays[leaf.name] = array
        return arrays


def rows_of(view: Arrays, key: str) -> Any:
    """A view's mask or memory with its leading axes as one, or None."""
    return view[key].reshape(-1, view[key].shape[-1]) if key in view else None
