"""Runs under way on an executor, with one progress display for them all."""

import contextlib
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from upswing.jobs.result import SeedResult
from upswing.storage import run_folder
from upswing.studies.executor import Executor, open_executor
from upswing.studies.recipe import Recipe
from upswing.training.progress import Show, show_progress
from upswing.training.signals import Terminated, stop_signals

_log = logging.getLogger("upswing")


class Batch:
    executor: Executor

    def __init__(self, show: Show) -> None:
        self._show, self._steps_done = show, 0
        self._steps: dict[Path, int] = {}
        self._refused: list[SeedResult] = []
        self.budgets: dict[Path, int] = {}
        """The runs that have not ended, and the steps that each is to take."""

    def start(self, folder: Path, recipe: Recipe, seed: int) -> None:
        recipe.prepare(folder, seed)
        self.budgets[folder] = recipe.config.run.steps
        self.executor.submit(folder, recipe)

    def refuse(self, folder: Path, steps: int, error: str) -> None:
        """A run that cannot start is collected as one that failed."""
        self.budgets[folder] = steps
        self._refused.append(SeedResult(folder, error=error))

    def collect(self) -> SeedResult:
        result = self._refused.pop() if self._refused else self.executor.collect()
        self._steps.pop(result.folder, None)
        self.count(self.budgets.pop(result.folder))
        if result.error:
            run_folder.record_failure(result.folder, result.error)
            _log.warning(f"{result.folder} failed: {result.error}")
        return result

    def count(self, steps: int) -> None:
        """Steps that are done, or that will never be taken."""
        self._steps_done += steps
        self._show(self._steps_done + sum(self._steps.values()), math.nan)

    def note(self, folder: Path, step: int, recent_return: float) -> None:
        self._steps[folder] = min(step, self.budgets[folder] - 1)
        self.count(0)


@contextlib.contextmanager
def open_batch(title: str, steps: int, workers: Any, scheduler: Any, progress: bool) -> Iterator[Batch]:
    try:
        with stop_signals(), show_progress(title, max(steps, 1), progress and steps > 0) as show:
            batch = Batch(show)
            with open_executor(workers, scheduler, batch.note) as batch.executor:
                yield batch
    except (KeyboardInterrupt, Terminated):
        _log.warning("Interrupted. Run the same command again to continue.")
        raise
