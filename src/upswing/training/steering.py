"""Adapting each constraint's multiplier, by a PI rule on the cost of the deterministic policy.

The policy that trains explores, and its noise has costs that the delivered policy will not have, or hides some that
it will. So the deterministic policy plays a few episodes of its own, a *spot check*, about a hundred times in a run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from upswing.analysis.bounds import Totals, most_episodes
from upswing.core.evaluation import Evaluation
from upswing.core.stored import stored
from upswing.learning.stages.constraints import CostStatistics, Penalties
from upswing.settings.constraints import Constraint

_CHECKS = 100
_CHECK_STEPS, _MOST_CHECK_EPISODES = 4000, 200
# Each of these is a multiple of the multiplier at which a cost's advantage is as large as the reward's.
_FIRST, _LEAST, _MOST = 0.5, 0.003, 30
_INTEGRAL_GAIN, _PROPORTIONAL_GAIN = 0.25, 1.0
_MARGIN, _MARGIN_IN_ERRORS, _MOST_MARGIN = 0.01, 3.5, 0.6
# A spot check whose variance is above the first is believed only in part, but at least by the second.
_TRUSTED_VARIANCE, _LEAST_TRUST = 0.18, 0.15


@stored("multipliers", "integral", "error", "margin", "variance", "length", "step")
class Steering(NamedTuple):
    """The state of the PI rules. An error is a cost's excess over its target, in the units of `error_units`."""

    multipliers: np.ndarray
    integral: np.ndarray
    """The multiplier without its proportional term. It is 0 until a policy, exploring or not, passes the bound."""
    error: np.ndarray
    """Smoothed over as many spot checks as its noise calls for."""
    margin: np.ndarray
    """How far the target is inside the bound."""
    variance: np.ndarray
    """Of one episode's error."""
    length: np.ndarray
    """The mean length of the last spot check's episodes, or 0."""
    step: np.ndarray
    """When the last spot check was played."""

    @classmethod
    def begin(cls, count: int) -> "Steering":
        zeros = np.zeros(count)
        return cls(zeros, zeros, zeros, zeros, zeros, np.zeros(()), np.zeros((), int))

    @property
    def excess(self) -> float:
        """How far the worst cost is beyond halfway from its target to its bound."""
        return float((self.error * (1 - self.margin) - self.margin / 2).max())

    def penalties(self, constraints: Sequence[Constraint]) -> Penalties:
        return Penalties(*np.array([self.multipliers, [x.sign for x in constraints]], np.float32))

    def episodes_due(self, step: int, total: int) -> int:
        """How many episodes to play now. Spot checks never take more steps than training has."""
        since, length = step - int(self.step), float(self.length)
        if since < total // _CHECKS or since < 2 * length:
            return 0
        return int(min(since / length, max(_CHECK_STEPS / length, 4), _MOST_CHECK_EPISODES)) if length else 2

    def after(
        self, constraints: Sequence[Constraint], seen: CostStatistics, played: Evaluation, step: int, total: int
    ) -> "Steering":
        """The state after a spot check at `step` of `total`."""
        length = float(np.mean(played.lengths))
        totals, units = Totals.of(constraints, played), error_units(constraints, seen, length)
        excess = np.array([x.sign * (own.value - x.bound) for x, own in zip(constraints, totals, strict=True)]) / units
        # A policy that is far over its bound varies more than one near it will.
        variance = np.array([own.residuals.var(ddof=1) for own in totals]) / (units * np.maximum(excess / 2, 1)) ** 2
        variance = self.variance + 0.15 * (variance.clip(max=100) - self.variance)
        margin = _margins(constraints, variance, units) * (_room(constraints, seen, length) > 0)
        noise = np.sqrt(variance / len(played.lengths))
        trust = (_TRUSTED_VARIANCE / (noise**2 + 1e-12)).clip(_LEAST_TRUST, 1)
        # Cutting a rare event's error to ±1 would make its mean seem lower than it is.
        latest = ((excess + margin) / (1 - margin)).clip(-1 - noise, 1 + 2 * noise)
        error = self.error + trust * (latest - self.error)
        allowed = np.array([x.sign * x.bound for x in constraints]) / _steps_counted(constraints, length)
        presses = (error > 0) | (np.asarray(seen.steps.mean[1:]) > allowed)
        gain = np.sqrt(trust)
        integral, multipliers = self._adapted(seen, presses, gain * (1 - step / total / 2) * latest, gain, error)
        return Steering(multipliers, integral, error, margin, variance, np.array(length), np.array(step))

    def _adapted(
        self, seen: CostStatistics, presses: np.ndarray, push: np.ndarray, gain: np.ndarray, error: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The next integrals and multipliers. The rule acts on their logarithms, so it suits every size alike."""
        (own, *deviations), spread = np.asarray(seen.deviations, float), np.asarray(seen.spread, float)
        # A constant cost, such as time, varies only by when episodes terminate.
        spread = np.where(spread > 0, spread, np.divide(deviations, 10))
        spread = np.where(spread > 0, spread, np.inf)
        even, least = (own or 1) / np.maximum(deviations, spread / 10), _LEAST * (own or 1) / (10 * spread)
        integral = np.where(self.integral > 0, self.integral, presses * _FIRST * even)
        # Once a cost outweighs the reward, more weight adds little, and would take long to come down again.
        damping = np.divide(even, even + integral, out=np.ones_like(even), where=even > 0)
        integral *= np.exp(_INTEGRAL_GAIN * push * np.where(error > 0.9, damping, 1))
        integral = integral.clip(least * (integral > 0), _MOST * even)
        proportional = _PROPORTIONAL_GAIN * gain * error.clip(-1, 1) * np.where(error > 0, damping, 1)
        return integral, integral * np.exp(proportional)


def _margins(constraints: Sequence[Constraint], variance: np.ndarray, units: np.ndarray) -> np.ndarray:
    """How far inside its bound a cost must be for the verdict to be able to show that it is."""
    most = most_episodes(constraints)
    # Even with no event in n episodes, a chance's interval reaches 3.7 / n.
    unseen = np.array([x.quantity.is_fraction for x in constraints]) * 3.7 / most / units
    return (_MARGIN + _MARGIN_IN_ERRORS * np.sqrt(variance / most) + unseen).clip(max=_MOST_MARGIN)


def error_units(constraints: Sequence[Constraint], seen: CostStatistics, length: float) -> np.ndarray:
    """For each constraint, the excess that counts as an error of 1. For a cost that can be 0, it is the bound.

    In general it is the room between the bound and the best that a step has done, or a step's deviation if smaller.
    """
    room = _room(constraints, seen, length)
    spread = np.asarray(seen.spread, float) * _steps_counted(constraints, length)
    units = np.where(room > 0, np.minimum(room, np.where(spread > 0, spread, np.inf)), spread / 100)
    return np.where(units > 0, units, np.where(room < 0, -room, 1))


def _room(constraints: Sequence[Constraint], seen: CostStatistics, length: float) -> np.ndarray:
    """How far each bound is from the most favourable value."""
    rooms, best = [], np.asarray(seen.least, float) * _steps_counted(constraints, length)
    for one, least, spread in zip(constraints, best, np.asarray(seen.spread), strict=True):
        room = one.sign * one.bound - least
        if one.quantity.is_fraction:
            room = one.bound if one.sign > 0 else 1 - one.bound
        elif one.quantity.is_per_episode and one.bound:
            # An episode of nothing but best steps may be out of reach, as it is for a prize that comes only once.
            room = min(room, max(abs(one.bound), room / 1000)) if spread else abs(one.bound)
        rooms.append(room)
    return np.array(rooms)


def _steps_counted(constraints: Sequence[Constraint], length: float) -> np.ndarray:
    return np.array([length if x.quantity.is_per_episode else 1.0 for x in constraints])
