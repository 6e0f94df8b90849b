"""Runs in worker processes. Each process takes runs in turn, and so compiles a shape once."""

import collections
import contextlib
import logging
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from upswing.core.child import Child
from upswing.core.watchdog import stalled
from upswing.jobs.result import SeedResult
from upswing.training.train import reopen_run

Note = Callable[[Path, int, float], None]
"""Takes a run's folder, its step count and its recent return."""

_SAVING_SECONDS, _STALLED_SAVING_SECONDS, _WATCH_SECONDS = 60.0, 5.0, 0.5
# A process keeps every program that it has compiled, so it is replaced now and then.
_RUNS_PER_PROCESS = 100
# Each process has one core, and none may take the whole of an accelerator's memory.
_VARIABLES = {"PJRT_NPROC": "1", "OMP_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class RunPool:
    """With `exact`, a run that cannot resume bit for bit starts again."""

    def __init__(self, slots: int, note: Note, exact: bool = False, launch: Callable[..., Child] = Child) -> None:
        self.slots, self._note, self._exact, self._launch = slots, note, exact, launch
        self._waiting: collections.deque[tuple[Path, dict[str, Any]]] = collections.deque()
        self._busy: dict[Any, tuple[Child, Path]] = {}
        self._runs: dict[Child, int] = {}

    def submit(self, folder: Path, changes: dict[str, Any]) -> None:
        """Queue the run whose config.toml is in `folder`."""
        self._waiting.append((folder, changes))
        self._dispatch()

    def collect(self) -> SeedResult:
        """Wait for any run to end."""
        while True:
            ready = wait(list(self._busy), _WATCH_SECONDS)
            for connection, (child, folder) in self._busy.items():
                message = self._receive(child, folder) if connection in ready else self._end_if_stalled(child, folder)
                if message is None:
                    continue
                if not isinstance(message, SeedResult):
                    self._note(folder, *message)
                    continue
                del self._busy[connection]
                if self._runs.get(child) == _RUNS_PER_PROCESS:
                    self._retire(child)
                self._dispatch()
                return message

    def close(self) -> None:
        """Runs that are under way save and stop."""
        for child, _ in self._busy.values():
            child.process.terminate()
        for child in self._runs:
            child.connection.close()
        for child in self._runs:
            child.stop(_SAVING_SECONDS)

    def _dispatch(self) -> None:
        while self._waiting and len(self._busy) < self.slots:
            idle = (child for child in self._runs if child.connection not in self._busy)
            child = next(idle, None) or self._launch(__name__, **_VARIABLES)
            self._runs[child] = self._runs.get(child, 0) + 1
            folder, changes = self._waiting.popleft()
            self._busy[child.connection] = child, folder
            child.send((folder, changes, self._exact))

    def _receive(self, child: Child, folder: Path) -> Any:
        try:
            return child.connection.recv()
        except (EOFError, ConnectionError):
            inside = f" inside {call.name}" if (call := child.status.read()) else ""
            return SeedResult(folder, error=f"Its process {self._retire(child)}{inside}.")

    def _end_if_stalled(self, child: Child, folder: Path) -> SeedResult | None:
        """A run cannot time out an env that it steps in its own process."""
        call = child.status.read()
        if call is None or call.seconds < call.patience:
            return None
        child.process.terminate()
        self._retire(child, _STALLED_SAVING_SECONDS)
        return SeedResult(folder, error=f"{call.name} {stalled(call.patience)}")

    def _retire(self, child: Child, patience: float = 1) -> str:
        del self._runs[child]
        return child.stop(patience)


def serve(connection: Connection) -> None:
    # The parent says how to continue all its runs at once.
    logging.getLogger("upswing").addFilter(lambda record: not record.getMessage().startswith("Interrupted."))
    while True:
        folder, changes, exact = connection.recv()
        try:
            with contextlib.ExitStack() as resources:
                loop = reopen_run(folder, changes, resources, has_spare_cores=False, exact=exact)
                result = SeedResult(folder, loop.run(None, lambda *position: connection.send(position)).score)
        except Exception as error:
            result = SeedResult.failed(folder, error)
        connection.send(result)
