"""The rollout: the one form in which experience passes from a collector to an algorithm."""

from typing import NamedTuple

from jaxtyping import Array, ArrayLike, Float, PyTree, Scalar

from upswing.core.spaces import Arrays
from upswing.core.stored import stored


class CostPrices(NamedTuple):
    """How the constraints' costs are taken off a reward. Each counts from its centre, times its weight."""

    weights: Float[Array, " k"]
    centres: Float[Array, " k"]


@stored("observation", "action", "distribution", "reward", "terminated", "truncated", "final_observation", "valid",
        "reward_scale", "bonus", "usual_reward", "costs")  # fmt: skip
class Rollout(NamedTuple):
    """Arrays whose first two axes are [time, lane]. A lane is one agent in one copy of the env.

    A host collector gives NumPy arrays, which are JAX arrays by the time that an algorithm gets them.
    """

    observation: Arrays
    """Not normalised, with any earlier frames, the action mask and the memory before the step.

    An algorithm gets it as float32, less any large offset."""
    action: tuple[Array, ...]
    """The raw sample of each part of the distribution, before squashing, rescaling and clipping."""
    distribution: PyTree
    """The `Joint` distribution that the action was drawn from."""
    reward: Array
    terminated: Array
    truncated: Array
    final_observation: Arrays
    """What the action led to. At an episode's end it is the last observation, not the next episode's first."""
    valid: PyTree
    """False on padding, such as the steps of an absent agent. Padding enters no loss, statistic or step count."""
    reward_scale: Scalar | None = None
    """What `reward` has been divided by. The stages set this and the fields below."""
    bonus: Array | None = None
    """The novelty bonus, which is not in the env's units. `reward` includes it, times `novelty_weight`."""
    usual_reward: Scalar | None = None
    """The largest size of reward that has recurred, in the env's units."""
    signals: PyTree = None
    """In a run with constraints, the `info` fields that they read, along a last axis. The collector sets it."""
    costs: Array | None = None
    """Each constraint's cost along a last axis, in the env's units, with the sign that makes less better."""
    cost_prices: CostPrices | None = None
    """`reward` is less `penalty(cost_prices)`."""

    def penalty(self, prices: CostPrices | None) -> ArrayLike:
        """What each step pays for its costs."""
        return 0 if prices is None or self.costs is None else (self.costs - prices.centres) @ prices.weights

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated

    @property
    def valid_rows(self) -> Float[Array, " n"]:
        """`valid` as one axis of ones and zeros."""
        return self.valid.ravel().astype("float32")
