"""Where runs are done: in processes on this machine, or on a Dask cluster."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from upswing.core.errors import SettingError, import_extra
from upswing.core.machine import available_cores, available_memory
from upswing.jobs.local import Note, RunPool
from upswing.jobs.result import SeedResult
from upswing.settings.fields import Setting
from upswing.storage import run_folder
from upswing.studies.recipe import Recipe

_WORKERS = Setting("workers", int, True, None, "", {"at_least": 1, "at_most": 1024})
# A process with JAX, an env and a run of the usual size.
_BYTES_PER_RUN = 7 * 10**8


class Executor(Protocol):
    @property
    def slots(self) -> int:
        """How many runs it does at once."""

    def submit(self, folder: Path, recipe: Recipe) -> None: ...

    def collect(self) -> SeedResult:
        """Wait until some run has ended and its files are in its folder."""

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(self, slots: int, note: Note) -> None:
        if os.name != "posix":
            raise SettingError("Studies run in worker processes, which need Linux or macOS.")
        self.slots, self._pool = slots, RunPool(slots, note, exact=True)
        self._recipes: dict[Path, Recipe] = {}

    def submit(self, folder: Path, recipe: Recipe) -> None:
        self._recipes[folder] = recipe
        self._pool.submit(folder, recipe.config.unnamed())

    def collect(self) -> SeedResult:
        result = self._pool.collect()
        if self._recipes[result.folder].files_have_changed():
            raise SettingError(
                "A file that the runs depend on was changed while they ran, so they were stopped. Run the command "
                "again: to continue if you undo the change, or to start those runs afresh if you keep it."
            )
        del self._recipes[result.folder]
        return result

    def close(self) -> None:
        self._pool.close()
        # These may have read either version of a file.
        for folder, recipe in self._recipes.items():
            if recipe.files_have_changed():
                run_folder.clear(folder, keep_config=True)


@contextlib.contextmanager
def open_executor(workers: Any, scheduler: Any, note: Note) -> Iterator[Executor]:
    workers = _WORKERS.parse(workers)
    executor: Executor
    if scheduler is None:
        fitting = min(available_cores(), max(available_memory() // _BYTES_PER_RUN, 1))
        executor = LocalExecutor(workers or fitting, note)
    elif workers:
        raise SettingError("Give workers or scheduler, not both: a cluster does one run on each of its threads.")
    else:
        import_extra("distributed", "dask", "A scheduler")
        from upswing.studies.cluster import ClusterExecutor

        executor = ClusterExecutor(scheduler)
    with contextlib.closing(executor):
        yield executor
