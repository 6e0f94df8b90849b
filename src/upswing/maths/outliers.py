"""Telling an absurd reading from a real one, so that it cannot set the scale of all the others."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from upswing.core.stored import stored

Features = Float[Array, " d"]
Readings = Float[Array, "n d"]

# Differences of two such numbers are still finite in float32.
LARGEST = 1e37
# A reading is an outlier this many widths outside its usual range. For a normal feature that is about 20 deviations.
_OUTLIER_WIDTHS = 5.0
# Outliers within this factor of each other are alike. No spike is believed beyond this many widths.
_ALIKE, _FARTHEST_SPIKE = 5.0, 200.0
# Outliers are the feature's new range once there are this many among about this many of the latest readings.
_PERSISTENT, _REMEMBERED = 500, 10_000
# A feature that has never varied is a rare signal if it has events at this many steps of one rollout.
_EVENTS = 3


class UsualRange(NamedTuple):
    """Where each feature's readings mostly lie."""

    low: Features
    high: Features

    @classmethod
    def of(cls, values: Readings, valid: Bool[Array, " n"]) -> "UsualRange":
        """From the quartiles, and as wide as two deviations each way of a normal feature."""
        ordered = jnp.sort(jnp.where(valid[:, None], values, LARGEST), axis=0)
        lower, middle, upper = (ordered[quarter * valid.sum() // 4] * valid.any() for quarter in (1, 2, 3))
        return cls(middle - 1.5 * (upper - lower), middle + 1.5 * (upper - lower))

    @property
    def width(self) -> Features:
        return self.high - self.low

    def excess(self, values: Readings) -> Readings:
        """How far each outlier lies above the range, or minus how far below. It is 0 for any other value."""
        excess = values - jnp.clip(values, self.low, self.high)
        return jnp.where(jnp.abs(excess) > _OUTLIER_WIDTHS * self.width, excess, 0)

    def absurdity(self, values: Readings) -> Readings:
        """An outlier's distance in widths. A feature that has never varied is judged by its size, if it has one."""
        unit = jnp.where(self.width > 0, self.width, jnp.abs(self.high))
        return jnp.where(unit > 0, jnp.abs(self.excess(values)) / unit, 0)

    def without_outliers(self, values: Readings, believed: Features | float = 0) -> Readings:
        """The values, with each outlier that is farther out than `believed` moved to the range's nearer end."""
        return jnp.where(jnp.abs(self.excess(values)) > believed, jnp.clip(values, self.low, self.high), values)


@stored("latest", "doubted")
class OutlierHistory(NamedTuple):
    """What is remembered of each feature's outliers, to decide whether the next ones are real."""

    latest: Features
    """The excess of the farthest one in the latest rollout that had any."""
    doubted: Features
    """How many there have been lately that were not believed."""

    @classmethod
    def empty(cls, size: int) -> "OutlierHistory":
        return cls(np.zeros(size, np.float32), np.zeros(size, np.float32))  # type: ignore[arg-type]

    def judge(
        self, usual: UsualRange, values: Float[Array, "time lane d"], valid: Bool[Array, "time lane"]
    ) -> tuple["OutlierHistory", Features]:
        """The history after a rollout, and how far out that rollout's readings are believed.

        Outliers are real if they persist, if they are a still feature's events, or if they are spikes. Spikes recur at
        one order of size and differ, where a sensor's error code is the same each time.
        """
        excess = jnp.where(valid[..., None], usual.excess(values), 0)
        is_outlier, has_never_varied = excess != 0, usual.width == 0
        # A stuck reading counts once, so that it cannot outvote the real ones.
        is_new = is_outlier & jnp.concatenate([jnp.ones_like(is_outlier[:1]), values[1:] != values[:-1]])
        log_sizes = jnp.log(jnp.where(is_new, jnp.abs(excess), 1))
        typical = jnp.exp(log_sizes.sum(axis=(0, 1)) / jnp.maximum(is_new.sum(axis=(0, 1)), 1))

        above, below = excess.max(axis=(0, 1)), excess.min(axis=(0, 1))
        farthest = jnp.where(above >= -below, above, below)
        size, earlier = jnp.abs(farthest), jnp.abs(self.latest)
        unit = jnp.where(has_never_varied, jnp.where(usual.high == 0, jnp.inf, jnp.abs(usual.high)), usual.width)
        are_events = has_never_varied & (is_new.any(axis=1).sum(axis=0) >= _EVENTS) & (typical < _FARTHEST_SPIKE * unit)
        are_spikes = (size <= _ALIKE * earlier) & (earlier <= _ALIKE * size) & (size < _FARTHEST_SPIKE * unit)
        are_spikes &= has_never_varied | (jnp.abs(farthest - self.latest) > usual.width)
        believed = jnp.maximum(jnp.where(are_events, _ALIKE * typical, 0), jnp.where(are_spikes, size, 0))

        doubted = self.doubted * jnp.exp(-valid.sum().astype(jnp.float32) / _REMEMBERED)
        doubted += (jnp.abs(excess) > believed).sum(axis=(0, 1))
        persists = doubted > _PERSISTENT
        history = OutlierHistory(jnp.where(size > 0, farthest, self.latest), jnp.where(persists, 0, doubted))
        return history, jnp.where(persists, jnp.maximum(believed, _ALIKE * typical), believed)


def compress(values: Array, low: float, high: float, slope: Scalar) -> Array:
    """The values as they are from `low` to `high`, and compressed beyond, where the slope starts at `slope`.

    An excess e counts as 4h·(1 − (1 + e/h)^(−1/4)) for h = `high`. That rises like a logarithm at first, and then
    levels off, so that even 1e37 is no shock to a network.
    """
    inside = jnp.clip(values, low, high)
    excess = jnp.clip(values - inside, -LARGEST, LARGEST)
    return inside + slope * jnp.sign(excess) * 4 * high * (1 - jax.lax.rsqrt(jnp.sqrt(1 + jnp.abs(excess) / high)))
