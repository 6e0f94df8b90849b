"""Returns, and the reward scale that is derived from them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Scalar, ScalarLike

from upswing.core.stored import stored
from upswing.maths.statistics import Moments


def lambda_returns(
    reward: Float[Array, "time lane"],
    next_value: Float[Array, "time lane"],
    terminated: Bool[Array, "time lane"],
    truncated: Bool[Array, "time lane"],
    gamma: ScalarLike,
    gae_lambda: ScalarLike,
) -> Float[Array, "time lane"]:
    """Gₜ = rₜ + γ·((1 − λ)·V(s′ₜ) + λ·Gₜ₊₁), so that Gₜ − V(sₜ) is the GAE advantage (Schulman et al. 2016).

    Either flag cuts the trace, as does the rollout's end. Only termination drops the bootstrap.
    """
    bootstrap = jnp.where(terminated, 0, next_value)
    trace = jnp.where(terminated | truncated, 0, gae_lambda).astype(reward.dtype).at[-1].set(0)
    known = reward + gamma * (1 - trace) * bootstrap
    return _accumulate(known, gamma * trace, jnp.zeros_like(reward[0]), reverse=True)


def monte_carlo_returns(
    reward: Float[Array, "time lane"], done: Bool[Array, "time lane"], gamma: ScalarLike
) -> Float[Array, "time lane"]:
    """Gₜ = rₜ + γ·Gₜ₊₁ up to the end of the episode or the rollout, with no bootstrap."""
    return _accumulate(reward, gamma * ~done, jnp.zeros_like(reward[0]), reverse=True)


@stored("moments", "discounted")
class RewardScaler(NamedTuple):
    """Running moments of Rₜ = γ·Rₜ₋₁ + rₜ, which restarts with each episode."""

    moments: Moments
    discounted: Float[Array, " lane"]

    @classmethod
    def empty(cls, lanes: int) -> "RewardScaler":
        return cls(Moments.empty(1), np.zeros(lanes, np.float32))  # type: ignore[arg-type]

    def observe(
        self,
        reward: Float[Array, "time lane"],
        done: Bool[Array, "time lane"],
        valid: Bool[Array, "time lane"],
        gamma: ScalarLike,
    ) -> tuple["RewardScaler", Scalar]:
        """The scaler after a rollout, and the scale that this rollout alone would give."""
        continues = jnp.concatenate([jnp.ones_like(done[:1]), ~done[:-1]])
        discounted = _accumulate(jnp.where(valid, reward, 0), gamma * continues, self.discounted, reverse=False)
        values, weight = discounted.reshape(-1, 1), valid.reshape(-1).astype(reward.dtype)
        scaler = RewardScaler(self.moments.merge(values, weight), jnp.where(done[-1], 0, discounted[-1]))
        return scaler, _scale(Moments.empty(1).merge(values, weight), scaler.scale)

    def rescaled(self, factor: ScalarLike) -> "RewardScaler":
        """As if every reward so far had been `factor` times as large."""
        seen, mean, variance = self.moments
        return RewardScaler(Moments(seen, mean * factor, variance * factor * factor), self.discounted * factor)

    @property
    def scale(self) -> Scalar:
        return _scale(self.moments, 1)

    def shrinkage_since(self, earlier: "RewardScaler") -> Scalar:
        """The earlier scale over this one, at most 1. Before the first reward there was no scale to compare."""
        return jnp.minimum(_scale(earlier.moments, self.scale) / self.scale, 1)


def _scale(moments: Moments, if_all_zero: ScalarLike) -> Scalar:
    """R's deviation. A tenth of its mean is the floor, so a nearly constant return is not blown up."""
    scale = jnp.maximum(jnp.sqrt(moments.variance[0]), 0.1 * jnp.abs(moments.mean[0]))
    return jnp.where(scale > 0, scale, if_all_zero)


def _accumulate(term: Array, carry_over: ArrayLike, first: Array, reverse: bool) -> Array:
    """xₜ = termₜ + carry_overₜ · (the x before it), along the first axis."""

    def step(previous: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        current = row[0] + row[1] * previous
        return current, current

    return jax.lax.scan(step, first, (term, jnp.asarray(carry_over, term.dtype)), reverse=reverse)[1]
