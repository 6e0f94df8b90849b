"""References, which name the user's code as `package.module:Name` or `file.py:Name`."""

import contextlib
import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cloudpickle

from upswing.core.errors import SettingError, describe_exception, nearest
from upswing.core.imports import file_of, watching_imports
from upswing.core.pinned_files import Loader, exists, source_of
from upswing.core.user_files import code_behind, locate, prefer_neighbours, with_neighbours

T = TypeVar("T")
RANDOM = "random"
"""The name of the controller or opponent that takes uniformly random legal actions."""
ZERO = "zero"
"""The name of the controller that does nothing: it takes the legal action that is nearest 0."""
_FILE_MODULE_PREFIX = "_upswing_file_"
_UNNAMED_PREFIX = "<python object "
_imported: dict[Path, tuple[dict[Path, bytes], ModuleType]] = {}
"""Each file's module, with the sources that it was made from."""


def is_reference(text: str) -> bool:
    location, _, name = text.rpartition(":")
    return bool(location) and all(part.isidentifier() for part in name.split("."))


def anchor(value: T, folder: Path = Path()) -> T | str:
    """Make a `file.py:Name` absolute, looking in `folder` first. Anything else is returned as it is."""
    if not (isinstance(value, str) and is_reference(value)):
        return value
    location, _, name = value.rpartition(":")
    if not location.endswith(".py"):
        return value
    path = Path(location).expanduser()
    return f"{(folder / path if (folder / path).exists() else path).resolve()}:{name}"


def load(value: object) -> Any:
    """The object that a reference names. An object that is not a string is returned as it is."""
    if not isinstance(value, str):
        return value
    if not is_reference(value):
        raise SettingError(f"'{value}' does not name any code. Write file.py:Name or package.module:Name.")
    location, _, name = value.rpartition(":")
    found: object = import_location(location)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [option for option in dir(found) if not option.startswith("_")]
            raise SettingError(f"{location} has no '{name}'. {nearest(part, public)}")
        found = getattr(found, part)
    return found


def load_users_files(names: list[str]) -> None:
    """Import the user's files among `names`, to see what they import. A failure is reported when the file is used."""
    for location in (name.rpartition(":")[0] for name in names):
        if locate(location)[1]:
            with contextlib.suppress(SettingError):
                import_location(location)


def import_location(location: str) -> ModuleType:
    """Import the part of a reference before the colon: a module or a file."""
    path = Path(location).expanduser().resolve() if location.endswith(".py") else None
    if path and not exists(path):
        raise SettingError(f"There is no file {path}.")
    try:
        with watching_imports():
            if not path:
                return importlib.import_module(location)
            prefer_neighbours(path)
            return _import_file(path)
    except Exception as error:
        raise SettingError(f"Importing {location} failed with {describe_exception(error)}") from error


def name_of(value: Any) -> str:
    """The reference that loads `value` in another process, or a placeholder where there is none."""
    if isinstance(value, str):
        return value
    if type(value).__name__ == "EnvSpec":
        return placeholder(value.id)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    module = sys.modules.get(getattr(value, "__module__", ""))
    # Importing a script again would run it again, so nothing in __main__ has a name.
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not value:
        return placeholder(name.rpartition(".")[2])
    return f"{module.__file__ if module.__name__.startswith(_FILE_MODULE_PREFIX) else module.__name__}:{name}"


def placeholder(name: str) -> str:
    return f"{_UNNAMED_PREFIX}{name}>"


def is_placeholder(value: object) -> bool:
    """Whether `value` is the text that `name_of` gives for an object that cannot be imported."""
    return isinstance(value, str) and value.startswith(_UNNAMED_PREFIX)


def short_name(value: object) -> str:
    """The name of `value` without its file or module, for messages and folders."""
    return name_of(value).removeprefix(_UNNAMED_PREFIX).removesuffix(">").rpartition(":")[2]


def _import_file(path: Path) -> ModuleType:
    """Import a file once per version of it and of what it imports. It finds its neighbours as with `python file.py`."""
    sources = {file: source_of(file) for file in with_neighbours(path)}
    if path in _imported:
        earlier, module = _imported[path]
        changed = {file for file, source in earlier.items() if not exists(file) or source_of(file) != source}
        if not changed and sources.keys() <= earlier.keys():
            return module
        if changed - {path}:
            # The modules beside a changed one may hold its old values. Other packages stay, as others may use them.
            folders = {path.parent, *(file.parent for file in changed)}
            _forget_modules({file for file in earlier if any(map(file.is_relative_to, folders))})
    name = _FILE_MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:16]
    spec = importlib.util.spec_from_file_location(name, path, loader=Loader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    # No other process can import this name, so a worker must be sent the code itself.
    cloudpickle.register_pickle_by_value(module)
    elsewhere = {file: source_of(file) for code in code_behind([f"{path}:"]) for file in code.files}
    _imported[path] = elsewhere | sources, module
    return module


def _forget_modules(files: set[Path]) -> None:
    names = tuple(file.name for file in files)
    for name, module in list(sys.modules.items()):
        place = file_of(module)
        if name != "__main__" and place.endswith(names) and (Path(place) in files or Path(place).resolve() in files):
            del sys.modules[name]
