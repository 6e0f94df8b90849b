"""A number for each live copy of an env that asks for one, from which it can choose its own port or file.

Each number is a lock on a file. So no two processes of one user share a number, and one that dies frees its own.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable

import filelock
import platformdirs

ARGUMENT = "copy_index"
_held: dict[int, tuple[object, filelock.BaseFileLock]] = {}


def is_asked_for(creator: Callable[..., object]) -> bool:
    try:
        return ARGUMENT in inspect.signature(creator).parameters
    except ValueError:  # A class from a C extension has no signature.
        return False


def make_numbered(make: Callable[..., object]) -> object:
    """Make an env with the lowest free index, which is its own until `release`."""
    index, lock = _claim()
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(lock.release)
        env = make(**{ARGUMENT: index})
        on_failure.pop_all()
    core = getattr(env, "unwrapped", env)
    _held[id(core)] = core, lock
    return env


def release(env: object) -> None:
    if held := _held.pop(id(getattr(env, "unwrapped", env)), None):
        held[1].release()


def _claim() -> tuple[int, filelock.BaseFileLock]:
    folder = platformdirs.user_cache_path("upswing") / "copies"
    folder.mkdir(parents=True, exist_ok=True)
    for index in itertools.count():
        lock = filelock.FileLock(folder / str(index), thread_local=False)
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
            break
    return index, lock
