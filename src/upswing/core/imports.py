"""What one of the user's files imports: read from its source, and seen as it loads."""

import ast
import contextlib
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

_BY_NAME, _BY_PATH = ("import_module", "__import__"), ("spec_from_file_location", "SourceFileLoader")
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
_seen: dict[Path, set[str]] = {}


class Imports(NamedTuple):
    """Modules by name. A relative one starts with dots."""

    stated: frozenset[str]
    called: frozenset[str]
    """By `import_module` with a literal name."""
    prefixes: frozenset[str]
    """How each name that the file computes begins, which may be with nothing."""
    words: frozenset[str]
    """The file's strings, one of which may complete such a name."""

    def possible(self, words: Iterable[str] = ()) -> set[str]:
        guesses = {prefix + word for prefix in self.prefixes for word in (*self.words, *words)}
        return {*self.stated, *filter(_is_module_name, self.called | guesses)}


@functools.cache
def read_imports(source: bytes) -> Imports:
    """An import in a function counts too, whether or not it ever runs."""
    stated, called, prefixes, words = set[str](), set[str](), set[str](), set[str]()
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Importing the file reports this, if it is ever imported.
        nodes = []
    for node in nodes:
        if isinstance(node, ast.Import):
            stated |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            stated |= {package + alias.name for alias in node.names}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
        elif isinstance(node, ast.Call) and (arguments := [*node.args, *(word.value for word in node.keywords)]):
            function = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if function in _BY_NAME:
                (called if isinstance(arguments[0], ast.Constant) else prefixes).add(_beginning(arguments[0]))
            elif function in _BY_PATH:
                prefixes.add("")
    return Imports(*map(frozenset, (stated, called, prefixes, words)))


@contextlib.contextmanager
def watching_imports() -> Iterator[None]:
    sys.meta_path.insert(0, watcher := _Watcher())
    try:
        yield
    finally:
        sys.meta_path.remove(watcher)


def seen_importing(file: Path) -> set[str]:
    return _seen.get(file.resolve(), set())


def held_by(file: Path) -> set[str]:
    """The user's modules behind a loaded file's globals, by name or else by path. Nobody need have seen it load."""
    found: set[str] = set()
    for holder in list(sys.modules.values()):
        place = getattr(holder, "__dict__", {}).get("__file__")
        if not (isinstance(place, str) and place.endswith(file.name) and Path(place).resolve() == file.resolve()):
            continue
        for value in list(vars(holder).values()):
            module = inspect.getmodule(value) if inspect.ismodule(value) or callable(value) else None
            origin = getattr(module, "__dict__", {}).get("__file__")
            if not (module and module is not holder and isinstance(origin, str) and _is_the_users(origin)):
                continue
            # A package holds whichever of its modules anyone has imported.
            if not module.__name__.startswith(f"{holder.__name__}."):
                found.add(module.__name__ if sys.modules.get(module.__name__) is module else origin)
    return found


def is_installed(place: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(place).parts))


class _Watcher:
    """Finds nothing, and notes which of the user's files asked."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "importlib":
            frame = frame.f_back
        if _is_the_users(asker := frame.f_code.co_filename):
            _seen.setdefault(Path(asker).resolve(), set()).add(name)


def _is_the_users(place: str) -> bool:
    is_elsewhere = is_installed(place) or any(map(Path(place).is_relative_to, _NOT_THE_USERS))
    return place.endswith(".py") and not is_elsewhere


def _is_module_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.lstrip(".").split(".")) and not text.endswith(".py")


def _beginning(name: ast.expr) -> str:
    if isinstance(name, ast.BinOp):
        return _beginning(name.left)
    if isinstance(name, ast.JoinedStr) and name.values:
        return _beginning(name.values[0])
    return name.value if isinstance(name, ast.Constant) and isinstance(name.value, str) else ""
