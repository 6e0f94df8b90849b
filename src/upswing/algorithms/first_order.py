"""A first-order algorithm is a `prepare`, a `loss` and an optional `adapt`, handed to the shared loop."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Scalar, ScalarLike

from upswing.algorithms.base import Algorithm, Metrics
from upswing.algorithms.batch import Batch, critic_loss, diagnostics, make_batch
from upswing.algorithms.descent import ACTOR, BOTH, CRITIC, Rate, descend
from upswing.core.errors import SettingError
from upswing.core.rollout import Rollout
from upswing.maths.adam import AdamState
from upswing.networks.agent import Agent
from upswing.settings.schedule import Schedule


class FirstOrderState(NamedTuple):
    optimiser: AdamState
    adapted: dict[str, Scalar]
    critic_optimiser: AdamState | None = None


@dataclass(frozen=True)
class FirstOrder(Algorithm):
    """Minimises one loss over the actor and the critic together."""

    @property
    def adaptive(self) -> tuple[str, ...]:
        """The float settings that `adapt` changes. Each starts at the user's value, and is logged."""
        return ()

    def validate(self) -> None:
        for name in self.adaptive:
            if isinstance(getattr(self, name), Schedule):
                raise SettingError(f"{name} is adapted by a rule, so it takes a first value and not a schedule.")

    def prepare(self, agent: Agent, rollout: Rollout, key: PRNGKeyArray) -> Batch:
        return make_batch(self, agent, rollout, key)

    @abc.abstractmethod
    def loss(self, agent: Agent, batch: Batch) -> tuple[Scalar, Metrics]:
        """The number to minimise on a minibatch, and metrics. Those are logged for the whole batch, afterwards."""

    def adapt(self, agent: Agent, batch: Batch, metrics: Metrics, key: PRNGKeyArray) -> dict[str, Scalar]:
        """The next update's value of each setting named in `adaptive`."""
        return {}

    def stopping_rule(self, batch: Batch) -> Callable[[Agent], Array] | None:
        """A test that ends the update early, made after each epoch."""
        return None

    def learning_rates(self, agent: Agent, batch: Batch) -> tuple[ScalarLike, ScalarLike] | None:
        """The actor's and the critic's on this minibatch, if they are not both `learning_rate`."""
        return None

    @property
    def pauses(self) -> bool:
        """Whether `learning_rates` may give 0 for a while, during which Adam should then forget nothing."""
        return False

    @property
    def critic_passes(self) -> int:
        """Epochs on `critic_loss` alone, before the joint ones."""
        return 0

    def critic_loss(self, agent: Agent, batch: Batch) -> Scalar:
        return critic_loss(agent, batch)

    def init(self, agent: Agent, example: Rollout) -> FirstOrderState:
        adapted = {name: jnp.float32(getattr(self, name)) for name in self.adaptive}
        alone = CRITIC.start(agent, self.pauses) if self.critic_passes else None
        return FirstOrderState(BOTH.start(agent, self.pauses), adapted, alone)

    def update(
        self, agent: Agent, state: FirstOrderState, rollout: Rollout, key: PRNGKeyArray
    ) -> tuple[Agent, FirstOrderState, Metrics]:
        prepare_key, *keys = jax.random.split(key, 3)
        batch = self.with_values(state.adapted).prepare(agent, rollout, prepare_key)
        return self.fit(agent, state, batch, batch, *keys)

    def fit(
        self,
        agent: Agent,
        state: FirstOrderState,
        batch: Batch,
        measured: Batch,
        descent_key: PRNGKeyArray,
        adapt_key: PRNGKeyArray,
    ) -> tuple[Agent, FirstOrderState, Metrics]:
        """Learn from `batch`. The metrics, the stopping rule and `adapt` look at `measured`."""
        now, critic_optimiser = self.with_values(state.adapted), state.critic_optimiser
        if critic_optimiser is not None:
            alone, key = now.with_values({"epochs": now.critic_passes}), jax.random.fold_in(descent_key, 2**30)
            rate = now._rate(agent, batch, actor_size=0)
            agent, critic_optimiser, _ = descend(
                alone, CRITIC, now.critic_loss, agent, critic_optimiser, batch, key, rate=rate
            )

        def loss(agent: Agent, minibatch: Batch) -> Scalar:
            return now.loss(agent, minibatch)[0]

        stop, rate = now.stopping_rule(measured), now._rate(agent, batch, ACTOR.flatten(agent)[0].size)
        agent, optimiser, steps = descend(now, BOTH, loss, agent, state.optimiser, batch, descent_key, stop, rate)
        metrics = {**now.loss(agent, measured)[1], **diagnostics(agent, measured)}
        metrics |= {"gradient_steps": steps, **state.adapted}
        adapted = now.adapt(agent, measured, metrics, adapt_key)
        return agent, FirstOrderState(optimiser, adapted, critic_optimiser), metrics

    def _rate(self, agent: Agent, batch: Batch, actor_size: int) -> Rate | None:
        """`learning_rates` for a vector in which the critic's parameters follow `actor_size` of the actor's."""
        if self.learning_rates(agent, batch) is None:
            return None
        is_actor = jnp.arange(actor_size + CRITIC.flatten(agent)[0].size) < actor_size
        return lambda agent, minibatch: jnp.where(is_actor, *self.learning_rates(agent, minibatch) or (0, 0))
