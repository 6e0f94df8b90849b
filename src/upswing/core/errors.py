"""Errors that a user can fix, and the helpers that word them."""

import difflib
import importlib
import traceback
from collections.abc import Iterable
from types import ModuleType


class UpswingError(Exception):
    """A problem whose message names the cause and the fix. The command line prints it with no traceback."""


class SettingError(UpswingError, ValueError):
    """An unknown name, or a value that is not allowed."""


class MissingKeyError(SettingError):
    """A key that was asked for, and that the observation lacks. Its attribute `key` says which."""

    key: str


class EnvError(UpswingError):
    """An env that cannot be made, or that broke its contract."""


class StorageError(UpswingError):
    """A file that cannot be read or written."""


class DivergenceError(UpswingError):
    """An update left numbers that are not finite in the networks."""


def nearest(name: str, options: Iterable[str]) -> str:
    """A sentence that offers the valid name closest to `name`."""
    by_lowercase = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0)
    return f"Did you mean '{by_lowercase[matches[0]]}'?" if matches else ""


def describe_exception(error: BaseException) -> str:
    """One line on an exception from the user's code, with the place that raised it."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if "site-packages" not in frame.filename and not frame.filename.startswith("<")]
    place = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in (own or frames)[-1:])
    summary = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {summary}{place}"


def missing_extra(purpose: str, extra: str) -> str:
    """The message that tells the user to install an optional dependency."""
    return f"{purpose} needs the '{extra}' extra. In upswing's folder, run: pip install \".[{extra}]\""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UpswingError(missing_extra(purpose, extra)) from error
