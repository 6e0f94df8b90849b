"""Workers that start before they are known to be needed, on a core that is idle while this process imports JAX."""

import contextlib
import gc
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import gymnasium

from upswing.core.child import Child, inherited_variables
from upswing.core.garbage import importing_libraries
from upswing.core.machine import available_cores
from upswing.core.pinned_files import inherit_pins

# By the system's loader, by Python, or by a library as it is imported.
_READ_AT_THE_START = re.compile(r"(DY)?LD_|PYTHON(?!PATH)|MUJOCO_|OMP_|OPENBLAS_|MKL_|.*_THREADS$")
_spares: list[Child] = []


@contextlib.contextmanager
def spare_workers(env: object) -> Iterator[Callable[[], None]]:
    """Gives a function that starts a spare, if `env` may have a use for one. Those not taken end with the block."""
    # Only Gymnasium's own envs are imported in advance, since a user's module may do anything when it is.
    entry_point = str(getattr(gymnasium.registry.get(str(env)), "entry_point", ""))
    module = entry_point.partition(":")[0] if entry_point.startswith("gymnasium.") else "gymnasium"
    may_pay = os.name == "posix" and available_cores() > 1 and "classic_control" not in module

    def start() -> None:
        if may_pay:
            _spares.append(Child(__name__))
            _spares[-1].send(module)

    try:
        yield start
    finally:
        while _spares:
            _spares.pop().stop(patience=0)


def take_spare() -> Child | None:
    """The oldest spare, if it can be made like a worker that starts now. A user's module may have changed much."""
    if not _spares or _read_at_the_start(_spares[0].variables) != _read_at_the_start(now := inherited_variables()):
        return None
    _spares[0].send((now, Path.cwd()))
    return _spares.pop(0)


def _read_at_the_start(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if _READ_AT_THE_START.match(name)}


def serve(connection: Connection) -> None:
    with importing_libraries():
        from upswing.envs.host import shards

        # The parent meets the same error, and explains it.
        with contextlib.suppress(Exception):
            importlib.import_module(connection.recv())
    # No object is the user's yet, and the exit is quicker for not searching these.
    gc.freeze()
    variables, folder = connection.recv()
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.path[:] = variables["PYTHONPATH"].split(os.pathsep)
    inherit_pins()
    shards.serve(connection)
