"""Per-sample policy objectives, to be maximised, and the rule that adapts a penalty's weight."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar, ScalarLike

PerSample = Float[Array, " n"]


def probability_ratio(log_prob: PerSample, old_log_prob: PerSample) -> PerSample:
    """Capped at e²⁰, so that it cannot overflow."""
    log_ratio = log_prob - old_log_prob
    return jnp.exp(jnp.where(log_ratio < 20, log_ratio, 20))


def plain_surrogate(ratio: PerSample, advantage: PerSample) -> PerSample:
    """r·A, with nothing to hold the policy near the old one."""
    return ratio * advantage


def clipped_surrogate(ratio: PerSample, advantage: PerSample, clip_range: ScalarLike) -> PerSample:
    """min(r·A, clip(r, 1−ε, 1+ε)·A) (Schulman et al. 2017, eq. 7)."""
    # One comparison with the bound on the advantage's side is the same function, with a cheaper gradient.
    bound = advantage + clip_range * jnp.abs(advantage)
    return jnp.where(ratio * advantage <= bound, ratio * advantage, bound)


def kl_penalised_surrogate(ratio: PerSample, advantage: PerSample, kl: PerSample, kl_weight: ScalarLike) -> PerSample:
    """r·A − β·KL(old‖new) (Schulman et al. 2017, eq. 8)."""
    return ratio * advantage - kl_weight * kl


def band_factor(measured: ScalarLike, target: ScalarLike) -> Scalar:
    """2 where `measured` is over 1.5·target, ½ where it is under target/1.5, and 1 between."""
    return jnp.where(jnp.greater(measured, 1.5 * target), 2.0, jnp.where(jnp.less(1.5 * measured, target), 0.5, 1.0))
