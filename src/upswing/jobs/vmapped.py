"""Seeds of one config as one vmapped program. Each keeps its own loop for evaluating, saving and stopping."""

import contextlib
import sys
from pathlib import Path

from upswing.core.errors import UpswingError
from upswing.jobs.job import Job, OnProgress, SeedResult
from upswing.training.lockstep import Lockstep
from upswing.training.loop import Loop
from upswing.training.train import reopen_run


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
