"""Workers that start before they are known to be needed, on a core that is idle while this process imports JAX."""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import gymnasium

from upswing.core.child import Child, catch_up, surroundings
from upswing.core.garbage import importing_libraries
from upswing.core.machine import available_cores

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
    """The oldest spare, which from now on is like a worker that has just been started."""
    if not _spares:
        return None
    _spares[0].send(surroundings())
    return _spares.pop(0)


def serve(connection: Connection) -> None:
    with importing_libraries():
        from upswing.envs.host import shards

        # The parent meets the same error, and explains it.
        with contextlib.suppress(Exception):
            importlib.import_module(connection.recv())
    catch_up(connection.recv())
    shards.serve(connection)
