"""Statistics across seeds. A sample is one variant's scores on one task, and a list of samples spans tasks."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

Samples = Sequence[np.ndarray]
LEVEL = 0.05
_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value and its 95% interval, whose ends are NaN where the seeds are too few."""

    value: float
    low: float = math.nan
    high: float = math.nan


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% t-interval of the mean of two or more values."""
    return mean_of_means([np.asarray(values, float)])[1:]


def mean_of_means(samples: Samples) -> Estimate:
    """The mean over tasks of each task's mean, with a t-interval."""
    return _weighted_sum(samples, [1 / len(samples)] * len(samples))[0]


def difference(first: Samples, second: Samples, paired: bool = False, level: float = LEVEL) -> tuple[Estimate, float]:
    """The mean over tasks of first − second, and its p-value. For one task it is Welch's or the paired t-test.

    The interval excludes 0 just when the p-value is under `level`.
    """
    weight = 1 / len(first)
    if paired:
        return _weighted_sum([a - b for a, b in zip(first, second, strict=True)], [weight] * len(first), level)
    return _weighted_sum([*first, *second], [weight] * len(first) + [-weight] * len(second), level)


def least_p_value(runs: int) -> float:
    """The chance that two equal variants, whose runs succeed or fail like coins, split perfectly.

    A t-test would take such a split for overwhelming evidence.
    """
    return 2 * 0.5**runs


def decidable(least_p_values: Sequence[float]) -> list[bool]:
    """Which tests could pass the correction at all. The rest need not count in it (Tarone 1990)."""
    least = np.asarray(least_p_values)
    tests = next(k for k in itertools.count(1) if (least < LEVEL / k).sum() <= k)
    return (least < LEVEL / tests).tolist()


def holm(p_values: Sequence[float]) -> list[float]:
    """The p-values, adjusted so that the chance of any false finding among them is at most the level (Holm 1979)."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return np.minimum(adjusted, 1).tolist()


def holm_level(adjusted: Sequence[float]) -> float:
    """The level at which Holm's steps stopped. Every finding's own p-value is under it, and no other test's is."""
    return LEVEL / max(sum(p >= LEVEL for p in adjusted), 1)


def interquartile_mean(samples: Samples) -> Estimate:
    """The mean of the middle half of all runs (Agarwal et al. 2021).

    Their percentile bootstrap is too narrow at few seeds. This takes only the standard error from it, resampling n − 1
    of a task's n runs so that it is not biased low, and makes a t-interval.
    """
    value, runs = float(_middle_mean(np.concatenate(samples))), sum(map(len, samples))
    if min(map(len, samples)) < 2:
        return Estimate(value)
    rng = np.random.default_rng(0)
    resampled = _middle_mean(np.concatenate([rng.choice(s, (_RESAMPLES, len(s) - 1)) for s in samples], axis=1))
    # Only the middle runs inform the spread, and that costs degrees of freedom.
    half = stdtrit(max((runs - len(samples)) * 3 / 4, 1), 1 - LEVEL / 2) * float(resampled.std())
    return Estimate(value, value - half, value + half)


def probability_of_improvement(first: Samples, second: Samples) -> Estimate:
    """The chance that a run of `first` beats a run of `second` on a random task. A tie counts half.

    The interval is Wilson's, on the bound p(1 − p)/min(n, m) for a task's variance, so it has width even at 0 and 1.
    """
    pairs = list(zip(first, second, strict=True))
    chance = float(np.mean([(np.sign(a[:, None] - b).mean() + 1) / 2 for a, b in pairs]))
    trials = len(pairs) ** 2 / sum(1 / min(len(a), len(b)) for a, b in pairs)
    pull = float(ndtri(1 - LEVEL / 2)) ** 2 / trials
    centre, half = chance + pull / 2, math.sqrt(pull * chance * (1 - chance) + pull**2 / 4)
    return Estimate(chance, max((centre - half) / (1 + pull), 0), min((centre + half) / (1 + pull), 1))


def mean_band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of [seed, point] curves, and half the width of its t-interval at each point."""
    seeds, mean = len(curves), curves.mean(axis=0)
    if seeds < 2:
        return mean, np.zeros_like(mean)
    return mean, stdtrit(seeds - 1, 1 - LEVEL / 2) * curves.std(axis=0, ddof=1) / math.sqrt(seeds)


def _weighted_sum(samples: Samples, weights: list[float], level: float = LEVEL) -> tuple[Estimate, float]:
    """Σ weight × mean with Satterthwaite's degrees of freedom, and the p-value of its being 0."""
    value = math.fsum(weight * sample.mean() for weight, sample in zip(weights, samples, strict=True))
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return Estimate(value), math.nan
    if not any(np.ptp(sample) for sample in samples):
        exact = math.fsum(weight * sample[0] for weight, sample in zip(weights, samples, strict=True))
        return Estimate(exact, exact, exact), float(exact == 0)
    parts = np.square(weights) * [sample.var(ddof=1) for sample in samples] / sizes
    freedom, error = 1 / (np.square(parts / parts.sum()) / (sizes - 1)).sum(), math.sqrt(parts.sum())
    half = float(stdtrit(freedom, 1 - level / 2)) * error
    return Estimate(value, value - half, value + half), float(2 * stdtr(freedom, -abs(value) / error))


def _middle_mean(values: np.ndarray) -> np.ndarray:
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(axis=-1)
