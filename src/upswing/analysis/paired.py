"""The difference between two players that played the same episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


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
