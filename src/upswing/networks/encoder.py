"""From a raw observation to what a network reads: one vector of features, and the images."""

import dataclasses
import functools
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Scalar

from upswing.core.spaces import Arrays, Layout, Leaf, centred
from upswing.core.stored import stored
from upswing.maths.outliers import LARGEST, OutlierHistory, UsualRange, compress
from upswing.maths.statistics import Moments
from upswing.networks.previous_action import is_previous
from upswing.networks.vision import ConvEncoder, ImageLeaf, Range

KNEE = 10.0
# The mean absolute deviation of a dense feature is at least this share of its standard one. A normal one has 0.8.
_DENSE = 0.7
# An offset of this many times a reading's spread takes three of float32's seven digits.
_LARGE_OFFSET = 1024
Images = tuple[Array, ...]
"""Each as [n, pixels], in its raw dtype."""


def one_hot(indices: Int[Array, "n k"], choices: tuple[int, ...]) -> Float[Array, "n options"]:
    """The one-hot codes of k choices, side by side."""
    owner = np.repeat(np.arange(len(choices)), choices)
    option = np.concatenate([np.arange(count, dtype=np.int32) for count in choices])
    return (jnp.take(indices, owner, axis=1, mode="clip") == option).astype(jnp.float32)


def density(absolute_deviation: Float[Array, " d"], moments: Moments) -> Float[Array, " d"]:
    """1 for a dense feature, and about 3√p for one that leaves its usual value on a small share p of the steps.

    Standardising makes such a feature 1/√p whenever it is present. This factor gives it an ordinary size again.
    """
    return jnp.where(moments.variance > 0, jnp.minimum(absolute_deviation * moments.inverse_deviation / _DENSE, 1), 1)


def side_by_side(*parts: Array | None) -> Array:
    """Concatenate the parts that are not None along the feature axis."""
    return jnp.concatenate([part for part in parts if part is not None], axis=1)


def encoded_size(leaves: Sequence[Leaf]) -> int:
    return sum(sum(leaf.choices) if leaf.discrete else leaf.size for leaf in leaves)


def frames_of(leaf: Leaf, frames: int) -> int:
    """How many frames of a leaf a view holds, where it holds `frames` of the observation."""
    return 1 if is_previous(leaf) else frames


@functools.cache
def sort_leaves(layout: Layout, frames: int, convolve: bool) -> tuple[tuple[Leaf, ...], tuple[ImageLeaf, ...]]:
    """The leaves that become features, and those that are images."""
    candidates = [leaf for leaf in layout.leaves if convolve and not is_previous(leaf)]
    image_leaves = {leaf: image for leaf in candidates if (image := ImageLeaf.of(leaf, frames))}
    return tuple(leaf for leaf in layout.leaves if leaf not in image_leaves), tuple(image_leaves.values())


@stored("moments", "absolute_deviation", "relevance", "ranges", "origins", "tail", "outliers", "focus")
class Encoder(eqx.Module):
    """The observation normaliser. Its features are the Box leaves, standardised, and then the discrete ones, one-hot.

    Each Box feature is then multiplied by its `gain`. Beyond ±10 it is compressed, to within ±50. The statistics leave
    outliers out.
    """

    moments: Moments
    """The running mean and variance of the Box features."""
    absolute_deviation: Float[Array, " d"]
    """Their running mean absolute deviation. If they have never been weighed, it is their standard deviation."""
    relevance: Float[Array, " d"]
    """It is 1, or less for a feature that training has found to be noise."""
    ranges: tuple[Range, ...]
    """The range of each image's pixels."""
    origins: dict[str, Array]
    """What `centred` subtracts from each leaf that has more digits than float32. It is 0 unless an offset is large."""
    tail: Scalar
    """The slope just beyond ±10. It is 1, or 0 in a policy that was trained with its features clipped there."""
    outliers: OutlierHistory
    layout: Layout = eqx.field(static=True)
    normalise: bool = eqx.field(static=True)
    frames: int = eqx.field(static=True)
    convolve: bool = eqx.field(static=True)
    focus: tuple[Array, Array] | None = None
    """During an update, a centre and a spread by which the features are standardised once more."""

    @classmethod
    def create(cls, layout: Layout, normalise: bool, frames: int = 1, convolve: bool = True) -> "Encoder":
        flat, image_leaves = sort_leaves(layout, frames, convolve)
        moments = Moments.empty(sum(frames_of(leaf, frames) * leaf.size for leaf in flat if not leaf.discrete))
        ranges = tuple(Range.empty(image.channels) for image in image_leaves)
        origins = {leaf.name: np.zeros(leaf.shape, np.float32) for leaf in flat if leaf.working_dtype == np.float64}
        tail, outliers = np.ones((), np.float32), OutlierHistory.empty(moments.mean.size)
        statistics = moments, np.zeros_like(moments.mean), np.ones_like(moments.mean)
        return cls(*statistics, ranges, origins, tail, outliers, layout, normalise, frames, convolve)  # type: ignore[arg-type]

    @property
    def flat(self) -> tuple[Leaf, ...]:
        return sort_leaves(self.layout, self.frames, self.convolve)[0]

    @property
    def image_leaves(self) -> tuple[ImageLeaf, ...]:
        return sort_leaves(self.layout, self.frames, self.convolve)[1]

    @property
    def size(self) -> int:
        return sum(self.frames_of(leaf) * encoded_size([leaf]) for leaf in self.flat)

    @property
    def gain(self) -> Float[Array, " d"]:
        """At most 1. It is lower for a feature that is noise, and for one that is sparse or has heavy tails."""
        return self.relevance * (density(self.absolute_deviation, self.moments) if self.normalise else 1)

    @property
    def scale(self) -> Float[Array, " d"]:
        """What each Box feature is multiplied by, once its mean is subtracted."""
        return self.gain * self.moments.inverse_deviation

    def frames_of(self, leaf: Leaf) -> int:
        return frames_of(leaf, self.frames)

    def centred(self, view: Arrays) -> Arrays:
        """The view less its origins, as float32. Call it outside compiled programs, which would round float64 first."""
        return centred(view, self.origins)

    def with_origins_from(self, view: Arrays, valid: np.ndarray) -> "Encoder":
        """This encoder with its origins at the large offsets of a first rollout. It runs on the host."""
        origins = {}
        for name, unset in self.origins.items():
            rows = np.asarray(view[name])[valid].reshape(-1, *unset.shape)
            low, middle, high = np.quantile(rows, [0.1, 0.5, 0.9], axis=0)
            is_offset = np.abs(middle) > _LARGE_OFFSET * np.where(high > low, high - low, 1)
            origins[name] = np.where(is_offset & self.normalise, middle, 0).astype(np.float32)
        return dataclasses.replace(self, origins=origins)  # type: ignore[arg-type]

    def __call__(self, observation: Arrays) -> Float[Array, "n size"] | None:
        """The features of a centred view, or None for an observation that has only images."""
        parts = []
        if self.moments.mean.size:
            boxes = self.boxes(observation)
            parts.append(self._standardised(boxes) if self.normalise else boxes)
        for leaf in self.flat:
            if leaf.discrete:
                frames = self.frames_of(leaf)
                values = observation[leaf.name].reshape(-1, frames * leaf.size)
                parts.append(one_hot(values - np.array(frames * leaf.low, np.int32), frames * leaf.choices))
        if not parts:
            return None
        return side_by_side(*parts) if self.focus is None else (side_by_side(*parts) - self.focus[0]) / self.focus[1]

    def is_unusual(self, observation: Arrays) -> Bool[Array, " n"] | None:
        """Whether any Box feature lies beyond ±10 deviations, or None if none is normalised."""
        if not (self.normalise and self.moments.mean.size):
            return None
        deviations = (self.boxes(observation) - self.moments.mean) * self.moments.inverse_deviation
        return jnp.max(jnp.abs(deviations), axis=1) > KNEE

    def images(self, observation: Arrays) -> Images:
        return tuple(image.arrange(observation[image.name]).reshape(-1, image.size) for image in self.image_leaves)

    def scaled(self, images: Images) -> list[Float[Array, "n height width channels"]]:
        shaped = [x.reshape(-1, p.height, p.width, p.channels) for p, x in zip(self.image_leaves, images, strict=True)]
        if self.normalise:
            tails = [None if image.in_bytes else self.tail for image in self.image_leaves]
            return [own.scale(x, tail) for own, x, tail in zip(self.ranges, shaped, tails, strict=True)]
        return [x.astype(jnp.float32) for x in shaped]

    def embed_images(self, conv_encoders: Sequence[ConvEncoder], images: Images) -> list[Array]:
        return [conv(x) for conv, x in zip(conv_encoders, self.scaled(images), strict=True)]

    def observe(self, observation: Arrays, valid: Bool[Array, "time lane"], weigh: bool = False) -> "Encoder":
        """This encoder with a rollout's observations added to its statistics. Without `weigh`, no gain changes."""
        weight = valid.ravel().astype(jnp.float32)
        ranges = tuple(
            own.merge(image.arrange(observation[image.name]), weight)
            for own, image in zip(self.ranges, self.image_leaves, strict=True)
        )
        observed = dataclasses.replace(self, ranges=ranges, tail=jnp.ones((), jnp.float32))
        if not self.moments.mean.size:
            return observed
        boxes = self.boxes(observation)
        usual = self.usual_range(boxes, weight)
        outliers, believed = self.outliers.judge(usual, boxes.reshape(*valid.shape, -1), valid)
        kept = usual.without_outliers(boxes, believed)
        moments = self.moments.merge(kept, weight)
        if weigh:
            excess = jnp.where(valid.reshape(-1, 1), jnp.abs(kept - moments.mean) - self.absolute_deviation, 0)
            absolute = self.absolute_deviation + weight @ excess / jnp.maximum(moments.seen, 1)
        else:
            so_far = density(self.absolute_deviation, self.moments)
            absolute = jnp.where(so_far < 1, _DENSE * so_far, 1) * jnp.sqrt(moments.variance)
        return dataclasses.replace(observed, moments=moments, absolute_deviation=absolute, outliers=outliers)

    def usual_range(self, boxes: Float[Array, "n d"], weight: Float[Array, " n"]) -> UsualRange:
        """Two deviations around the mean so far. A first rollout is judged by its own quartiles."""
        mean, deviation = self.moments.mean, jnp.sqrt(self.moments.variance)
        so_far = UsualRange(mean - 2 * deviation, mean + 2 * deviation)
        return jax.lax.cond(self.moments.seen > 0, lambda: so_far, lambda: UsualRange.of(boxes, weight > 0))

    def boxes(self, observation: Arrays) -> Float[Array, "n d"]:
        """The Box features, before they are standardised."""
        boxes = (observation[x.name].reshape(-1, self.frames_of(x) * x.size) for x in self.flat if not x.discrete)
        return jnp.clip(side_by_side(*(box.astype(jnp.float32) for box in boxes)), -LARGEST, LARGEST)

    def input_names(self) -> list[str]:
        """The name of each Box feature. A leaf's stacked frames have the same names."""
        return [name for x in self.flat if not x.discrete for name in self.frames_of(x) * x.element_names]

    def constant_inputs(self) -> list[str]:
        if not (self.normalise and self.moments.seen):
            return []
        names = self.input_names()
        varied = {name for name, variance in zip(names, np.asarray(self.moments.variance), strict=True) if variance}
        return [name for name in dict.fromkeys(names) if name not in varied]

    def _standardised(self, boxes: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return compress((boxes - self.moments.mean) * self.scale, -KNEE, KNEE, self.tail)
