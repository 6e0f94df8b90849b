"""Telling an absurd reading or reward from a real one, so that it cannot set the scale of all the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

Features = Float[Array, " d"]

# Differences of two such numbers are still finite in float32.
LARGEST = 1e37
# A reading is an outlier this many widths outside its usual range. For a normal feature that is about 20 deviations.
_OUTLIER_WIDTHS = 5.0
# Spikes within this factor of each other are alike. None is believed beyond this many widths.
_ALIKE, _FARTHEST_SPIKE = 5.0, 200.0
# A rollout's usual range leaves out this share of its readings at each end, and in a small rollout this many.
_TRIMMED_SHARE, _TRIMMED_COUNT = 0.02, 8
# A size of reward is believed once it has come this often, in separate windows of this many steps.
RECURRENCES, _WINDOW = 5, 16
_HEADROOM = 4.0
# Its square must fit in float32.
_LARGEST_LONE_REWARD = 1e15


class UsualRange(NamedTuple):
    """Where each feature's readings mostly lie, and the width by which a distance from there is judged."""

    low: Features
    high: Features
    width: Features

    def distance(self, values: Float[Array, "n d"]) -> Float[Array, "n d"]:
        return jnp.maximum(jnp.maximum(self.low - values, values - self.high), 0)

    def worst_outlier(self, values: Float[Array, "n d"], valid: Bool[Array, " n"]) -> Features:
        """The signed distance of each feature's farthest outlier, or 0 if it has none."""
        above = jnp.where(valid[:, None], values - self.high, 0).max(axis=0)
        below = jnp.where(valid[:, None], self.low - values, 0).max(axis=0)
        farthest = jnp.where(above >= below, above, -below)
        return jnp.where(jnp.maximum(above, below) > _OUTLIER_WIDTHS * self.width, farthest, 0)

    def believed(self, outlier: Features, earlier: Features) -> Features:
        """How far out a feature's readings are real, given its outlier in this rollout and its last one before.

        Real spikes recur at one order of size, and differ. A sensor's error code is the same each time.
        """
        alike = (jnp.abs(outlier) <= _ALIKE * jnp.abs(earlier)) & (jnp.abs(earlier) <= _ALIKE * jnp.abs(outlier))
        spikes = (jnp.abs(outlier - earlier) > self.width) & (jnp.abs(outlier) < _FARTHEST_SPIKE * self.width)
        # A feature that has never varied has no other signal to protect.
        return jnp.where(alike & (spikes | (self.width == 0)), jnp.abs(outlier), 0)

    def without_outliers(self, values: Float[Array, "n d"], believed: Features | float = 0) -> Float[Array, "n d"]:
        """The values, with each outlier that is farther out than `believed` moved to the range's nearer end."""
        outlying = self.distance(values) > jnp.maximum(_OUTLIER_WIDTHS * self.width, believed)
        return jnp.where(outlying, jnp.clip(values, self.low, self.high), values)

    def absurdity(self, values: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Each value's distance in widths. A feature that has never varied is judged by its size, if it has one."""
        unit = jnp.where(self.width > 0, self.width, jnp.abs(self.high))
        return jnp.where(unit > 0, self.distance(values) / unit, 0)


def compress(values: Array, low: float, high: float, slope: Scalar) -> Array:
    """The values as they are from `low` to `high`, and compressed beyond, where the slope starts at `slope`.

    An excess e counts as 4h·(1 − (1 + e/h)^(−1/4)) for h = `high`. That rises like a logarithm at first, and then
    levels off, so that even 1e37 is no shock to a network.
    """
    inside = jnp.clip(values, low, high)
    excess = jnp.clip(values - inside, -LARGEST, LARGEST)
    return inside + slope * jnp.sign(excess) * 4 * high * (1 - jax.lax.rsqrt(jnp.sqrt(1 + jnp.abs(excess) / high)))


def trimmed_range(values: Float[Array, "n d"], valid: Bool[Array, " n"]) -> tuple[Features, Features]:
    """Each feature's least and greatest value, leaving out a few at each end.

    How many follows from how often the feature changes, so that a rare signal keeps most of its events.
    """
    most = min(max(_TRIMMED_COUNT, int(_TRIMMED_SHARE * len(values))), len(values) - 1)
    changes = jnp.sum((values[1:] != values[:-1]) & valid[1:, None], axis=0)
    trimmed = jnp.minimum(changes // 8, jnp.maximum(_TRIMMED_COUNT, (_TRIMMED_SHARE * changes).astype(jnp.int32)))
    trimmed = jnp.minimum(jnp.maximum(trimmed, 1), jnp.clip((valid.sum() - 1) // 2, 0, most))
    signed = jnp.where(valid, jnp.concatenate([-values.T, values.T]), -jnp.inf)
    ends = jnp.take_along_axis(jax.lax.top_k(signed, most + 1)[0], jnp.tile(trimmed, 2)[:, None], axis=1)
    low, high = jnp.where(valid.any(), ends, 0).reshape(2, -1)
    return -low, high


class RewardLimit(NamedTuple):
    """The size at which rewards are cut: a few times the largest size that has recurred.

    So a glitch is cut, while a rare prize or crash counts in full from its fifth time, and as the largest reward of all
    until then. While fewer than five windows have had any reward, the smallest of them stands for the usual size.
    """

    largest: Float[Array, " recurrences"]
    """The largest size in each of the windows that had the largest ones, in falling order."""

    @classmethod
    def around(cls, size: float) -> "RewardLimit":
        """The limit for rewards that are known to reach `size`, which is 0 if nothing is known."""
        return cls(np.full(RECURRENCES, size, np.float32))  # type: ignore[arg-type]

    def observe(self, reward: Float[Array, "time lane"], valid: Bool[Array, "time lane"]) -> "RewardLimit":
        sizes = jnp.pad(jnp.where(valid, jnp.abs(reward), 0), [(0, -len(reward) % _WINDOW), (0, 0)])
        by_window = sizes.reshape(-1, _WINDOW, sizes.shape[1]).max(axis=1).ravel()
        return RewardLimit(jax.lax.top_k(jnp.concatenate([self.largest, by_window]), RECURRENCES)[0])

    @property
    def usual(self) -> Scalar:
        smallest = jnp.min(jnp.where(self.largest > 0, self.largest, jnp.inf))
        return jnp.minimum(smallest, jnp.where(self.largest[-1] > 0, jnp.inf, _LARGEST_LONE_REWARD))

    @property
    def limit(self) -> Scalar:
        return _HEADROOM * self.usual

    def correction_since(self, earlier: "RewardLimit") -> Scalar:
        """Under 1 if a first reward, which had nothing to be compared with, has now turned out to be an outlier."""
        believed = jnp.minimum(earlier.largest[0], earlier.limit)
        return jnp.where(believed > self.limit, self.limit / believed, 1)
