"""From a raw observation to the vector that a network reads."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from upswing.core.spaces import Arrays, Layout
from upswing.maths.statistics import Moments

_CLIP = 10.0


def one_hot(indices: Int[Array, "n k"], choices: tuple[int, ...]) -> Float[Array, "n options"]:
    """The one-hot codes of k choices, side by side."""
    owner = np.repeat(np.arange(len(choices)), choices)
    option = np.concatenate([np.arange(count, dtype=np.int32) for count in choices])
    return (jnp.take(indices, owner, axis=1, mode="clip") == option).astype(jnp.float32)


def encoded_size(layout: Layout) -> int:
    return sum(sum(leaf.choices) if leaf.discrete else leaf.size for leaf in layout.leaves)


class Encoder(eqx.Module):
    """The Box leaves, normalised and clipped to ±10, then the discrete leaves, one-hot."""

    moments: Moments
    layout: Layout = eqx.field(static=True)
    normalise: bool = eqx.field(static=True)

    @classmethod
    def create(cls, layout: Layout, normalise: bool) -> "Encoder":
        return cls(Moments.empty(sum(leaf.size for leaf in layout.leaves if not leaf.discrete)), layout, normalise)

    @property
    def size(self) -> int:
        return encoded_size(self.layout)

    def __call__(self, observation: Arrays) -> Float[Array, "n size"]:
        parts = []
        if self.moments.mean.size:
            boxes = self._boxes(observation)
            if self.normalise:
                boxes = jnp.clip((boxes - self.moments.mean) * self.moments.inverse_deviation, -_CLIP, _CLIP)
            parts.append(boxes)
        for leaf in self.layout.leaves:
            if leaf.discrete:
                indices = observation[leaf.name].reshape(-1, leaf.size) - np.array(leaf.low, np.int32)
                parts.append(one_hot(indices, leaf.choices))
        return jnp.concatenate(parts, axis=1)

    def observe(self, observation: Arrays, weight: Float[Array, " n"]) -> "Encoder":
        """This encoder with the observations added to its statistics."""
        if not self.moments.mean.size:
            return self
        return Encoder(self.moments.merge(self._boxes(observation), weight), self.layout, self.normalise)

    def _boxes(self, observation: Arrays) -> Array:
        leaves = [leaf for leaf in self.layout.leaves if not leaf.discrete]
        return jnp.concatenate([observation[x.name].reshape(-1, x.size).astype(jnp.float32) for x in leaves], axis=1)
