"""From a network's outputs to a distribution, and from its samples to legal actions.

An action space has up to two heads: one for all its Box leaves, and one for all its discrete leaves.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray, ScalarLike

from upswing.core.errors import EnvError, SettingError
from upswing.core.spaces import Arrays, Layout, Leaf
from upswing.maths.distributions import Beta, Categorical, Gaussian, correlated_normal, normal_to_gumbel
from upswing.networks.encoder import one_hot

# Above the finite logit of an excluded option, which would otherwise win when raw inputs drive every output down.
_LEAST_LOGIT = -1e8
_FLAT_TANH = 2.0
# As a share of its bounds' size, a range that holds about a hundred float32 values.
_NARROWEST = 1e-5


class BoxHead:
    """The Box leaves. The env's action is `offset + scale·u`, clipped to its bounds, where u is the squashed sample."""

    def __init__(self, leaves: list[Leaf], family: str, rescale: bool) -> None:
        self.leaves, self.family = leaves, family
        self.dimensions = self.encoded_size = sum(leaf.size for leaf in leaves)
        self.outputs = self.dimensions * (2 if family == "beta" else 1)
        low, high = (np.concatenate([getattr(leaf, side) for leaf in leaves]) for side in ("low", "high"))
        whole = np.concatenate([np.full(leaf.size, leaf.is_integer) for leaf in leaves])
        limit = np.concatenate([np.full(leaf.size, leaf.unbounded_from) for leaf in leaves])
        has_low, has_high = low > -limit, high < limit
        low, high = np.maximum(low, -limit), np.minimum(high, limit)
        self.bounded = has_low & has_high
        if family == "beta" and not self.bounded.all():
            raise SettingError("distribution 'beta' needs finite bounds on every Box action. Use 'gaussian'.")
        self.low, self.high = _round_towards(low, high), _round_towards(high, low)
        # An integer range is widened by a half at each end, so that rounding gives every value an equal share.
        half_range = np.where(high > low, (high - low + whole) / 2, 1)
        # A range that is open at one end is not rescaled, but moves so that the first samples can reach it.
        centre = np.where(self.bounded, (low + high) / 2, np.clip(0, low, high))
        rescale = rescale or family != "gaussian"
        self.scale = np.where(self.bounded & rescale, half_range, 1).astype(np.float32)
        self.offset = np.where(rescale, centre, 0).astype(np.float32)

    def distribution(self, outputs: Array, log_std: Array, mask: Array | None) -> Gaussian | Beta:
        if self.family == "beta":
            concentration = 1 + jax.nn.softplus(outputs)
            return Beta(concentration[:, : self.dimensions], concentration[:, self.dimensions :])
        squashed = tuple(self.bounded.tolist()) if self.family == "squashed" else ()
        return Gaussian(outputs, log_std + jnp.zeros_like(outputs), squashed)

    def noise(
        self, key: PRNGKeyArray, shape: tuple[int, ...], antithetic: bool, correlation: ScalarLike | None
    ) -> Array:
        if self.family == "beta":
            return jax.random.bits(key, (*shape, 2), jnp.uint32)
        if correlation is not None:
            return correlated_normal(key, (*shape, self.dimensions), correlation)
        if not antithetic:
            return jax.random.normal(key, (*shape, self.dimensions), jnp.float32)
        half = jax.random.normal(key, ((shape[0] + 1) // 2, *shape[1:], self.dimensions), jnp.float32)
        return jnp.concatenate([half, -half])[: shape[0]]

    def encode(self, raw: Array) -> Array:
        """The action as a critic sees it: what the env got, in the policy's units."""
        return jnp.clip(
            self._squash(raw), (self.low - self.offset) / self.scale, (self.high - self.offset) / self.scale
        )

    def overshoot(self, distribution: Gaussian | Beta) -> Array:
        """The squared distance by which the mean lies where samples are all clipped, or squashed, to one action."""
        mean = distribution.mode()
        if self.family == "beta":
            return jnp.zeros_like(mean[:, 0])
        inside = self.encode(mean)
        if self.family == "squashed":
            inside = jnp.where(self.bounded, jnp.clip(mean, -_FLAT_TANH, _FLAT_TANH), inside)
        return jnp.sum(jnp.square(mean - inside), axis=1)

    def off_centre(self, distribution: Gaussian | Beta) -> Array:
        """Σ u²/σ over a Gaussian's bounded elements, in half ranges, for u from the range's middle to the mean.

        Both are taken before any tanh. A surrogate's gradient by u grows as 1/σ too, so the two stay in balance.
        """
        if isinstance(distribution, Beta):
            return jnp.zeros(())
        low, high = ((np.where(self.bounded, x, 0) - self.offset) / self.scale for x in (self.low, self.high))
        per_half_range = np.divide(2, high - low, where=high > low, out=np.zeros_like(low))
        weight = per_half_range * jax.lax.stop_gradient(jnp.exp(-distribution.log_std))
        return jnp.sum(weight * jnp.square(distribution.mean - (low + high) / 2), axis=1)

    def to_env(self, raw: Array) -> Arrays:
        return self.legal(self.offset + self.scale * self._squash(raw))

    def legal(self, flat: ArrayLike) -> Arrays:
        """Actions in the env's units, clipped to their bounds and rounded where they are integers."""
        arrays = _split(jnp.clip(flat, self.low, self.high), self.leaves)
        whole = [leaf.name for leaf in self.leaves if leaf.is_integer]
        return arrays | {name: jnp.round(arrays[name]).astype(jnp.int32) for name in whole}

    def _squash(self, raw: Array) -> Array:
        if self.family == "beta":
            return 2 * raw - 1
        return jnp.where(self.bounded, jnp.tanh(raw), raw) if self.family == "squashed" else raw


class ChoiceHead:
    """One categorical for each element of the discrete leaves, padded to the widest."""

    def __init__(self, leaves: list[Leaf]) -> None:
        self.leaves = leaves
        self.choices = tuple(count for leaf in leaves for count in leaf.choices)
        self.outputs = self.encoded_size = sum(self.choices)
        self.start = np.concatenate([leaf.low for leaf in leaves]).astype(np.int32)
        counts, options = np.array(self.choices)[:, None], np.arange(max(self.choices))
        self.real = options < counts
        self.source = np.where(self.real, np.cumsum(counts)[:, None] - counts + options, 0)

    def distribution(self, outputs: Array, log_std: Array, mask: Array | None) -> Categorical:
        allowed: np.ndarray | Array | None = None if self.real.all() else self.real
        if mask is not None:
            allowed = self.real & self._pad(mask)
        if allowed is not None:
            outputs = jnp.maximum(outputs, _LEAST_LOGIT)
        return Categorical.from_logits(self._pad(outputs), allowed)

    def noise(
        self, key: PRNGKeyArray, shape: tuple[int, ...], antithetic: bool, correlation: ScalarLike | None
    ) -> Array:
        if correlation is not None:
            return normal_to_gumbel(correlated_normal(key, (*shape, *self.real.shape), correlation))
        return jax.random.gumbel(key, (*shape, *self.real.shape), jnp.float32)

    def encode(self, raw: Array) -> Array:
        return one_hot(raw, self.choices)

    def to_env(self, raw: Array) -> Arrays:
        return _split(raw + self.start, self.leaves)

    def _pad(self, flat: Array) -> Array:
        if not self.real.all():
            flat = jnp.take(flat, self.source.reshape(-1), axis=1, mode="clip")
        return flat.reshape(-1, *self.real.shape)


Head = BoxHead | ChoiceHead


@functools.cache
def heads_of(layout: Layout, family: str, rescale: bool) -> tuple[Head, ...]:
    boxes = [leaf for leaf in layout.leaves if not leaf.discrete]
    discrete = [leaf for leaf in layout.leaves if leaf.discrete]
    heads: list[Head] = [BoxHead(boxes, family, rescale)] if boxes else []
    return (*heads, ChoiceHead(discrete)) if discrete else tuple(heads)


def require_resolution(actions: Layout) -> None:
    """Refuse a float64 range in which float32 has so few values that the policy could hardly choose."""
    for leaf in actions.leaves:
        for low, high in zip(leaf.low, leaf.high, strict=True) if leaf.dtype == "float64" else ():
            if 0 < high - low < _NARROWEST * max(abs(low), abs(high)):
                raise EnvError(
                    f"The action '{leaf.name}' runs from {low!r} to {high!r}, which is too narrow for 32-bit numbers "
                    "to follow. Move the range to zero, and apply the offset inside the env."
                )


def _split(flat: Array, leaves: list[Leaf]) -> Arrays:
    ends = np.cumsum([leaf.size for leaf in leaves]).tolist()
    return {
        leaf.name: flat[:, end - leaf.size : end].reshape(-1, *leaf.shape)
        for leaf, end in zip(leaves, ends, strict=True)
    }


def _round_towards(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A float64 bound as the nearest float32 that is still inside the range."""
    rounded = bound.astype(np.float32)
    outside = (rounded - bound) * (other - bound) < 0
    return np.where(outside, np.nextafter(rounded, other.astype(np.float32)), rounded)
