"""A run's results under its constraints, as its summary gives them, and how they rank a set of runs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from upswing.analysis.formatting import number, percent
from upswing.core.types import Table


class ConstraintResult(NamedTuple):
    """The delivered policy's value for one constraint, and the verdict on it. What is not known is NaN."""

    constraint: str
    quantity: str
    sense: str
    bound: float
    value: float
    ci_low: float
    ci_high: float
    verdict: str
    """met, unclear or broken."""
    episodes: int
    price: float
    """The return that raising an upper bound by 1, or lowering a lower one, would gain."""

    @property
    def sign(self) -> int:
        return 1 if self.sense == "<=" else -1

    @property
    def excess(self) -> float:
        """How far the value is beyond the bound, as a fraction of it. It is 0 within the bound."""
        beyond = self.sign * (self.value - self.bound)
        return beyond / (abs(self.bound) or 1) if beyond > 0 else 0.0

    @property
    def is_percentage(self) -> bool:
        return self.constraint.endswith("%")

    def show(self, value: float) -> str:
        """A value in the form in which the user wrote the bound."""
        return percent(value) if self.is_percentage else number(value)

    def to_json(self) -> Table:
        return self._asdict() | {"price": None if math.isnan(self.price) else self.price}

    def __str__(self) -> str:
        interval = f"95% interval {self.show(self.ci_low)} to {self.show(self.ci_high)}"
        # Such an interval was stretched to the bound, and says nothing more.
        if math.nextafter(self.bound, self.sign * math.inf) in (self.ci_low, self.ci_high):
            interval = "it takes at least 300 episodes to meet it, each played to its end"
        return (
            f"{self.constraint} is {self.verdict}: {self.show(self.value)} ({interval}) over {self.episodes:,} episodes"
        )

    def implies(self, other: "ConstraintResult") -> bool:
        """Whether a policy that keeps this bound keeps the other too."""
        is_alike = (self.quantity, self.sense) == (other.quantity, other.sense)
        return is_alike and self.sign * self.bound <= self.sign * other.bound

    def cost_in_return(self) -> str | None:
        """A sentence on what the bound costs. The multiplier of a broken one never settled, and so says nothing."""
        if math.isnan(self.price) or self.verdict == "broken":
            return None
        if not self.price:
            return f"{self.constraint} does not hold the policy back: loosening it would gain no return."
        unit, size = ("percentage point", 0.01) if self.is_percentage else ("unit", 1)
        gain = number(float(f"{self.price * size:.2g}"))
        return f"Loosening {self.constraint} a little would raise the return by about {gain} for each {unit}."


def constraints_in(summary: Table) -> tuple[ConstraintResult, ...]:
    names = ConstraintResult._fields
    rows = summary.get("constraints") or ()
    return tuple(ConstraintResult._make(math.nan if row.get(x) is None else row[x] for x in names) for row in rows)


class Compliance(NamedTuple):
    """How many of some runs keep their constraints. Each run counts once, by its worst."""

    met: int = 0
    within: int = 0
    """Unclear, with every value within its bound."""
    over: int = 0
    """Unclear, with a value beyond its bound."""
    broken: int = 0

    @classmethod
    def of(cls, runs: Sequence[Sequence[ConstraintResult]]) -> "Compliance":
        def worst(results: Sequence[ConstraintResult]) -> int:
            return max({"met": 0, "unclear": 1 + (one.excess > 0), "broken": 3}[one.verdict] for one in results)

        return cls(*map([worst(results) for results in runs if results].count, range(4)))

    @property
    def unclear(self) -> int:
        return self.within + self.over

    @property
    def breaches(self) -> tuple[float, float]:
        """The shares of runs that break a bound, and that probably do. A lower pair ranks first, at any return."""
        return self.broken / (sum(self) or 1), self.over / (sum(self) or 1)

    def describe(self, variant: str) -> str:
        if not (seeds := sum(self)):
            return f"{variant} has no constraints"
        if not self.broken:
            text = f"{variant} keeps its constraints in {self.met} of {seeds} seeds"
        else:
            text = f"{variant} breaks a constraint in {self.broken} of {seeds} seeds"
        probably = f", of which {self.over} probably over a bound" if self.over else ""
        return text + (f" ({self.unclear} unclear{probably})" if self.unclear else "")
