"""Finding what one of the user's files imports, by reading its source and by watching it load."""

import ast
import contextlib
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_BY_NAME, _BY_PATH = ("import_module", "__import__"), ("spec_from_file_location", "SourceFileLoader")
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
_seen: dict[Path, set[str]] = {}


class Imports(NamedTuple):
    """The names of the modules that one file imports. A relative name starts with dots."""

    stated: frozenset[str]
    """Those in import statements."""
    called: frozenset[str]
    """Those given to `import_module` as a literal."""
    prefixes: frozenset[str]
    """The literal start, perhaps empty, of each module name that the file computes."""
    words: frozenset[str]
    """The file's strings, one of which may complete such a name."""

    def possible(self, words: Iterable[str] = ()) -> set[str]:
        """Every name that the file might import, with computed names completed by its own strings or by `words`."""
        guesses = {prefix + word for prefix in self.prefixes for word in (*self.words, *words)}
        return {*self.stated, *filter(_is_module_name, self.called | guesses)}


@functools.cache
def read_imports(source: bytes) -> Imports:
    """Find the imports in a file's source. One inside a function counts too, whether or not it ever runs."""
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
                (called if isinstance(arguments[0], ast.Constant) else prefixes).add(_literal_start(arguments[0]))
            elif function in _BY_PATH:
                prefixes.add("")
    return Imports(*map(frozenset, (stated, called, prefixes, words)))


@contextlib.contextmanager
def watching_imports() -> Iterator[None]:
    """Record what the user's files import within this block, for `seen_importing`."""
    sys.meta_path.insert(0, recorder := _ImportRecorder())
    try:
        yield
    finally:
        sys.meta_path.remove(recorder)


def seen_importing(file: Path) -> set[str]:
    """The modules that `file` imported within `watching_imports`."""
    return _seen.get(file.resolve(), set())


def modules_held_by(file: Path) -> set[str]:
    """The user's modules that a loaded file's globals come from, by name or else by path, however it was loaded."""
    found: set[str] = set()
    for holder in list(sys.modules.values()):
        if not ((place := file_of(holder)).endswith(file.name) and Path(place).resolve() == file.resolve()):
            continue
        for value in list(vars(holder).values()):
            module = inspect.getmodule(value) if inspect.ismodule(value) or callable(value) else None
            if not (module and module is not holder and _is_users_file(origin := file_of(module))):
                continue
            # A package holds whichever of its modules anyone has imported.
            if not module.__name__.startswith(f"{holder.__name__}."):
                found.add(module.__name__ if sys.modules.get(module.__name__) is module else origin)
    return found


def file_of(module: object) -> str:
    """A module's file, or "" if it has none. Unlike `getattr`, this does not make a lazy module load."""
    place = getattr(module, "__dict__", {}).get("__file__")
    return place if isinstance(place, str) else ""


def is_installed(place: str) -> bool:
    """Whether a path is inside an installed package."""
    return bool({"site-packages", "dist-packages"} & set(Path(place).parts))


class _ImportRecorder:
    """An import finder that finds nothing, and records which of the user's files asked for each module."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "importlib":
            frame = frame.f_back
        if _is_users_file(asker := frame.f_code.co_filename):
            _seen.setdefault(Path(asker).resolve(), set()).add(name)


def _is_users_file(place: str) -> bool:
    is_elsewhere = is_installed(place) or any(map(Path(place).is_relative_to, _NOT_THE_USERS))
    return place.endswith(".py") and not is_elsewhere


def _is_module_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.lstrip(".").split(".")) and not text.endswith(".py")


def _literal_start(name: ast.expr) -> str:
    if isinstance(name, ast.BinOp):
        return _literal_start(name.left)
    if isinstance(name, ast.JoinedStr) and name.values:
        return _literal_start(name.values[0])
    return name.value if isinstance(name, ast.Constant) and isinstance(name.value, str) else ""
