"""What the three forms of PPO share: the surrogate loss, the rules that follow the KL, and the phases."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Scalar, ScalarLike

from upswing.algorithms.algorithm import Metrics
from upswing.algorithms.parts.batch import Samples
from upswing.algorithms.parts.pace import next_actor_pace
from upswing.algorithms.parts.phase import Phase, RateFactors
from upswing.algorithms.parts.terms import Loss, Term, mean_kl
from upswing.maths.surrogates import band_factor, clipped_surrogate, kl_penalised_surrogate, plain_surrogate
from upswing.networks.agent import Agent
from upswing.settings.algorithms import SURROGATE_ARGUMENTS, ProximalSettings
from upswing.settings.fields import load_code

_SURROGATES: dict[str, Callable[..., Array]] = {
    "clip": clipped_surrogate,
    "kl-adaptive": kl_penalised_surrogate,
    "kl-fixed": kl_penalised_surrogate,
    "none": plain_surrogate,
}
_KL_WEIGHT_BOUND = 2.0**20
# Advantages are standardised, so one weight suits every env. It leaves a shortfall of a few hundredths of a nat.
_ENTROPY_SHORTFALL_WEIGHT = 5.0


def surrogate_loss(
    settings: ProximalSettings, agent: Agent, samples: Samples, advantage: Array
) -> tuple[Scalar, Metrics]:
    """−E[surrogate + entropy bonus], plus the square of any shortfall from the target entropy."""
    new = agent.distribution(samples.inputs)
    ratio = samples.ratio(new)
    surrogate = load_code("surrogate", settings.surrogate, _SURROGATES) or _SURROGATES[str(settings.surrogate)]
    wanted = inspect.signature(surrogate).parameters
    kl = samples.old.kl(new) if "kl" in wanted else None
    offered = zip(SURROGATE_ARGUMENTS, (ratio, advantage, kl, settings.clip_range, settings.kl_weight), strict=True)
    objective = surrogate(**{name: value for name, value in offered if name in wanted})
    metrics: Metrics = {
        "policy_loss": -samples.mean(objective),
        "clip_fraction": samples.mean(jnp.abs(ratio - 1) > settings.clip_range),
    }
    if "kl_weight" in wanted:
        metrics["kl_weight"] = settings.kl_weight
    loss = -samples.mean(objective + settings.entropy_weight * new.entropy())
    if settings.target_entropy is not None:
        shortfall = jnp.maximum(samples.weight @ new.entropy_shortfall(settings.target_entropy), 0)
        loss += _ENTROPY_SHORTFALL_WEIGHT * jnp.sum(jnp.square(shortfall))
    return loss, metrics


def adapt_to_kl(settings: ProximalSettings, metrics: Metrics) -> dict[str, Scalar]:
    """The next update's value of each adaptive setting that follows the KL."""
    rules = {"kl_weight": _next_kl_weight, "actor_pace": next_actor_pace}
    return {name: rule(settings, metrics["kl"]) for name, rule in rules.items() if name in settings.adaptive}


def _next_kl_weight(settings: ProximalSettings, kl: ScalarLike) -> Scalar:
    """Double β after an update whose KL was well over its target, and halve it if well under."""
    weight = settings.kl_weight * band_factor(kl, settings.adaptive_kl_target)
    # An actor that is held still has no KL, whatever β is.
    weight = jnp.where(settings.learning_rate > 0, weight, settings.kl_weight)
    return jnp.clip(weight, 1 / _KL_WEIGHT_BOUND, _KL_WEIGHT_BOUND)


def proximal_phases(
    settings: ProximalSettings, loss: Loss, critic_term: Term, rate_factors: RateFactors | None = None
) -> dict[str, Phase]:
    """Any `critic_epochs` on the critic's term alone, and then the whole loss until the KL passes any `target_kl`."""
    rates = {} if settings.critic_learning_rate is None else {"critic": settings.critic_learning_rate}
    rates["actor"], limit = settings.actor_pace * settings.learning_rate, settings.target_kl
    stop = None if limit is None else lambda agent, batch: mean_kl(agent, batch) > limit
    main = Phase(loss, learning_rates=rates, rate_factors=rate_factors, stop=stop)
    if not settings.critic_epochs:
        return {"main": main}
    alone = Phase(
        lambda agent, batch: (critic_term(agent, batch), {}),
        trains=("critic",),
        epochs=settings.critic_epochs,
        learning_rates=rates,
        rate_factors=rate_factors,
    )
    return {"critic": alone, "main": main}
