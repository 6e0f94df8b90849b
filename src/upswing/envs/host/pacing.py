"""Keeping the processes of one task abreast, where cores differ in speed.

A virtual core slows while a neighbour shares its hardware, and the system cannot see that. A task lasts as long as its
slowest process, so the one that falls behind swaps cores with the one that leads.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import psutil

CAN_MOVE = hasattr(os, "sched_setaffinity")
_SECONDS = 0.005
# The leader must be this much the faster, and ahead by this share of its steps since the last look.
_FASTER, _AHEAD = 1.2, 0.6
# Among fewer steps, a single one looks like a change of speed.
_FEWEST_STEPS = 8


class Stepper(NamedTuple):
    """A thread that steps some of a task's envs."""

    thread: int
    """Its id in the system, which Linux and psutil take in place of a process's."""
    steps: Callable[[], int]
    """Gives the latest step that it has begun."""
    move: Callable[[int], None]
    """Has it call `move_to` between two steps."""


class Pacer:
    """Watches one task. The thread that calls `look` is the last of `steppers`."""

    def __init__(self, steppers: Sequence[Stepper]) -> None:
        self._steppers, self._before = steppers, [stepper.steps() for stepper in steppers]
        self._due, self._seconds = 0.0, _SECONDS
        self._laggards: set[int] = set()
        """Those that were moved for lagging, and have not led since."""

    def look(self, now: float) -> None:
        if now < self._due:
            return
        self._due, reached = now + self._seconds, [stepper.steps() for stepper in self._steppers]
        gained = [step - before for step, before in zip(reached, self._before, strict=True)]
        if max(map(abs, gained)) < _FEWEST_STEPS:
            return
        self._before = reached
        # One that has gained nothing has finished, or has begun its count again.
        moving = sorted((x for x in range(len(gained)) if gained[x] > 0), key=reached.__getitem__)
        if not moving:
            return
        last, first = moving[0], moving[-1]
        if gained[first] > _FASTER * gained[last] and reached[first] - reached[last] > _AHEAD * gained[first]:
            # If one lags on another core too, its envs are the cause, and moving it is time lost.
            self._seconds = 2 * self._seconds if last in self._laggards else _SECONDS
            self._laggards = self._laggards - {first} | {last}
            # Once this thread has moved it may have to wait for its turn, so it goes second.
            swap_cores(*(self._steppers[x] for x in sorted((first, last))))


def swap_cores(one: Stepper, other: Stepper) -> None:
    """Send each to the other's core, if both may use both."""
    # A worker's death is reported where its answer is awaited.
    with contextlib.suppress(OSError, psutil.Error):
        cores = [psutil.Process(stepper.thread).cpu_num() for stepper in (one, other)]
        if all(os.sched_getaffinity(stepper.thread).issuperset(cores) for stepper in (one, other)):
            one.move(cores[1])
            other.move(cores[0])


def move_to(core: int) -> None:
    """Move the calling thread, and leave it unbound. Were it moved from outside, what it starts could stay bound."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        try:
            os.sched_setaffinity(0, allowed & {core})
        finally:
            os.sched_setaffinity(0, allowed)
