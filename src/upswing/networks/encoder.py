"""From a raw observation to what a network reads: one vector of features, and the images."""

import dataclasses
import functools
from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from upswing.core.spaces import Arrays, Layout, Leaf
from upswing.maths.statistics import Moments
from upswing.networks.vision import Eye, Picture, Range

_CLIP = 10.0
Images = tuple[Array, ...]
"""Each as [n, pixels], in its raw dtype."""


def one_hot(indices: Int[Array, "n k"], choices: tuple[int, ...]) -> Float[Array, "n options"]:
    """The one-hot codes of k choices, side by side."""
    owner = np.repeat(np.arange(len(choices)), choices)
    option = np.concatenate([np.arange(count, dtype=np.int32) for count in choices])
    return (jnp.take(indices, owner, axis=1, mode="clip") == option).astype(jnp.float32)


def side_by_side(*parts: Array | None) -> Array:
    return jnp.concatenate([part for part in parts if part is not None], axis=1)


def encoded_size(leaves: Sequence[Leaf]) -> int:
    return sum(sum(leaf.choices) if leaf.discrete else leaf.size for leaf in leaves)


@functools.cache
def sort_leaves(layout: Layout, frames: int, convolve: bool) -> tuple[tuple[Leaf, ...], tuple[Picture, ...]]:
    """The leaves that become features, and those that are images."""
    pictures = {leaf: picture for leaf in layout.leaves if convolve and (picture := Picture.of(leaf, frames))}
    return tuple(leaf for leaf in layout.leaves if leaf not in pictures), tuple(pictures.values())


class Encoder(eqx.Module):
    """The features are the Box leaves, normalised and clipped to ±10, then the discrete leaves, one-hot."""

    moments: Moments
    ranges: tuple[Range, ...]
    layout: Layout = eqx.field(static=True)
    normalise: bool = eqx.field(static=True)
    frames: int = eqx.field(static=True)
    convolve: bool = eqx.field(static=True)
    focus: tuple[Array, Array] | None = None
    """During an update, a centre and a spread by which the features are standardised once more."""

    @classmethod
    def create(cls, layout: Layout, normalise: bool, frames: int = 1, convolve: bool = True) -> "Encoder":
        flat, pictures = sort_leaves(layout, frames, convolve)
        moments = Moments.empty(frames * sum(leaf.size for leaf in flat if not leaf.discrete))
        return cls(moments, tuple(Range.empty(x.channels) for x in pictures), layout, normalise, frames, convolve)

    @property
    def flat(self) -> tuple[Leaf, ...]:
        return sort_leaves(self.layout, self.frames, self.convolve)[0]

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return sort_leaves(self.layout, self.frames, self.convolve)[1]

    @property
    def size(self) -> int:
        return self.frames * encoded_size(self.flat)

    def __call__(self, observation: Arrays) -> Float[Array, "n size"] | None:
        """None for an observation that has only images."""
        parts = []
        if self.moments.mean.size:
            boxes = self._boxes(observation)
            if self.normalise:
                boxes = jnp.clip((boxes - self.moments.mean) * self.moments.inverse_deviation, -_CLIP, _CLIP)
            parts.append(boxes)
        for leaf in self.flat:
            if leaf.discrete:
                values = observation[leaf.name].reshape(-1, self.frames * leaf.size)
                parts.append(one_hot(values - np.array(self.frames * leaf.low, np.int32), self.frames * leaf.choices))
        if not parts:
            return None
        return side_by_side(*parts) if self.focus is None else (side_by_side(*parts) - self.focus[0]) / self.focus[1]

    def images(self, observation: Arrays) -> Images:
        return tuple(picture.arrange(observation[picture.name]).reshape(-1, picture.size) for picture in self.pictures)

    def scaled(self, images: Images) -> list[Float[Array, "n height width channels"]]:
        shaped = [x.reshape(-1, p.height, p.width, p.channels) for p, x in zip(self.pictures, images, strict=True)]
        if self.normalise:
            return [own.scale(x) for own, x in zip(self.ranges, shaped, strict=True)]
        return [x.astype(jnp.float32) for x in shaped]

    def look(self, eyes: Sequence[Eye], images: Images) -> list[Array]:
        return [eye(x) for eye, x in zip(eyes, self.scaled(images), strict=True)]

    def observe(self, observation: Arrays, weight: Float[Array, " n"]) -> "Encoder":
        """This encoder with the observations added to its statistics."""
        moments = self.moments.merge(self._boxes(observation), weight) if self.moments.mean.size else self.moments
        ranges = (
            own.merge(picture.arrange(observation[picture.name]), weight)
            for own, picture in zip(self.ranges, self.pictures, strict=True)
        )
        return dataclasses.replace(self, moments=moments, ranges=tuple(ranges))

    def centred(self, view: Arrays) -> Arrays:
        """A raw view as the networks take it. It must be called on the host for a view that is there."""
        return view

    def input_names(self) -> list[str]:
        """The name of each Box feature. A leaf's stacked frames have the same names."""
        return [name for leaf in self.flat if not leaf.discrete for name in self.frames * leaf.element_names]

    def constant_inputs(self) -> list[str]:
        if not (self.normalise and self.moments.seen):
            return []
        names = self.input_names()
        varied = {name for name, variance in zip(names, np.asarray(self.moments.variance), strict=True) if variance}
        return [name for name in dict.fromkeys(names) if name not in varied]

    def _boxes(self, observation: Arrays) -> Array:
        boxes = (observation[x.name].reshape(-1, self.frames * x.size) for x in self.flat if not x.discrete)
        return side_by_side(*(box.astype(jnp.float32) for box in boxes))
