"""Coefficients that change over a run."""

import math
from typing import Self

from upswing.core.errors import nearest

_SHAPES = ("linear", "cosine", "exponential")


class Schedule(float):
    """A coefficient that changes over a run, written `shape:start:end`. As a float it is its starting value."""

    shape: str
    start: float
    end: float

    def __new__(cls, text: str) -> Self:
        try:
            shape, first, last = (part.strip() for part in text.split(":"))
            start, end = float(first), float(last)
        except ValueError:
            raise ValueError("a schedule is written shape:start:end, such as linear:1e-3:0") from None
        if shape not in _SHAPES:
            raise ValueError(f"a schedule's shape is one of {', '.join(_SHAPES)}. {nearest(shape, _SHAPES)}")
        if shape == "exponential" and not start * end > 0:
            raise ValueError("an exponential schedule cannot start at, end at or cross zero")
        schedule = super().__new__(cls, start)
        schedule.shape, schedule.start, schedule.end = shape, start, end
        return schedule

    def at(self, progress: float) -> float:
        """The value after the fraction `progress` of the run. Past either end it stays at that end."""
        progress = min(max(progress, 0.0), 1.0)
        if self.shape == "exponential":
            return self.start * (self.end / self.start) ** progress
        if self.shape == "cosine":
            progress = (1 - math.cos(math.pi * progress)) / 2
        return self.start * (1 - progress) + self.end * progress

    def __repr__(self) -> str:
        return f"{self.shape}:{self.start!r}:{self.end!r}"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Schedule, (repr(self),)
