"""Making an env's copies, in processes where they are quick and do not disturb each other."""

import contextlib
import functools
import itertools
import logging
import math
import os
from collections.abc import Callable
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from upswing.core.errors import EnvError, SettingError
from upswing.core.machine import available_cores
from upswing.envs.agents_pool import local_pool, make_pool
from upswing.envs.contract import Fault, blaming
from upswing.envs.independence import Disturbance, compare_copies
from upswing.envs.open import OpenEnv
from upswing.envs.restarts import Restarts
from upswing.envs.shares import LocalShare, Share, WorkerShare
from upswing.envs.split_pool import SplitPool
from upswing.envs.vector_pool import VectorPool
from upswing.envs.wrappers import rescaling_wrappers

UNREPEATABLE = (
    "The same seed and actions gave different steps, so runs will not repeat. In reset, call "
    "super().reset(seed=seed), and draw every random number from self.np_random."
)
_DISTURB = "Its copies disturb each other: one takes other steps when another is used."
_ONE_COPY = (
    "If only one copy can exist, use num_envs=1. To give each its own port or file, add an argument named copy_index "
    "to its constructor."
)
# About what a worker's messages add to each step.
_MESSAGE_SECONDS = 1.5e-4
# Below this for a step of all envs, one worker fewer is worth more than the safety of stepping none of them here.
_QUICK_STEP_SECONDS = 1e-2
_COMPARED_STEPS, _COMPARED_SECONDS = 5, 0.25


def open_pool(
    source: OpenEnv, lanes: int, steps: int = _COMPARED_STEPS, warn: Callable[[str], None] | None = None
) -> SplitPool:
    """A pool whose copies have been seen, for up to `steps` steps, not to disturb each other."""
    warn = warn or (lambda message: logging.getLogger("upswing").warning(f"{source.name}: {message}"))
    steps = min(steps, max(2, int(_COMPARED_SECONDS / max(source.step_seconds, 1e-9))))
    tried_parallel, fault = False, ""
    while True:
        with blaming(source.name, "at the start"), contextlib.ExitStack() as unless_kept:
            pool = unless_kept.enter_context(contextlib.closing(make_copies(source, lanes)))
            try:
                verdict = compare_copies(source, pool, steps) if _needs_comparing(source, pool) else None
            except Disturbance as disturbance:
                verdict, fault = "disturbed", f" In company, {disturbance}."
            if verdict != "disturbed":
                unless_kept.pop_all()
                break
        tried_parallel |= pool.arrangement.parallel and source.placement is None
        if source.placement is None and _can_have_workers(source):
            source.placement = "apart"
        elif source.placement == "apart" and tried_parallel:
            source.placement = "here"
        else:
            remedy = _ONE_COPY if source.maker else "Pass its class, and upswing will try each in a process of its own."
            raise EnvError(f"{source.name} cannot be used. {_DISTURB} They share a variable or a file.{fault} {remedy}")
    if verdict == "unrepeatable" and not source.compared:
        warn(UNREPEATABLE)
    if verdict and source.placement == "apart":
        warn(f"{_DISTURB} So each gets a process of its own. Keep its state on self, and not in its class or module.")
    elif verdict and source.placement == "here":
        warn(f"{_DISTURB} So they take turns in this process. They may share a file, which copy_index can mend.")
    if verdict:
        source.compared.add(pool.arrangement)
    return pool


def make_copies(source: OpenEnv, lanes: int) -> SplitPool:
    if source.kind == "vector":
        return around(source, VectorPool(source.env, source.layouts))
    form, timeout = source.form, source.settings.worker_timeout
    if source.maker is None:
        return around(source, local_pool([source.env], form, owned=False))
    workers, kept = _choose_workers(source, lanes)
    if lanes == 1 and not (workers or source.restarts.allowed or source.closed):
        # What can exist only once may be slow to connect, or never let go.
        return around(source, local_pool([source.env], form, owned=False))
    source.close()
    # A restart costs every episode in its share.
    count = min(workers + kept, lanes) or (lanes if source.restarts.allowed else 1)
    shares: list[Share] = []
    # Rounding up makes the first share the largest, and that is where copies are compared.
    for start, stop in itertools.pairwise(-(-lanes * index // count) for index in range(count + 1)):
        if workers and not (kept and start == 0):
            shares.append(WorkerShare(slice(start, stop), source.maker, form, timeout))
        else:
            make = functools.partial(make_pool, source.maker, stop - start, form)
            shares.append(LocalShare(slice(start, stop), make, source.name, timeout))
    try:
        return SplitPool(source.name, form, shares, source.restarts)
    except Fault as fault:
        copies = f" One copy could be made, but upswing makes {lanes} here. {_ONE_COPY}" if lanes > 1 else ""
        raise Fault(f"{fault}{copies}").at(source.name, "while being copied") from fault.__cause__


def around(source: OpenEnv, pool: Any) -> SplitPool:
    """A pool of envs that are already made, and so cannot be made again."""
    share = LocalShare(slice(0, pool.lanes), lambda: pool, source.name, source.settings.worker_timeout)
    return SplitPool(source.name, source.form, [share], Restarts(0, source.restarts.possible))


def _choose_workers(source: OpenEnv, lanes: int) -> tuple[int, bool]:
    """How many workers to start, and whether this process steps a share beside them."""
    wanted = source.settings.workers
    if wanted and os.name != "posix":
        raise SettingError("Worker processes need Linux or macOS. Use workers=0.")
    if source.placement:
        return lanes if source.placement == "apart" else 0, False
    if wanted is not None:
        return wanted, False
    if source.restarts.allowed and _can_have_workers(source):
        # Only another process can crash or hang without ending the run.
        return lanes, False
    # A step of T seconds in k shares takes T/k + k·message, which is least at this k.
    seconds = source.step_seconds * lanes if source.has_spare_cores else 0
    shares = min(available_cores(), lanes, int(math.sqrt(seconds / _MESSAGE_SECONDS)))
    if shares < 2 or not _can_have_workers(source):
        return 0, False
    # One copy alone here would meet its first neighbour, unchecked, in an evaluation.
    kept = seconds < _QUICK_STEP_SECONDS and lanes > shares
    return shares - kept, kept


def _can_have_workers(source: OpenEnv) -> bool:
    return os.name == "posix" and source.kind != "vector" and source.maker is not None and source.maker.can_travel()


def _needs_comparing(source: OpenEnv, pool: SplitPool) -> bool:
    if pool.lanes == 1 or pool.arrangement in source.compared:
        return False
    if source.kind != "vector":
        return True
    # Other vector envs are one simulator, and running statistics mix the copies on purpose.
    has_copies = isinstance(getattr(source.env, "unwrapped", None), SyncVectorEnv | AsyncVectorEnv)
    return has_copies and not rescaling_wrappers(source.env)
