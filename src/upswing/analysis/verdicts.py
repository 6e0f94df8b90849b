"""Whether the data shows a difference between two variants, in numbers and in a sentence."""

import itertools
import math
from dataclasses import dataclass, replace

from upswing.analysis import statistics
from upswing.analysis.formatting import interval, number
from upswing.analysis.gather import differing
from upswing.analysis.statistics import Estimate
from upswing.analysis.summary import Summary, Task

# Beyond this many variants, all pairs would be too many to read, and would cost the tests their power.
_MOST_FOR_ALL_PAIRS = 3
_TERMS = ("steps", "env_kwargs", "max_episode_steps")


@dataclass(frozen=True)
class Comparison:
    env: str | None
    """None for the comparison across envs, which is in normalised score."""
    variant: str
    against: str
    difference: Estimate
    improvement: Estimate
    p_value: float
    """Adjusted for all the comparisons of its report. NaN where the seeds are too few."""
    least_p_value: float
    left_out: int
    unequal: list[str]
    """The terms of the task on which the two variants differ."""

    @property
    def verdict(self) -> str:
        if math.isnan(self.p_value):
            return "too few seeds"
        if self.p_value >= statistics.LEVEL:
            return "no difference shown"
        return "higher" if self.difference.value > 0 else "lower"

    @property
    def sentence(self) -> str:
        place = "Across envs" if self.env is None else f"On {self.env}"
        pair = f"{self.variant} and {self.against}"
        evidence = f"95% interval {interval(self.difference)}, adjusted p = {self.p_value:.2g}"
        gap = f"{self.variant} − {self.against} = {number(self.difference.value)}"
        if self.verdict == "too few seeds":
            text = f"{place}, there are too few seeds to compare {pair}. Use more, such as 10."
        elif self.verdict == "no difference shown":
            text = f"{place}, the data does not show a difference between {pair} ({gap}, {evidence})."
        else:
            text = f"{place}, {self.variant} scores {self.verdict} than {self.against} ({gap}, {evidence})."
        if self.unequal:
            text += f" They were given different {' and '.join(self.unequal)}."
        runs = "1 run with no score is" if self.left_out == 1 else f"{self.left_out} runs with no score are"
        return f"{text} {runs} left out, which may bias this." if self.left_out else text


def compare(summary: Summary) -> list[Comparison]:
    ordered = [summary.baseline, *(variant for variant in summary.variants if variant != summary.baseline)]
    few = len(ordered) <= _MOST_FOR_ALL_PAIRS
    pairs = list(itertools.combinations(ordered, 2)) if few else [(ordered[0], other) for other in ordered[1:]]
    scopes: list[tuple[str | None, list[Task]]] = [(task.env, [task]) for task in summary.tasks]
    found = [
        _compare(env, tasks, variant, against)
        for env, tasks in ([(None, summary.tasks), *scopes] if len(scopes) > 1 else scopes)
        for against, variant in pairs
        if all(task.has(variant) and task.has(against) for task in tasks)
    ]
    tested = list(zip(found, statistics.decidable([one.least_p_value for one in found]), strict=True))
    adjusted = iter(statistics.holm([max(one.p_value, one.least_p_value) for one, counts in tested if counts]))
    return [replace(one, p_value=next(adjusted) if counts else math.nan) for one, counts in tested]


def _compare(env: str | None, tasks: list[Task], variant: str, against: str) -> Comparison:
    first, second = (
        [task.normalised(name) if env is None else task.rows[name].scores for task in tasks]
        for name in (variant, against)
    )
    # One seed gives every variant the same starting states, which would otherwise pass for noise between them.
    paired = all(task.rows[variant].seeds == task.rows[against].seeds for task in tasks)
    difference, p_value = statistics.difference(first, second, paired)
    rows = [task.rows[name] for task in tasks for name in (variant, against)]
    pairs = ([task.rows[name].arm.settings for name in (variant, against)] for task in tasks)
    unequal = {name for pair in pairs for name in differing(pair)}
    return Comparison(
        env,
        variant,
        against,
        difference,
        statistics.probability_of_improvement(first, second),
        p_value,
        1 if math.isnan(p_value) else statistics.least_p_value(sum(map(len, first + second))),
        sum(len(row.arm.records) - len(row.scored) for row in rows),
        [term for term in _TERMS if term in unequal],
    )
