"""Seeds of one config as one vmapped program. Each keeps its own loop for evaluating, saving and stopping."""

import contextlib
import functools
import operator
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from upswing.collect.compiled import CompiledCollector, scan_envs
from upswing.core.clock import Clock
from upswing.core.errors import SettingError, UpswingError
from upswing.core.programs import Program
from upswing.envs.compiled.env import CompiledEnv
from upswing.jobs.job import Job, OnProgress, SeedResult
from upswing.learning.learner import learn_traced
from upswing.training.iteration import account, collect_and_learn, make_plan
from upswing.training.loop import Loop
from upswing.training.train import reopen_run


@functools.partial(jax.jit, static_argnums=(0, 1))
def _iterate(env: CompiledEnv, steps: int, learners: PyTree, envs: PyTree, plans: PyTree) -> PyTree:
    """Each of the last three arguments has a leading axis of seeds."""
    collect, learn = functools.partial(scan_envs, env, steps), lambda name, *arguments: learn_traced(*arguments)
    return jax.vmap(functools.partial(collect_and_learn, collect, learn))(learners, envs, plans)


class Lockstep:
    """Advances the loops of several seeds together. The slice of a seed that has ended runs on, and is ignored."""

    def __init__(self, loops: list[Loop]) -> None:
        self._loops, self._clock, first = loops, Clock(), loops[0].config
        if any(loop.config.stored() | {"seed": first.run.seed} != first.stored() for loop in loops):
            raise SettingError("These seeds no longer have the same settings, so they cannot be vmapped.")
        self._program = Program(_iterate, self._clock, *_collector(loops[0]).scan.static)
        own = ((loop.state.learners, loop.state.collector) for loop in loops)
        self._states = jax.tree.map(lambda *arrays: jnp.stack(arrays), *own)

    def advance(self, running: list[Loop]) -> list[Callable[[], None]]:
        """Run one iteration. For each `running` loop, give the call that has it accept the result, or raise."""
        before = self._clock.seconds()
        with self._clock.measure("learning"):
            plans = jax.tree.map(lambda *arrays: np.stack(arrays), *(make_plan(x.engine, x.state) for x in self._loops))
            scanned, updates = self._program(*self._states, plans)
            self._states = {name: update.state for name, update in updates.items()}, scanned.state
            outputs = jax.device_get((scanned, updates))
        for part in ("learning", "compiling"):
            for loop in running:
                loop.engine.clock.add(part, self._clock.seconds()[part] - before[part])
        return [functools.partial(_accept, loop, outputs, self._loops.index(loop)) for loop in running]


def _collector(loop: Loop) -> CompiledCollector:
    assert isinstance(loop.engine.collector, CompiledCollector)
    return loop.engine.collector


def _accept(loop: Loop, outputs: PyTree, index: int) -> None:
    scanned, updates = jax.tree.map(operator.itemgetter(index), outputs)
    loop.accept(*account(loop.engine, loop.state, _collector(loop).inspect(scanned, loop.state.step), updates))


class VmappedExecutor:
    """Trains all the jobs that are waiting, together and in this process, when a result is first asked for."""

    slots = sys.maxsize

    def __init__(self) -> None:
        self._waiting: list[Job] = []
        self._results: list[SeedResult] = []

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def collect(self, on_progress: OnProgress) -> SeedResult:
        jobs, self._waiting = self._waiting, []
        running: dict[Path, Loop] = {}
        with contextlib.ExitStack() as resources:
            for job in jobs:
                try:
                    running[job.folder] = reopen_run(job.folder, job.changes, resources, exact=job.exact)
                except UpswingError as error:
                    self._results.append(SeedResult.failed(job.folder, error))
            try:
                if running:
                    self._train(running, on_progress)
            except BaseException as error:
                for loop in running.values():
                    loop.rescue(error)
                raise
        return self._results.pop()

    def close(self) -> None:
        """No run is under way outside `collect`."""

    def _train(self, running: dict[Path, Loop], on_progress: OnProgress) -> None:
        """Advance the loops together, and take each out of `running` as it ends."""
        lockstep, accepts = Lockstep(list(running.values())), [lambda: None] * len(running)
        while True:
            advanced = dict(running)
            for (folder, loop), accept in zip(advanced.items(), accepts, strict=True):
                try:
                    accept()
                    if outcome := loop.outcome:
                        self._results.append(SeedResult(folder, loop.finish(outcome).score))
                        del running[folder]
                except UpswingError as error:
                    loop.rescue(error)
                    self._results.append(SeedResult.failed(folder, error))
                    del running[folder]
            on_progress({folder: (loop.state.step, loop.recent_return) for folder, loop in advanced.items()})
            if not running:
                return
            accepts = lockstep.advance(list(running.values()))
