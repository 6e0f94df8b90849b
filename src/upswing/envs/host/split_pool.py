"""A pool whose envs are split into shards that step at the same time. A shard that crashes can be made again."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from upswing.core.clock import Clock
from upswing.core.seeding import env_seeds
from upswing.core.types import Table
from upswing.envs.contract import Fault, Flags, GroupArrays, Reflex, Seeds, Step, combined
from upswing.envs.driving import Driver, drive
from upswing.envs.groups import AgentGroups, with_parities
from upswing.envs.host.local_pool import EpisodeStart
from upswing.envs.host.restarts import AT_THE_START, Restarts
from upswing.envs.host.shards import RUN, LocalShard, Shard, Task, WorkerShard
from upswing.envs.info import InfoTotals

Recover = Callable[[GroupArrays, int], object]
"""Gives the answer of a shard that was made again, from its first observations and its number of envs."""


class Arrangement(NamedTuple):
    """How a pool's copies are spread over processes."""

    parallel: bool
    shares_a_process: bool


class SplitPool:
    """A `Pool` that passes each call on to the `LocalPool` or other pool of every shard, and joins their answers."""

    def __init__(self, name: str, groups: AgentGroups, shards: list[Shard], restarts: Restarts, clock: Clock) -> None:
        self.name, self.groups, self._shards, self._restarts, self._clock = name, groups, shards, restarts, clock
        self.num_envs: int = shards[-1].envs.stop
        self.has_workers = isinstance(shards[-1], WorkerShard)
        if isinstance(shards[0], LocalShard):
            shards[0].beside = [shard for shard in shards if isinstance(shard, WorkerShard)]
        processes = len(shards) if self.has_workers else 1
        self.arrangement = Arrangement(parallel=processes > 1, shares_a_process=self.num_envs > processes)
        self.when = AT_THE_START
        """What the pool is being used for, for the message about a restart."""
        self._seed, self._dropping = 0, functools.partial(Step.dropping, groups)
        self._attributes: Table = {}
        try:
            for shard in shards:
                shard.open()
            self._answers(_observations)
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Seeds, active: Flags | None = None) -> GroupArrays:
        self._seed = seeds[0] or 0
        return _concatenate(self._ask("reset", seeds, active, recover=_observations, seeds=seeds))

    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step:
        step: Step = _concatenate(self._ask("step", actions, active, recover=self._dropping))
        self._clock.simulator_steps += step.taken
        return step

    def run(self, task_for: Callable[[slice], Task]) -> list[Any]:
        """Have each shard do the task for its envs by itself, and give the results."""
        self.begin(task_for)
        return self.results()

    def begin(self, task_for: Callable[[slice], Task]) -> None:
        """The first half of `run`. Workers start now, and a shard in this process waits for `results`."""
        assert not self._restarts.allowed, "A crash would lose a whole task."
        for shard in self._shards:
            shard.call(RUN, task_for(shard.envs))

    def is_in_a_worker(self, env: int) -> bool:
        return isinstance(next(shard for shard in self._shards if env < shard.envs.stop), WorkerShard)

    def is_busy(self) -> bool:
        """Whether a worker is still at the task that it has begun."""
        return any(shard.is_busy() for shard in self._shards if isinstance(shard, WorkerShard))

    def results(self) -> list[Any]:
        results, steps = zip(*self._answers(_observations), strict=True)
        self._clock.simulator_steps += sum(steps)
        return list(results)

    def drive_apart(self, driver_for: Callable[[slice], Driver], steps: int) -> list[tuple[Any, float]]:
        """`drive` each shard with its own driver, so that none waits for another until they have all finished."""
        if not self._restarts.allowed:
            return self.run(lambda envs: functools.partial(drive, driver_for(envs), steps))
        # The drivers stay in this process, where a worker's crash cannot take what they have recorded.
        drivers = {shard: driver_for(shard.envs) for shard in self._shards if isinstance(shard, WorkerShard)}
        times, own_seconds = dict.fromkeys(drivers, 0), 0.0
        for shard, driver in drivers.items():
            shard.call("step", driver.act(0))
        while busy := [shard for shard, taken in times.items() if taken < steps]:
            for shard in WorkerShard.ready(busy):
                times[shard] += 1
                try:
                    step = self._answer_of(shard, self._dropping)
                except Fault as fault:
                    fault.step = times[shard]
                    raise
                self._clock.simulator_steps += step.taken
                own_seconds -= time.perf_counter()
                drivers[shard].observe(step)
                if times[shard] < steps:
                    shard.call("step", drivers[shard].act(times[shard]))
                own_seconds += time.perf_counter()
        return [(driver.result(), own_seconds) for driver in drivers.values()]

    def take_info(self) -> list[InfoTotals]:
        return [totals for part in self._ask("take_info") for totals in part]

    def save(self) -> list[str] | None:
        parts = self._ask("save")
        return None if parts[0] is None else [state for part in parts for state in part]

    def restore(self, states: list[str]) -> None:
        self._ask("restore", states)

    def set_attributes(self, values: Table) -> None:
        for shard in self._shards:
            shard.call("set_attributes", values)
        self._answers(None)
        self._attributes |= values

    def renew(self, active: Flags) -> None:
        self._ask("renew", active, recover=_observations)

    def episode_start(self) -> EpisodeStart:
        return self._ask("episode_start")[0]

    def reset_to(self, start: EpisodeStart) -> GroupArrays:
        return self._ask("reset_to", start, recover=_observations)[0]

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for shard in self._shards:
                shard.begin_closing()
                closing.callback(shard.close)

    def _ask(self, method: str, *args: object, recover: Recover | None = None, seeds: Seeds | None = None) -> list[Any]:
        """Call a method of every shard's pool, with that shard's rows of each argument."""
        if len(self._shards) == 1:
            self._shards[0].call(method, *args)
            return [self._answer_of(self._shards[0], recover, seeds)]
        for shard in self._shards:
            shard.call(method, *(self._rows(x, shard.envs) for x in args))
        return self._answers(recover, seeds)

    def _answers(self, recover: Recover | None, seeds: Seeds | None = None) -> list[Any]:
        return [self._answer_of(shard, recover, seeds) for shard in self._shards]

    def _answer_of(self, shard: Shard, recover: Recover | None, seeds: Seeds | None = None) -> Any:
        """Without `recover`, no new env could answer in a crashed one's place."""
        try:
            return _answer(shard)
        except Fault as fault:
            if recover is None:
                raise
            crash = fault
        return recover(self._restart(shard, crash, seeds), shard.envs.stop - shard.envs.start)

    def _restart(self, shard: Shard, fault: Fault, seeds: Seeds | None) -> GroupArrays:
        while True:
            self._restarts.spend(fault, self.name, self.when)
            # What has crashed may well fail to close.
            with contextlib.suppress(Exception):
                shard.close()
            # The seeds are new, since the old ones may be what crashed it.
            fresh = env_seeds(np.array([self._seed, self._restarts.count]), self.num_envs)
            try:
                shard.open()
                _answer(shard)
                if self._attributes:
                    shard.call("set_attributes", self._attributes)
                    _answer(shard)
                shard.call("reset", with_parities(fresh, seeds or fresh)[shard.envs])
                return _answer(shard)
            except Fault as again:
                fault = again

    def _rows(self, value: Any, envs: slice) -> object:
        if isinstance(value, dict):
            return {name: self._rows(part, envs) for name, part in value.items()}
        # A group has a row for each agent in each env.
        per_env = 0 if value is None else len(value) // self.num_envs
        return value[envs.start * per_env : envs.stop * per_env] if per_env else None


def _observations(observations: GroupArrays, num_envs: int) -> GroupArrays:
    return observations


def _answer(shard: Shard) -> Any:
    try:
        return shard.answer()
    except Fault as fault:
        if fault.copy is not None:
            fault.copy += shard.envs.start
        raise


def _concatenate(parts: Any) -> Any:
    return parts[0] if len(parts) == 1 else combined(parts)
