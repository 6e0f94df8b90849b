"""The policy: everything between a raw observation and a legal action."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from upswing.core import references
from upswing.core.errors import UpswingError
from upswing.core.programs import as_key
from upswing.core.spaces import Arrays, Layout, ShapeError
from upswing.maths.distributions import Joint, RawAction
from upswing.networks.encoder import Encoder
from upswing.networks.heads import BoxHead, ChoiceHead, Head, heads_of
from upswing.networks.layers import MLP, Body, Builder, Dense


class Actor(eqx.Module):
    """The policy's trainable part."""

    body: Body
    output: Dense
    log_std: Float[Array, " d"]


class Policy(eqx.Module):
    """A trained policy. `act` is its public method; training and export use the same parts that it does."""

    encoder: Encoder
    actor: Actor
    action_layout: Layout = eqx.field(static=True)
    family: str = eqx.field(static=True)
    rescale_actions: bool = eqx.field(static=True)
    learn_std: bool = eqx.field(static=True)
    network_name: str | None = eqx.field(static=True)

    @classmethod
    def create(cls, observation: Layout, action: Layout, builder: Builder) -> "Policy":
        settings = builder.settings
        encoder = Encoder.create(observation, settings.normalise_observations)
        heads = heads_of(action, settings.distribution, settings.rescale_actions)
        body = builder.body(encoder.size)
        # With a zero output the first rollout does not depend on the normaliser, which has seen nothing yet.
        output = builder.dense(body.width, sum(head.outputs for head in heads), gain=0)
        normals = sum(head.dimensions for head in heads if isinstance(head, BoxHead) and head.family != "beta")
        log_std: Any = np.full(normals, np.log(settings.initial_std), np.float32)
        name = None if settings.network is None else references.name_of(settings.network)
        actor = Actor(body, output, log_std)
        return cls(encoder, actor, action, settings.distribution, settings.rescale_actions, settings.learn_std, name)

    def act(self, observation: Any, mask: Any = None, sample: bool = False, *, seed: int | None = None) -> Any:
        """The action for one raw observation, or a batch of actions for a batch, in the env's own types.

        `mask` is true for each legal option of the discrete actions, laid side by side. With `sample` the action
        is drawn from the policy, repeatably if `seed` is given; otherwise it is the deterministic one.
        """
        arrays, batched = self._read(observation)
        key = np.random.SeedSequence(seed).generate_state(2) if sample else None
        rows = len(next(iter(arrays.values())))
        actions = self.in_env_types(_act(self, arrays, self._read_mask(mask, rows), key))
        return self.action_layout.join(actions) if batched else self.action_layout.join_row(actions, 0)

    @property
    def heads(self) -> tuple[Head, ...]:
        return heads_of(self.action_layout, self.family, self.rescale_actions)

    @property
    def architecture(self) -> dict[str, Any]:
        """The network settings that rebuild this policy's structure."""
        body = self.actor.body
        layers = {}
        if isinstance(body, MLP):
            layers = {"hidden_sizes": [len(layer.bias) for layer in body.layers], "activation": body.activation}
        return layers | {
            "network": self.network_name,
            "distribution": self.family,
            "learn_std": self.learn_std,
            "normalise_observations": self.encoder.normalise,
            "rescale_actions": self.rescale_actions,
        }

    def outputs(self, features: Float[Array, "n size"]) -> Float[Array, "n outputs"]:
        return self.actor.output(self.actor.body(features))

    def distribution_from(self, outputs: Float[Array, "n outputs"], mask: Any = None) -> Joint:
        log_std = self.actor.log_std if self.learn_std else jax.lax.stop_gradient(self.actor.log_std)
        parts, start = [], 0
        for head in self.heads:
            parts.append(head.distribution(outputs[:, start : start + head.outputs], log_std, mask))
            start += head.outputs
        return Joint(tuple(parts))

    def distribution(self, observation: Arrays, mask: Any = None) -> Joint:
        return self.distribution_from(self.outputs(self.encoder(observation)), mask)

    def noise(self, key: PRNGKeyArray, shape: tuple[int, ...], antithetic: bool = False) -> tuple[Array, ...]:
        """Noise for `shape` samples. Antithetic noise mirrors a Gaussian's along the first axis."""
        keys = [key] if len(self.heads) == 1 else jax.random.split(key)
        return tuple(head.noise(own, shape, antithetic) for head, own in zip(self.heads, keys, strict=True))

    def describe(self, action: RawAction) -> Float[Array, "n described"]:
        return jnp.concatenate([head.describe(raw) for head, raw in zip(self.heads, action, strict=True)], axis=1)

    def overshoot(self, distribution: Joint) -> Float[Array, " n"] | float:
        head = self.heads[0]
        return head.overshoot(distribution.parts[0]) if isinstance(head, BoxHead) else 0.0

    def to_env(self, action: RawAction) -> Arrays:
        parts = [head.to_env(raw) for head, raw in zip(self.heads, action, strict=True)]
        return {name: array for part in parts for name, array in part.items()}

    def decide(self, observation: Arrays, mask: Any = None, key: PRNGKeyArray | None = None) -> Arrays:
        """Legal actions for a batch: sampled with `key`, deterministic without."""
        distribution = self.distribution(observation, mask)
        if key is None:
            return self.to_env(distribution.mode())
        return self.to_env(distribution.sample(self.noise(key, (len(next(iter(observation.values()))),))))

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

    def _read(self, observation: Any) -> tuple[Arrays, bool]:
        """A checked batch from what a caller gave, and whether the caller gave a batch."""
        layout = self.encoder.layout
        first = layout.leaves[0]
        container = () if not first.path else Mapping if isinstance(first.path[0], str) else tuple
        listed = isinstance(observation, list) and all(isinstance(row, container) for row in observation)
        try:
            shape = () if listed else first.pick(observation).shape
            if len(shape) > len(first.shape):
                arrays, batched = layout.split(observation, shape[0]), True
            else:
                rows = observation if listed else [observation]
                arrays, batched = layout.zeros(len(rows)), listed
                for index, row in enumerate(rows):
                    layout.write(row, arrays, index)
        except ShapeError as error:
            raise UpswingError(f"The policy cannot read this observation: {error}. It takes: {layout}.") from None
        if fault := layout.find_fault(arrays):
            raise UpswingError(f"The policy cannot read this observation: {fault[1]}.")
        return arrays, batched

    def _read_mask(self, mask: Any, rows: int) -> np.ndarray | None:
        if mask is None:
            return None
        head = self.heads[-1]
        if not isinstance(head, ChoiceHead):
            raise UpswingError("This policy has no discrete actions to mask.")
        wanted = f"It needs {head.outputs} entries per observation: the options of each choice, side by side."
        try:
            mask = np.asarray(mask, bool)
        except ValueError:
            raise UpswingError(f"The mask is ragged. {wanted}") from None
        if mask.shape not in ((head.outputs,), (rows, head.outputs)):
            raise UpswingError(f"The mask has shape {mask.shape}. {wanted}")
        mask = np.broadcast_to(mask, (rows, head.outputs))
        if not (mask[:, head.source] & head.real).any(axis=-1).all():
            raise UpswingError("The mask leaves no legal action.")
        return mask


@jax.jit
def _act(policy: Policy, observation: Arrays, mask: Any, key: Any) -> Arrays:
    # An accelerator's default precision would give other actions than a CPU or an ONNX runtime does.
    with jax.default_matmul_precision("highest"):
        return policy.decide(observation, mask, None if key is None else as_key(key))
