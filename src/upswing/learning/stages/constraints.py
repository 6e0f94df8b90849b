"""The stage that turns a constrained problem into a penalised one, by taking weighted costs off the reward."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from upswing.core.rollout import CostPrices, Rollout
from upswing.core.stored import stored
from upswing.envs.costs import Costs
from upswing.learning.stages import Context, Proceed
from upswing.maths.returns import RewardScaler
from upswing.maths.statistics import Moments
from upswing.networks.agent import taken_back
from upswing.networks.history import History

# The statistics follow about this many steps, and sum over about as many as GAE does with the usual γ and λ.
_MEMORY, _TRACE = 10_000, 0.94


@stored("multipliers", "signs")
class Penalties(NamedTuple):
    """What `training/steering.py` gives the stage for one update. Each array has an entry for each constraint."""

    multipliers: PyTree
    """ν, the reward that a unit of cost is worth."""
    signs: PyTree


@stored("penalties", "steps", "advantages", "least", "spread", "is_first")
class CostStatistics(eqx.Module):
    """The stage's state. `steps` and `advantages` are of the reward first, and then of each cost."""

    penalties: Penalties
    steps: Moments
    advantages: RewardScaler
    """Of the advantages that a constant value function would give."""
    least: Float[Array, " k"]
    """The most favourable cost that any step has had, times its sign."""
    spread: Float[Array, " k"]
    """The largest deviation that a step's cost has had."""
    is_first: Bool[Array, " lane"]
    """Whether each lane's next step begins an episode."""
    costs: Costs = eqx.field(static=True)

    @classmethod
    def create(cls, costs: Costs, lanes: int) -> "CostStatistics":
        zeros: PyTree = np.zeros(len(costs.quantities), np.float32)
        advantages = jax.tree.map(lambda array: np.stack([array] * (1 + len(zeros))), RewardScaler.empty(lanes))
        statistics = Moments.empty(1 + len(zeros)), advantages, zeros + np.inf, zeros
        return cls(Penalties(zeros, zeros), *statistics, np.ones(lanes, bool), costs)  # type: ignore[arg-type]

    @property
    def deviations(self) -> PyTree:
        """σ of the reward's advantage, and then of each cost's."""
        return self.advantages.moments.variance[:, 0] ** 0.5

    @property
    def is_sum(self) -> Bool[np.ndarray, " k"]:
        return np.array([quantity.is_per_episode for quantity in self.costs.quantities])

    def step_costs(self, rollout: Rollout, history: History) -> Float[Array, "time lane k"]:
        change = None
        if self.costs.reads_actions:
            is_first = jnp.concatenate([self.is_first[None], (rollout.done | ~rollout.valid)[:-1]])
            action, previous = (history.previous_action(x) for x in (rollout.final_observation, rollout.observation))
            change = jnp.where(is_first, 0, self.costs.action_change(action, previous))
        return self.costs.of_steps(rollout.signals, rollout.terminated, change)

    def observe(self, rollout: Rollout, costs: Array, gamma: float) -> "CostStatistics":
        valid = rollout.valid
        assert rollout.reward_scale is not None
        both = jnp.concatenate([(rollout.reward * rollout.reward_scale)[..., None], costs], axis=-1)
        steps = _forgetting(self.steps).merge(both.reshape(valid.size, -1), rollout.valid_rows)
        # A termination loses the constant value of the reward and of each sum. Other costs are centred, so have none.
        ending = jnp.sum(rollout.terminated & valid) / jnp.maximum(valid.sum(), 1)
        value = steps.mean * np.r_[True, self.is_sum] / jnp.maximum(1 - gamma * (1 - ending), 1e-3)
        lost = (rollout.terminated[..., None] - ending) * gamma * value
        observe = jax.vmap(lambda own, errors: own.observe(errors, rollout.done, valid, _TRACE)[0], (0, 2))
        advantages = self.advantages._replace(moments=_forgetting(self.advantages.moments))
        least = jnp.where(valid[..., None], costs, jnp.inf).min(axis=(0, 1))
        return dataclasses.replace(
            self,
            steps=steps,
            advantages=observe(advantages, both - steps.mean - lost),
            least=jnp.minimum(self.least, least),
            spread=jnp.maximum(self.spread, jnp.sqrt(steps.variance[1:])),
            is_first=(rollout.done | ~valid)[-1],
        )


def penalise_costs(state: CostStatistics, context: Context, proceed: Proceed) -> tuple[CostStatistics, Context]:
    """Gives the algorithm the reward r − Σ νₖ·cₖ, scaled down to the size that r alone would have.

    The cost of a mean or a share is measured from the policy's recent mean. Otherwise every step of a policy that is
    over its bound would be a loss, and it would learn to trip.
    """
    rollout, (multipliers, signs) = context.rollout, state.penalties
    assert rollout.reward_scale is not None
    raw = state.step_costs(rollout, context.agent.policy.history)
    costs = jnp.where(rollout.valid[..., None], signs * raw, 0)
    state = state.observe(rollout, costs, context.algorithm.gamma)
    # Each cost's part in the advantage, where the reward's is 1.
    shares = multipliers * state.deviations[1:] / jnp.maximum(state.deviations[0], 0.03 * rollout.reward_scale)
    scale = rollout.reward_scale * (growth := 1 + shares.sum())
    prices = CostPrices(multipliers / scale, jnp.where(state.is_sum, 0, state.steps.mean[1:]))
    rollout = rollout._replace(reward_scale=scale, costs=costs, cost_prices=prices)
    rollout = rollout._replace(reward=rollout.reward / growth - rollout.penalty(prices))
    rollout = rollout._replace(bonus=None if rollout.bonus is None else rollout.bonus / growth)
    here = Moments.empty(len(shares)).merge(raw.reshape(rollout.valid.size, -1), rollout.valid_rows)
    metrics = dict(context.metrics)
    for quantity, mean, multiplier in zip(state.costs.quantities, here.mean, multipliers, strict=True):
        metrics[f"training_constraint/{quantity}"] = mean
        # Of a lower and an upper bound on one quantity, only one presses at a time.
        metrics[f"multiplier/{quantity}"] = metrics.get(f"multiplier/{quantity}", 0) + multiplier
    done = proceed(context._replace(rollout=rollout, metrics=metrics))
    if context.algorithm.reuse.stored:
        return state, done
    is_absent = (here.variance == 0) & (state.spread > 0)
    # Standardised advantages make every update equally long. A rollout with no event of a cost would then undo all that
    # one with an event has taught, however large the multiplier. So that cost's share of the update is taken back.
    return state, done._replace(agent=taken_back(context.agent, done.agent, shares @ is_absent / growth))


def _forgetting(moments: Moments) -> Moments:
    return moments._replace(seen=jnp.minimum(moments.seen, _MEMORY))
