"""What PPO and Penalty PPO share: the choice of surrogate, the entropy terms, β's rule and KL early stopping."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar, ScalarLike

from upswing.algorithms.base import Metrics
from upswing.algorithms.batch import Batch, mean_kl
from upswing.algorithms.choices import Choices
from upswing.algorithms.first_order import FirstOrder
from upswing.core import references
from upswing.core.errors import SettingError, nearest
from upswing.maths.surrogates import band_factor, clipped_surrogate, kl_penalised_surrogate, plain_surrogate
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.algorithms import ProximalSettings

SURROGATES: dict[str, Callable[..., Array]] = {
    "clip": clipped_surrogate,
    "kl-adaptive": kl_penalised_surrogate,
    "kl-fixed": kl_penalised_surrogate,
    "none": plain_surrogate,
}
_ARGUMENTS = ("ratio", "advantage", "kl", "clip_range", "kl_weight")
_KL_WEIGHT_BOUND = 2.0**20
# Advantages are standardised, so one stiffness suits every env. It leaves a shortfall of a few hundredths of a nat.
_ENTROPY_STIFFNESS = 5.0


@dataclass(frozen=True)
class Proximal(ProximalSettings, FirstOrder):
    @property
    def critic_design(self) -> CriticDesign:
        return CriticDesign(shared_trunk=self.shared_trunk)

    @property
    def adaptive(self) -> tuple[str, ...]:
        return ("kl_weight",) if self.surrogate == "kl-adaptive" else ()

    @property
    def critic_passes(self) -> int:
        return self.critic_epochs

    def learning_rates(self, agent: Agent, batch: Batch) -> tuple[ScalarLike, ScalarLike] | None:
        return None if self.critic_learning_rate is None else (self.learning_rate, self.critic_learning_rate)

    def validate(self) -> None:
        super().validate()
        for name in inspect.signature(self._surrogate()).parameters:
            if name not in _ARGUMENTS:
                offered = ", ".join(_ARGUMENTS)
                raise SettingError(f"A surrogate takes any of {offered}, but not '{name}'. {nearest(name, _ARGUMENTS)}")

    def actor_loss(self, agent: Agent, batch: Batch | Choices, advantage: Array) -> tuple[Scalar, Metrics]:
        """Minus the surrogate and the entropy bonus, plus the square of any shortfall from the target entropy."""
        new = agent.distribution(batch.inputs)
        ratio, surrogate = batch.ratio(new), self._surrogate()
        wanted = inspect.signature(surrogate).parameters
        kl = batch.old.kl(new) if "kl" in wanted else None
        offered = dict(zip(_ARGUMENTS, (ratio, advantage, kl, self.clip_range, self.kl_weight), strict=True))
        objective = surrogate(**{name: offered[name] for name in wanted})
        metrics: Metrics = {
            "policy_loss": -batch.mean(objective),
            "clip_fraction": batch.mean(jnp.abs(ratio - 1) > self.clip_range),
        }
        if "kl_weight" in wanted:
            metrics["kl_weight"] = self.kl_weight
        loss = -batch.mean(objective + self.entropy_weight * new.entropy())
        if self.target_entropy is not None:
            shortfall = jnp.maximum(batch.share @ new.entropy_shortfall(self.target_entropy), 0)
            loss += _ENTROPY_STIFFNESS * jnp.sum(jnp.square(shortfall))
        return loss, metrics

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        if self.surrogate != "kl-adaptive":
            return {}
        weight = self.kl_weight * band_factor(metrics["kl"], self.adaptive_kl_target)
        return {"kl_weight": jnp.clip(weight, 1 / _KL_WEIGHT_BOUND, _KL_WEIGHT_BOUND)}

    def stopping_rule(self, batch: Batch) -> Callable[[Agent], Array] | None:
        limit = self.target_kl
        return None if limit is None else lambda agent: mean_kl(agent, batch) > limit

    def _surrogate(self) -> Callable[..., Array]:
        if not isinstance(self.surrogate, str) or references.is_reference(self.surrogate):
            return references.load(self.surrogate)
        if self.surrogate not in SURROGATES:
            raise SettingError(
                f"surrogate cannot be '{self.surrogate}': it is one of {', '.join(SURROGATES)}, or file.py:function. "
                + nearest(self.surrogate, SURROGATES)
            )
        return SURROGATES[self.surrogate]
