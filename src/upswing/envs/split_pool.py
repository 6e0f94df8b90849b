"""Host envs in shares that step side by side. A share that breaks is made again, while restarts are left."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from upswing.core.seeding import env_seeds
from upswing.core.spaces import Arrays
from upswing.envs.agents_pool import dropped_step
from upswing.envs.contract import Fault
from upswing.envs.info import InfoTotals
from upswing.envs.restarts import AT_THE_START, Restarts
from upswing.envs.shares import Share, WorkerShare


class Arrangement(NamedTuple):
    parallel: bool
    crowded: bool
    """Whether some process holds more than one copy."""


class SplitPool:
    def __init__(self, name: str, form: Any, shares: list[Share], restarts: Restarts) -> None:
        self.name, self.form, self._shares, self._restarts = name, form, shares, restarts
        self.lanes = shares[-1].lanes.stop
        processes = len(shares) if isinstance(shares[-1], WorkerShare) else 1
        self.arrangement = Arrangement(parallel=processes > 1, crowded=self.lanes > processes)
        self.when = AT_THE_START
        """What the pool is being used for, for the record of a restart."""
        self._seed = 0
        try:
            for share in shares:
                share.open()
            self._answers(lambda share, observation: None)
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: list[Any], active: np.ndarray | None = None) -> Arrays:
        self._seed = seeds[0] or 0
        self._call("reset", lambda lanes: (seeds[lanes], _share(active, lanes)))
        return _concatenate(self._answers(lambda share, observation: observation, seeds))

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> Any:
        self._call("step", lambda lanes: (_share(actions, lanes), _share(active, lanes)))
        return _concatenate(self._answers(self._dropped))

    def take_info(self) -> InfoTotals:
        totals = InfoTotals()
        for part in self._ask("take_info"):
            totals.merge(part)
        return totals

    def save(self) -> list[str] | None:
        parts = self._ask("save")
        return None if parts[0] is None else [state for part in parts for state in part]

    def restore(self, states: list[str]) -> None:
        self._ask("restore", lambda lanes: (states[lanes],))

    def renew(self, active: np.ndarray) -> None:
        self._call("renew", lambda lanes: (active[lanes],))
        self._answers(lambda share, observation: None)

    def origin(self) -> Any:
        return self._ask("origin")[0]

    def reset_to(self, origin: Any) -> Any:
        self._call("reset_to", lambda lanes: (origin,))
        return self._answers(lambda share, observation: observation)[0]

    def close(self) -> None:
        for share in self._shares:
            share.hang_up()
        with contextlib.ExitStack() as closing:
            for share in self._shares:
                closing.callback(share.close)

    def _call(self, method: str, arguments: Callable[[slice], tuple[Any, ...]]) -> None:
        for share in self._shares:
            share.call(method, *arguments(share.lanes))

    def _ask(self, method: str, arguments: Callable[[slice], tuple[Any, ...]] = lambda lanes: ()) -> list[Any]:
        """A call that no new env could answer in the old one's place."""
        self._call(method, arguments)
        return [_answer(share) for share in self._shares]

    def _answers(self, instead: Callable[[Share, Any], Any], seeds: list[Any] | None = None) -> list[Any]:
        """Each share's answer. That of one which broke is made from its new envs' first observation."""
        answers = []
        for share in self._shares:
            try:
                answers.append(_answer(share))
            except Fault as fault:
                answers.append(instead(share, self._restart(share, fault, seeds)))
        return answers

    def _restart(self, share: Share, fault: Fault, seeds: list[Any] | None) -> Any:
        while True:
            self._restarts.spend(fault, self.name, self.when)
            # What has broken may well fail to close.
            with contextlib.suppress(Exception):
                share.close()
            # New seeds, since the old may be what broke it. In a game, a seed's parity picks the side.
            fresh = env_seeds(np.array([self._seed, self._restarts.count]), self.lanes)
            fresh = [new & ~1 | (old or 0) % 2 for new, old in zip(fresh, seeds or fresh, strict=True)]
            try:
                share.open()
                _answer(share)
                share.call("reset", fresh[share.lanes])
                return _answer(share)
            except Fault as again:
                fault = again

    def _dropped(self, share: Share, observation: Any) -> Any:
        return dropped_step(self.form, observation, share.lanes.stop - share.lanes.start)


def _answer(share: Share) -> Any:
    try:
        return share.answer()
    except Fault as fault:
        if fault.lane is not None:
            fault.lane += share.lanes.start
        raise


def _share(whole: Any, lanes: slice) -> Any:
    if isinstance(whole, dict):
        return {name: _share(part, lanes) for name, part in whole.items()}
    return None if whole is None else whole[lanes]


def _concatenate(parts: Any) -> Any:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], dict):
        return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], tuple):
        return type(parts[0])(*map(_concatenate, zip(*parts, strict=True)))
    return np.concatenate(parts)
