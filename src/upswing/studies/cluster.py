"""Runs on a Dask cluster. The user's files go out and the run's files come back, so no disk need be shared."""

import concurrent.futures
import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import distributed

import upswing
from upswing.core.child import Child
from upswing.core.errors import UpswingError, describe_exception
from upswing.jobs.local import RunPool
from upswing.jobs.result import SeedResult
from upswing.settings.run import PATH_SETTINGS
from upswing.storage import run_folder
from upswing.storage.config_file import read_config
from upswing.storage.files import write_atomically, writing
from upswing.storage.policy_file import rename_network
from upswing.studies.recipe import Recipe

Files = dict[str, bytes]
"""By name. A run's are in the order of `run_folder.own_files`."""

_POLLING_SECONDS, _SAVING_SECONDS = 0.2, 30.0
_tasks_to_stop: set[str] = set()
"""On a worker."""


class Cargo(NamedTuple):
    """What the runs of one recipe share. Paths are the client's, and a worker rebuilds them under a folder."""

    version: str
    files: Files
    cwd: str
    import_roots: list[str]
    objects: dict[str, bytes]


class _Pickled:
    """Becomes its object in the process that it is sent to, which alone can import the user's files."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self.content,)


class ClusterExecutor:
    def __init__(self, scheduler: Any) -> None:
        self._own_client = not isinstance(scheduler, distributed.Client)
        try:
            self._client = distributed.Client(scheduler, set_as_default=False) if self._own_client else scheduler
        except (OSError, ValueError, TypeError) as error:
            raise UpswingError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from error
        self._done = distributed.as_completed(loop=self._client.loop)
        self._runs: dict[Any, Path] = {}
        self._cargo: dict[str, Any] = {}

    @property
    def slots(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def submit(self, folder: Path, recipe: Recipe) -> None:
        objects = {name: cloudpickle.dumps(value) for name, value in recipe.config.unnamed().items()}
        key = repr((recipe.files, objects))
        if key not in self._cargo:
            files = {str(file): file.read_bytes() for file in recipe.files}
            cargo = Cargo(upswing.__version__, files, str(Path.cwd()), [str(c.root) for c in recipe.code], objects)
            # Scattered data is lost with its worker, but a task's result is computed again.
            self._cargo[key] = self._client.submit(cloudpickle.loads, cloudpickle.dumps(cargo), pure=False)
        future = self._client.submit(run_on_worker, self._cargo[key], _read(folder), pure=False)
        self._runs[future] = folder
        self._done.add(future)

    def collect(self) -> SeedResult:
        future = next(self._done)
        folder = self._runs.pop(future)
        try:
            score, error, files = future.result()
        except (concurrent.futures.CancelledError, distributed.client.FutureCancelledError) as lost:
            raise UpswingError("The Dask scheduler was lost. Run the command again to continue.") from lost
        except Exception as failure:
            return SeedResult(folder, error=f"The cluster could not run it: {describe_exception(failure)}")
        finally:
            future.release()
        _store(folder, files)
        return SeedResult(folder, score, error)

    def close(self) -> None:
        """Runs that are under way save and stop, and their files come back."""
        try:
            # The scheduler may have gone, and its workers then stop by themselves.
            with contextlib.suppress(OSError):
                if self._client.status == "running" and self._runs:
                    self._stop_runs()
        finally:
            if self._client.status == "running":
                self._client.cancel([*self._runs, *self._cargo.values()])
            if self._own_client:
                self._client.close()

    def _stop_runs(self) -> None:
        assigned = {key for keys in self._client.processing().values() for key in keys}
        started = {future for future in self._runs if future.key in assigned or future.done()}
        self._client.cancel(list(self._runs.keys() - started))
        self._client.run(_stop_tasks, [future.key for future in started], on_error="ignore")
        deadline = time.monotonic() + _SAVING_SECONDS
        for future in started:
            # A run that does not come back keeps the files that it had.
            with contextlib.suppress(Exception, concurrent.futures.CancelledError):
                _store(self._runs[future], future.result(max(deadline - time.monotonic(), 1))[2])


def run_on_worker(cargo: Cargo, files: Files) -> tuple[float | None, str | None, Files]:
    """In a process of its own, which a crashing simulator cannot take the worker down with."""
    if cargo.version != upswing.__version__:
        return None, f"The worker has upswing {upswing.__version__}, and the client {cargo.version}.", {}
    with tempfile.TemporaryDirectory(prefix="upswing-") as scratch:
        folder, mirror = Path(scratch, "run").resolve(), Path(scratch, "files").resolve()

        def here(path: str) -> Path:
            return mirror / path.lstrip("/")

        for path, content in [
            *((here(p), c) for p, c in cargo.files.items()),
            *((folder / n, c) for n, c in files.items()),
        ]:
            write_atomically(path, content)
        here(cargo.cwd).mkdir(parents=True, exist_ok=True)
        stored = read_config(folder / run_folder.CONFIG)
        paths = {name: stored[name] for name in PATH_SETTINGS if stored.get(name, "").startswith("/")}
        search = os.pathsep.join([*(str(here(root)) for root in cargo.import_roots), *map(os.path.abspath, sys.path)])
        with (
            _launcher(cwd=here(cargo.cwd), PYTHONPATH=search) as launch,
            contextlib.closing(RunPool(1, lambda *position: None, exact=True, launch=launch)) as pool,
        ):
            objects = {name: _Pickled(content) for name, content in cargo.objects.items()}
            pool.submit(folder, {name: str(here(path)) for name, path in paths.items()} | objects)
            result = pool.collect()
        for file in run_folder.own_files(folder) if "network" in paths else ():
            if file.suffix == ".safetensors" and file.name != run_folder.CHECKPOINT:
                rename_network(file, paths["network"])
        return result.score, result.error and result.error.replace(str(mirror), ""), _read(folder)


def _stop_tasks(keys: list[str]) -> None:
    _tasks_to_stop.update(keys)


@contextlib.contextmanager
def _launcher(**options: Any) -> Iterator[Callable[..., Child]]:
    """Starts processes that stop when the client asks, or has gone. Dask itself lets a cancelled task run on."""
    worker, children, ended = distributed.get_worker(), list[Child](), threading.Event()
    task = worker.state.tasks[worker.get_current_task()]

    def launch(module: str, **variables: Any) -> Child:
        children.append(Child(module, **options, **variables))
        return children[-1]

    def watch() -> None:
        while not (children and (task.key in _tasks_to_stop or task.state == "cancelled")):
            if ended.wait(_POLLING_SECONDS):
                return
        children[-1].process.terminate()
        if not ended.wait(_SAVING_SECONDS):
            children[-1].process.kill()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield launch
    finally:
        ended.set()


def _read(folder: Path) -> Files:
    return {file.name: file.read_bytes() for file in run_folder.own_files(folder)}


def _store(folder: Path, files: Files) -> None:
    """Make the folder what the worker's was, but for the config, whose paths are the worker's there."""
    with run_folder.locked(folder), writing(folder):
        for file in run_folder.own_files(folder) if files else ():
            if file.name not in files:
                file.unlink()
        # The summary marks a run as ended, so it comes last.
        for name in reversed(files):
            if name != run_folder.CONFIG:
                write_atomically(folder / Path(name).name, files[name])
