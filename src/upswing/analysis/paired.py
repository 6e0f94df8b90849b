"""The difference between two players that played the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from upswing.analysis.formatting import number, percent


@dataclass(frozen=True)
class Difference:
    """The mean of paired differences, with its 95% t-interval. One pair gives no interval."""

    mean: float
    ci_low: float | None
    ci_high: float | None

    @classmethod
    def of(cls, first: Sequence[float], second: Sequence[float]) -> "Difference":
        from scipy.special import stdtrit

        differences = np.subtract(first, second)
        mean, count = float(differences.mean()), len(differences)
        if count < 2:
            return cls(mean, None, None)
        half = float(stdtrit(count - 1, 0.975) * differences.std(ddof=1)) / math.sqrt(count)
        return cls(mean, mean - half, mean + half)

    @property
    def sign(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below, and otherwise 0."""
        if self.ci_low is None or self.ci_high is None:
            return 0
        return (self.ci_low > 0) - (self.ci_high < 0)


def percent_base(returns: Sequence[float], rival_returns: Sequence[float]) -> float | None:
    """The size of the rival's mean return, unless returns have both signs, when a percentage of it would mislead."""
    mean = float(np.mean(rival_returns))
    has_one_sign = (np.multiply(rival_returns, mean) >= 0).all() and np.mean(returns) * mean >= 0
    return abs(mean) if mean and has_one_sign else None


def verdict(name: str, rival: str, returns: Sequence[float], rival_returns: Sequence[float]) -> str:
    """One sentence on whether `name` is better than `rival`, from their returns in the same episodes."""
    return f"{': '.join(verdict_parts(name, rival, returns, rival_returns))}."


def verdict_parts(name: str, rival: str, returns: Sequence[float], rival_returns: Sequence[float]) -> tuple[str, str]:
    """The verdict's claim, and the evidence for it."""
    difference, base = Difference.of(returns, rival_returns), percent_base(returns, rival_returns)
    means = f"{number(float(np.mean(returns)))} against {number(float(np.mean(rival_returns)))}"
    if difference.ci_low is None or difference.ci_high is None:
        return f"One episode cannot show whether {name} is better than {rival}", f"its return was {means}"
    episodes = f"{len(returns):,} paired episodes"
    if np.array_equal(returns, rival_returns):
        return f"There is no difference between {name} and {rival}", f"their returns are equal in all {episodes}"
    interval = f"95% interval {signed(difference.ci_low)} to {signed(difference.ci_high)}"
    evidence = f"mean return {means}, a difference of {signed(difference.mean)} ({interval}) over {episodes}"
    if not difference.sign:
        return f"There is no clear difference between {name} and {rival}", evidence
    # Nobody says "4,000% better".
    amount = f"{percent(abs(difference.mean) / base)} " if base and abs(difference.mean) < 9.9 * base else ""
    return f"{as_subject(name)} is {amount}{'better' if difference.sign > 0 else 'worse'} than {rival}", evidence


def as_subject(name: str) -> str:
    """A name at the start of a sentence. The user's own names keep their case."""
    return name.capitalize() if name in ("the policy", "the controller") else name


def signed(value: float) -> str:
    return f"{'+' * (value > 0)}{number(value)}"
