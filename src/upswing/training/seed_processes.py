"""Seeds as one process per core. Each process takes seeds in turn, and so compiles once."""

import contextlib
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from upswing.core.child import Child, available_cores
from upswing.training.progress import Show
from upswing.training.seed_result import SeedResult, Tally
from upswing.training.train import reopen

_SAVING_SECONDS = 60.0
# Each process has one core, and none may take the whole of an accelerator's memory.
_VARIABLES = {"PJRT_NPROC": "1", "OMP_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def run_in_processes(folders: list[Path], changes: dict[str, Any], show: Show) -> list[SeedResult]:
    waiting, tally = list(reversed(folders)), Tally(show)
    results: list[SeedResult] = []
    busy: dict[Any, tuple[Child, Path]] = {}
    children: list[Child] = []

    def assign(child: Child | None) -> None:
        if not waiting:
            return
        if child is None:
            children.append(child := Child(__name__, **_VARIABLES))
        busy[child.connection] = child, waiting[-1]
        child.send((waiting.pop(), changes))

    try:
        for _ in range(available_cores()):
            assign(None)
        while busy:
            for connection in wait(list(busy)):
                child, folder = busy[connection]
                try:
                    message, survivor = child.connection.recv(), child
                except (EOFError, ConnectionError):
                    message, survivor = SeedResult(folder, error=f"Its process {child.stop(1)}."), None
                if isinstance(message, SeedResult):
                    results.append(message)
                    del busy[connection]
                    assign(survivor)
                else:
                    tally.note(folder, *message)
                    tally.show()
    finally:
        for child, _ in busy.values():
            child.process.terminate()
        for child in children:
            child.connection.close()
        for child in children:
            child.stop(_SAVING_SECONDS)
    return results


def serve(connection: Connection) -> None:
    while True:
        folder, changes = connection.recv()
        try:
            with contextlib.ExitStack() as resources:
                loop = reopen(folder, changes, None, resources, has_spare_cores=False)
                result = SeedResult(folder, loop.run(None, lambda *position: connection.send(position)).score)
        except Exception as error:
            result = SeedResult.failed(folder, error)
        connection.send(result)
