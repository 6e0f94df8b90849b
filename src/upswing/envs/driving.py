"""Stepping host envs for a number of steps, with actions that a driver chooses."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from upswing.core.spaces import Arrays
from upswing.envs.contract import Envs, Fault, GroupArrays, Step


class Driver(Protocol):
    """Whatever chooses the actions of some envs."""

    def act(self, time: int) -> GroupArrays: ...

    def observe(self, step: Step) -> None: ...

    def reaction(self) -> Callable[[Arrays, list[float]], Arrays] | None:
        """If it has one, a function that does `observe` and `act` at once for a step that is offered to a `Reflex`."""

    def result(self) -> Any: ...


def drive(driver: Driver, steps: int, envs: Envs) -> tuple[Any, float]:
    """Step the envs with the driver's actions. Gives its result, and the seconds that it took itself."""
    begun, own_seconds, react = 0, -time.perf_counter(), driver.reaction()

    def reflex(observations: Arrays, rewards: list[float], info: object) -> Arrays | None:
        nonlocal begun, own_seconds
        if react is None or begun == steps:
            return None
        own_seconds -= time.perf_counter()
        actions, begun = react(observations, rewards), begun + 1
        own_seconds += time.perf_counter()
        return actions

    while begun < steps:
        actions, begun = driver.act(begun), begun + 1
        own_seconds += time.perf_counter()
        try:
            step = envs.step(actions, None, reflex)
        except Fault as fault:
            fault.step = begun
            raise
        own_seconds -= time.perf_counter()
        driver.observe(step)
    return driver.result(), own_seconds + time.perf_counter()
