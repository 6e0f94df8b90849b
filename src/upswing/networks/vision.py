"""Image observations: recognising them, scaling their pixels, and the convolutional encoder."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Scalar

from upswing.core.spaces import Leaf
from upswing.core.stored import stored
from upswing.maths.kernels import convolve, normalised_relu
from upswing.maths.outliers import LARGEST, UsualRange, compress
from upswing.networks.layers import Builder, Dense

_LEAST_SIDE, _LEAST_GREY_SIDE = 5, 16
# An image with sides this long is shrunk in strides. A smaller one is a grid in which each cell counts.
_LARGE_SIDE, _LARGEST_MAP_SIDE = 36, 12


class ImageLeaf(NamedTuple):
    """An image leaf, whose frames and any leading axis count as more channels."""

    name: str
    stack: int
    height: int
    width: int
    colours: int
    channels_first: bool
    in_bytes: bool

    @classmethod
    def of(cls, leaf: Leaf, frames: int) -> "ImageLeaf | None":
        if leaf.discrete or len(leaf.shape) not in (2, 3, 4):
            return None
        if len(leaf.shape) == 2:
            is_grey = leaf.working_dtype == np.uint8 and min(leaf.shape) >= _LEAST_GREY_SIDE
            return cls(leaf.name, frames, leaf.shape[0], leaf.shape[1], 1, False, True) if is_grey else None
        *leading, a, b, c = leaf.shape
        # Two equal axes are the sides. Otherwise the shorter end is the channels.
        first = a != b and (b == c or a < c)
        height, width, colours = (b, c, a) if first else (a, b, c)
        if min(height, width) < _LEAST_SIDE:
            return None
        return cls(
            leaf.name, frames * math.prod(leading), height, width, colours, first, leaf.working_dtype == np.uint8
        )

    @property
    def channels(self) -> int:
        return self.stack * self.colours

    @property
    def size(self) -> int:
        return self.height * self.width * self.channels

    def arrange(self, raw: Array) -> Array:
        """[n, height, width, channels], in the dtype that it came in."""
        if self.channels_first:
            raw = raw.reshape(-1, self.channels, self.height, self.width).transpose(0, 2, 3, 1)
        elif self.stack > 1:
            raw = raw.reshape(-1, self.stack, self.height, self.width, self.colours).transpose(0, 2, 3, 1, 4)
        return raw.reshape(-1, self.height, self.width, self.channels)


def channel_extremes(images: Array) -> Float[Array, "n two_channels"]:
    """Each image's least value in each channel, and then its greatest."""
    extremes = jnp.concatenate([images.min(axis=(1, 2)), images.max(axis=(1, 2))], axis=1)
    return jnp.clip(extremes.astype(jnp.float32), -LARGEST, LARGEST)


@stored("seen", "low", "high")
class Range(NamedTuple):
    """The least and the greatest value of each channel so far. A uint8 grid may use only 0 to 10 of its 255.

    Bytes are bounded, so only images of other types can have outliers. Those are left out.
    """

    seen: Scalar
    low: Float[Array, " channels"]
    high: Float[Array, " channels"]

    @classmethod
    def empty(cls, channels: int) -> "Range":
        return cls(*(np.zeros(shape, np.float32) for shape in ((), channels, channels)))  # type: ignore[arg-type]

    def merge(self, images: Array, weight: Float[Array, " n"]) -> "Range":
        real, extremes = weight[:, None] > 0, channel_extremes(images)
        if images.dtype != jnp.uint8:
            usual = self.usual_range(extremes, weight)
            extremes = jnp.where(usual.width > 0, usual.without_outliers(extremes), extremes)
        least, greatest = jnp.split(extremes, 2, axis=1)
        low, high = jnp.where(real, least, jnp.inf).min(axis=0), jnp.where(real, greatest, -jnp.inf).max(axis=0)
        known, seen = self.seen > 0, jnp.maximum(self.seen, real.any())
        low = jnp.minimum(low, jnp.where(known, self.low, jnp.inf))
        high = jnp.maximum(high, jnp.where(known, self.high, -jnp.inf))
        return Range(seen, jnp.where(seen, low, 0), jnp.where(seen, high, 0))

    def usual_range(self, extremes: Float[Array, "n two_channels"], weight: Float[Array, " n"]) -> UsualRange:
        """The range so far, together with that of a median image."""
        low, high = jnp.nan_to_num(jnp.nanmedian(jnp.where(weight[:, None] > 0, extremes, jnp.nan), 0)).reshape(2, -1)
        low = jnp.where(self.seen > 0, jnp.minimum(low, self.low), low)
        high = jnp.where(self.seen > 0, jnp.maximum(high, self.high), high)
        return UsualRange(jnp.tile(low, 2), jnp.tile(high, 2))

    def scale(self, images: Array, tail: Scalar | None) -> Array:
        """From the range onto [0, 1]. A value that is far outside it is compressed or, with no `tail`, clipped."""
        span = jnp.where(self.high > self.low, self.high - self.low, np.float32(1))
        scaled = (images.astype(jnp.float32) - self.low) * (1 / span)
        return jnp.clip(scaled, -1.0, 2.0) if tail is None else compress(scaled, -1.0, 2.0, tail)


@stored("convolutions", "projection")
class ConvEncoder(eqx.Module):
    """Convolutions and one dense layer. For an 84×84 image they are those of Mnih et al. 2016."""

    convolutions: tuple[Dense, ...]
    projection: Dense
    windows: tuple[tuple[int, int], ...] = eqx.field(static=True)
    """Each convolution's size and stride."""

    @classmethod
    def create(cls, image: ImageLeaf, builder: Builder) -> "ConvEncoder":
        sides, channels, base = np.array([image.height, image.width]), image.channels, builder.settings.conv_width
        is_large = sides.min() >= _LARGE_SIDE
        convolutions: list[Dense] = []
        windows: list[tuple[int, int]] = []
        while not windows or (sides.max() > _LARGEST_MAP_SIDE and sides.min() >= 4):
            size, stride = (4, 2) if windows else (8, 4) if is_large else (3, 1)
            convolutions.append(builder.dense(size * size * channels, base * (2 if windows else 1), np.sqrt(2)))
            windows.append((size, stride))
            sides, channels = (sides - size) // stride + 1, len(convolutions[-1].bias)
        projection = builder.dense(int(sides.prod()) * channels, base * (16 if is_large else 8), np.sqrt(2))
        return cls(tuple(convolutions), projection, tuple(windows))

    @property
    def width(self) -> int:
        return len(self.projection.bias)

    def __call__(self, x: Float[Array, "n height width channels"]) -> Float[Array, "n features"]:
        for layer, (size, stride) in zip(self.convolutions, self.windows, strict=True):
            x = jax.nn.relu(convolve(x, layer.weight, layer.bias, size, stride))
        # Each Adam step moves thousands of weights the same way, and without the norm the next layer would saturate.
        return normalised_relu(self.projection(x.reshape(-1, len(self.projection.weight))))
