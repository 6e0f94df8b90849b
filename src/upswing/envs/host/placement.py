"""Making a host env's copies, and choosing the processes in which they are quick and do not disturb each other."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from upswing.core.clock import Clock
from upswing.core.errors import EnvError, SettingError
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.contract import Fault, Pool, locating_faults
from upswing.envs.host.independence import Disturbance, Trace, repeatable_trace, trace_last_copy
from upswing.envs.host.lendable_pool import LendablePool
from upswing.envs.host.restarts import AT_THE_START, Restarts
from upswing.envs.host.shards import LocalShard, Shard, WorkerShard
from upswing.envs.host.split_pool import Arrangement, SplitPool
from upswing.envs.host.timing import GLANCE, LOOK, time_steps
from upswing.envs.host.workload import START_SECONDS, StepTime, Workload, best_shard_count

UNREPEATABLE = (
    "The same seed and actions gave different steps, so runs will not repeat. In reset, call "
    "super().reset(seed=seed), and draw every random number from self.np_random."
)
_DISTURB = "Its copies disturb each other: one takes other steps when another is used."
_REMEDIES = {
    "apart": "So each gets a process of its own. Keep its state on self, and not in its class or module.",
    "here": "So they take turns in this process. They may share a file, which copy_index can mend.",
}
_DIFFERS_IN_A_WORKER = (
    "A copy in a worker process takes other steps than one in this process, so no workers are used. Workers do not see "
    "what a script changes in the env's class or module: use env_kwargs. If copies are meant to differ, set workers."
)
_ONE_COPY = (
    "If only one copy can exist, use num_envs=1. To give each its own port or file, add an argument named copy_index "
    "to its constructor."
)
_PASS_THE_CLASS = "Pass its class, and upswing will try each in a process of its own."
# Below this for a step of all envs, one worker fewer is worth more than the safety of stepping none of them here.
_QUICK_STEP_SECONDS = 1e-2
_COMPARED_STEPS, _COMPARED_SECONDS = 5, 0.25
_NO_WORK = Workload()
Warn = Callable[[str], None]


@dataclass
class Placement:
    """Opens the pools of one env, and remembers from one pool to the next what it found out about the copies."""

    env: OpenEnv
    restarts: Restarts
    clock: Clock = field(default_factory=Clock)
    """Counts the steps of all the pools."""
    step_time: StepTime | None = None
    """How long one step of one copy takes, once it has been timed."""
    has_spare_cores: bool = True
    least_seconds: float = 0.0
    """Workers are chosen only if a step of all the copies takes at least this long."""
    training_envs: int = 0
    trains_in_parallel: bool = False
    """Whether training's copies step in several processes at once. Only then may an evaluation's step beside them."""
    acts_apart: bool = True
    """Whether training's policies can act in workers. Its evaluations are then expected to."""
    lender: LendablePool | None = None
    """Training's only copy. Such an env may be unable to exist twice, so evaluation borrows it."""
    _forced: Literal["apart", "here"] | None = None
    """Where copies that disturb each other must go: each in a process of its own, or all in this one."""
    _compared: set[Arrangement] = field(default_factory=set)
    """The arrangements in which the copies were seen not to disturb each other."""
    _instance_is_closed: bool = False
    _timed_steps: int = 0
    _own_trace: Trace | None = None
    """The first steps of a quick env in this process, which a copy in a worker must repeat."""
    _early: list[Shard] = field(default_factory=list)

    def open_pool(
        self, num_envs: int, work: Workload = _NO_WORK, steps: int = _COMPARED_STEPS, warn: Warn | None = None
    ) -> SplitPool:
        """A pool whose copies have been seen, for up to `steps` steps, not to disturb each other."""
        env, tried_parallel, fault = self.env, False, ""
        warn = warn or (lambda message: logging.getLogger("upswing").warning(f"{env.name}: {message}"))
        while True:
            with locating_faults(env.name, AT_THE_START), contextlib.ExitStack() as unless_kept:
                pool = unless_kept.enter_context(contextlib.closing(self.make_copies(num_envs, work)))
                if self.step_time:
                    steps = min(steps, max(2, int(_COMPARED_SECONDS / self.step_time.seconds)))
                is_known = pool.num_envs == 1 or pool.arrangement in self._compared
                if not is_known and self._differs_in_a_worker(pool):
                    warn(_DIFFERS_IN_A_WORKER)
                    self.has_spare_cores = False
                    continue
                try:
                    verdict = None if is_known else env.compare_copies(pool, steps)
                except Disturbance as disturbance:
                    verdict, fault = "disturbed", f" Beside another copy, {disturbance}."
                if verdict != "disturbed":
                    unless_kept.pop_all()
                    break
            tried_parallel |= pool.arrangement.parallel and self._forced is None
            if self._forced is None and self._can_have_workers():
                self._forced = "apart"
            elif self._forced == "apart" and tried_parallel:
                self._forced = "here"
            else:
                problem = f"{env.name} cannot be used. {_DISTURB} They share a variable or a file.{fault}"
                raise EnvError(f"{problem} {_ONE_COPY if env.maker else _PASS_THE_CLASS}")
        if verdict == "unrepeatable" and not self._compared:
            warn(UNREPEATABLE)
        if verdict and self._forced:
            warn(f"{_DISTURB} {_REMEDIES[self._forced]}")
        if verdict:
            self._compared.add(pool.arrangement)
        return pool

    def _differs_in_a_worker(self, pool: SplitPool) -> bool:
        if self._own_trace is None or self._forced or not pool.has_workers:
            return False
        return not np.array_equal(trace_last_copy(pool, _COMPARED_STEPS), self._own_trace)

    def for_training(self, pool: SplitPool) -> Pool:
        self.training_envs, self.trains_in_parallel = pool.num_envs, pool.arrangement.parallel
        self.lender = LendablePool(pool) if pool.num_envs == 1 and self.env.can_be_copied else None
        return self.lender or pool

    def start_early(self, num_envs: int, work: Workload) -> None:
        """Have any workers of the next pool start now, while this process does other things."""
        if self._instance_is_closed and (choice := self._choose_workers(num_envs, work))[0]:
            self._early = self._shards(num_envs, *choice)
            for shard in self._early:
                shard.open()

    def close_early_workers(self) -> None:
        while self._early:
            self._early.pop().close()

    def make_copies(self, num_envs: int, work: Workload = _NO_WORK) -> SplitPool:
        """A pool of `num_envs` copies, or of as many as the env already holds, which have not been compared."""
        env = self.env
        if not (env.maker and env.can_be_copied):
            return self.around(env.pool_of(num_envs))
        workers, also_here = self._choose_workers(num_envs, work)
        if num_envs == 1 and not (workers or self.restarts.allowed or self._instance_is_closed):
            # An env that can exist only once may be slow to connect, or never let go of its connection.
            return self.around(env.pool())
        groups, self._instance_is_closed = env.groups, True
        env.close()
        shards = self._shards(num_envs, workers, also_here)
        if [(type(x), x.envs) for x in shards] == [(type(x), x.envs) for x in self._early]:
            shards, self._early = self._early, []
        self.close_early_workers()
        try:
            return SplitPool(env.name, groups, shards, self.restarts, self.clock)
        except Fault as fault:
            copies = f" One copy could be made, but upswing makes {num_envs} here. {_ONE_COPY}" if num_envs > 1 else ""
            raise Fault(f"{fault}{copies}").at(env.name, "while being copied") from fault.__cause__

    def around(self, pool: Pool) -> SplitPool:
        """Wrap a pool of envs that are already made, and so cannot be restarted."""
        shard = LocalShard(slice(0, pool.num_envs), lambda: pool, self.env.name, self.env.settings.worker_timeout)
        return SplitPool(self.env.name, self.env.groups, [shard], Restarts(0, self.restarts.possible), self.clock)

    def _shards(self, num_envs: int, workers: int, also_here: bool) -> list[Shard]:
        env, timeout, shards = self.env, self.env.settings.worker_timeout, list[Shard]()
        assert env.maker
        # A restart costs every episode in its shard.
        count = min(workers + also_here, num_envs) or (num_envs if self.restarts.allowed else 1)
        # Rounding up makes the first shard the largest, and that is where copies are compared.
        for start, stop in itertools.pairwise(-(-num_envs * index // count) for index in range(count + 1)):
            make_pool = functools.partial(env.pool_type.of_new_envs, env.maker, stop - start, env.groups)
            if workers and not (also_here and start == 0):
                shards.append(WorkerShard(slice(start, stop), make_pool, timeout))
            else:
                shards.append(LocalShard(slice(start, stop), make_pool, env.name, timeout))
        return shards

    def _choose_workers(self, num_envs: int, work: Workload) -> tuple[int, bool]:
        """How many workers to start, and whether this process steps a shard beside them."""
        wanted = self.env.settings.workers
        if wanted and os.name != "posix":
            raise SettingError("Worker processes need Linux or macOS. Use workers=0.")
        if self._forced:
            return num_envs if self._forced == "apart" else 0, False
        if wanted is not None:
            return wanted, False
        if self.restarts.allowed and self._can_have_workers():
            # Only another process can crash or hang without ending the run.
            return num_envs, False
        if not (self.has_spare_cores and work.steps and num_envs > 1 and (step := self._timed(work))):
            return 0, False
        seconds, shards = step.seconds * num_envs, best_shard_count(step, work, num_envs)
        if shards < 2 or seconds < self.least_seconds or not self._can_have_workers():
            return 0, False
        if seconds < _QUICK_STEP_SECONDS and not self._instance_is_closed:
            self._own_trace = repeatable_trace(self.around(self.env.pool()), _COMPARED_STEPS)
        # With only one copy here, an evaluation's copies would be the first to share its process, unchecked.
        also_here = seconds < _QUICK_STEP_SECONDS and num_envs > shards
        return shards - also_here, also_here

    def _timed(self, work: Workload) -> StepTime | None:
        """Time a few steps, and then more if the work looks long enough to repay a worker."""
        for steps in (GLANCE, LOOK):
            may_pay = not self.step_time or (steps == LOOK and work.steps * self.step_time.seconds > START_SECONDS)
            if may_pay and steps > self._timed_steps and not self._instance_is_closed:
                inspected, timer = self.env.inspected_pool(lambda level, message: None)
                self.step_time, self._timed_steps = time_steps(self.around(inspected), timer, steps), steps
        return self.step_time

    def _can_have_workers(self) -> bool:
        maker = self.env.maker
        return os.name == "posix" and self.env.can_be_copied and maker is not None and maker.can_be_pickled()
