"""Giving jobs to an executor, with one progress display for them all and a record of each failure."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from upswing.core.errors import SettingError, StorageError, UpswingError, import_extra
from upswing.core.machine import available_cores, available_memory
from upswing.jobs.job import Executor, Job, SeedResult
from upswing.jobs.local import LocalExecutor
from upswing.jobs.vmapped import VmappedExecutor
from upswing.settings.fields import Setting
from upswing.storage import run_folder
from upswing.training.progress import Show, show_progress
from upswing.training.signals import Terminated, stop_signals

if TYPE_CHECKING:
    from distributed import Client

Scheduler: TypeAlias = "str | Client | None"
"""A Dask scheduler's address, a client that is connected to one, or None for this machine."""

_WORKERS = Setting("workers", int, True, None, "", {"at_least": 1, "at_most": 1024})
# A process with JAX, an env and a run of the usual size.
_BYTES_PER_RUN = 10**9
_log = logging.getLogger("upswing")


class Runner:
    """Starts and collects jobs, and shows their steps added up.

    If the jobs `are_seeds` of one config, it also shows their mean return, and the caller reports their errors.
    """

    def __init__(self, executor: Executor, show: Show, are_seeds: bool) -> None:
        self.executor, self._show, self._are_seeds = executor, show, are_seeds
        self.pending: dict[Path, int] = {}
        """The jobs that have not been collected, and the steps that each is to take."""
        self.after_progress: Callable[[], None] = lambda: None
        """Called whenever a run has advanced or ended."""
        self._refused: list[SeedResult] = []
        self._steps_done = 0
        self._steps: dict[Path, int] = {}
        self._returns: dict[Path, float] = {}

    def start(self, job: Job, steps: int) -> None:
        self.pending[job.folder] = steps
        try:
            self.executor.submit(job)
        except StorageError as error:
            self.refuse(job.folder, steps, str(error))

    def refuse(self, folder: Path, steps: int, error: str) -> None:
        """Have a run that cannot start collected as one that failed."""
        self.pending[folder] = steps
        self._refused.append(SeedResult(folder, error=error))

    def collect(self) -> SeedResult:
        """Wait for any job to end. If it failed, its folder says so afterwards."""
        result = self._refused.pop() if self._refused else self.executor.collect(self._on_progress)
        self._steps.pop(result.folder, None)
        self.count(self.pending.pop(result.folder))
        if result.error:
            run_folder.record_failure(result.folder, result.error)
            if not self._are_seeds:
                _log.warning(f"{result.folder} failed: {result.error}")
        return result

    def count(self, steps: int) -> None:
        """Add steps to the display that are done, or that will never be taken."""
        self._steps_done += steps
        self.after_progress()
        mean_return = sum(self._returns.values()) / len(self._returns) if self._returns else math.nan
        self._show(self._steps_done + sum(self._steps.values()), mean_return)

    def _on_progress(self, runs: Mapping[Path, tuple[int, float]]) -> None:
        for folder, (step, recent_return) in runs.items():
            # The last step counts only when the run has been scored and collected.
            self._steps[folder] = min(step, self.pending[folder] - 1)
            if self._are_seeds and not math.isnan(recent_return):
                self._returns[folder] = recent_return
        self.count(0)


@contextlib.contextmanager
def open_executor(workers: int | None, scheduler: Scheduler, vmap: bool = False) -> Iterator[Executor]:
    """The executor for these options. Left out, `workers` is as many processes as the cores and the memory allow."""
    workers = _WORKERS.parse(workers)
    if workers and scheduler is not None:
        raise SettingError("Give workers or scheduler, not both: a cluster does one run on each of its threads.")
    with connect(scheduler) as client:
        if client is not None:
            from upswing.jobs.cluster import ClusterExecutor

            executor: Executor = ClusterExecutor(client)
        elif vmap:
            executor = VmappedExecutor()
        else:
            executor = LocalExecutor(workers or min(available_cores(), max(available_memory() // _BYTES_PER_RUN, 1)))
        with contextlib.closing(executor):
            yield executor


def connect(scheduler: Scheduler) -> "contextlib.AbstractContextManager[Client | None]":
    """A Dask client for `scheduler`, if there is one. A client that the user gave stays open afterwards."""
    if scheduler is None:
        return contextlib.nullcontext()
    distributed = import_extra("distributed", "dask", "A scheduler")
    if isinstance(scheduler, distributed.Client):
        return contextlib.nullcontext(scheduler)
    try:
        return contextlib.closing(distributed.Client(scheduler, set_as_default=False))
    except (OSError, ValueError, TypeError) as error:
        raise UpswingError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from error


@contextlib.contextmanager
def open_runner(
    executor: contextlib.AbstractContextManager[Executor],
    title: str,
    steps: int,
    progress: bool,
    are_seeds: bool = False,
    advice: Callable[[], str] = lambda: "Interrupted. Run the same command again to continue.",
) -> Iterator[Runner]:
    """A runner for jobs of `steps` steps in all. After an interruption the runs save, and then `advice` is logged."""
    try:
        with stop_signals(), show_progress(title, max(steps, 1), progress and steps > 0) as show, executor as opened:
            yield Runner(opened, show, are_seeds)
    except (KeyboardInterrupt, Terminated):
        _log.warning(advice())
        raise
