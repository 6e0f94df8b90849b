"""Keeping the processes of one task abreast, where cores differ in speed.

A virtual core slows by nearly half while a neighbour shares its hardware, and the system cannot see that. A task lasts
as long as its slowest process, so the one that falls behind changes cores with the one that leads.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping

import psutil

_SECONDS = 0.005
# The leader must be this much the faster, and ahead by this share of its steps since the last look.
_FASTER, _AHEAD = 1.2, 0.6
# Among fewer steps, a single one looks like a change of speed.
_FEWEST_STEPS = 8


class Pacer:
    """Watches one task. `steps` has, for each process or thread, a function that says how many steps it has begun."""

    def __init__(self, steps: Mapping[int, Callable[[], int]]) -> None:
        self._steps, self._before = steps, dict.fromkeys(steps, 0)
        self._due, self._seconds, self._last_moved = 0.0, _SECONDS, 0

    def look(self, now: float) -> None:
        if now < self._due:
            return
        self._due, reached = now + self._seconds, {process: steps() for process, steps in self._steps.items()}
        gained = {process: step - self._before[process] for process, step in reached.items()}
        if min(gained.values()) >= 0 and max(gained.values()) < _FEWEST_STEPS:
            return
        self._before = reached
        # The others have finished, or have begun another round of episodes.
        if not (moving := sorted((process for process in reached if gained[process] > 0), key=reached.__getitem__)):
            return
        last, first = moving[0], moving[-1]
        if gained[first] > _FASTER * gained[last] and reached[first] - reached[last] > _AHEAD * gained[first]:
            # If the same one lags on another core too, its envs are the cause, and moving it is time lost.
            self._seconds, self._last_moved = 2 * self._seconds if last == self._last_moved else _SECONDS, last
            swap_cores(last, first)


def swap_cores(one: int, other: int) -> None:
    """Move each of two processes to the other's core, if it may use that. Neither stays bound to it. Linux only."""
    if not hasattr(os, "sched_setaffinity"):
        return
    # A worker's death is reported where its answer is awaited.
    with contextlib.suppress(OSError, psutil.Error):
        cores = {one: psutil.Process(other).cpu_num(), other: psutil.Process(one).cpu_num()}
        allowed = {process: os.sched_getaffinity(process) for process in cores}
        if not all(core in allowed[process] for process, core in cores.items()):
            return
        # Once this process has moved it may have to wait for its turn, so it goes last.
        for process in sorted(cores, key=lambda process: process == threading.get_native_id()):
            try:
                os.sched_setaffinity(process, {cores[process]})
            finally:
                os.sched_setaffinity(process, allowed[process])
