"""Which of the user's files a run depends on."""

import contextlib
import importlib.util
import inspect
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from upswing.core.imports import is_installed, modules_held_by, read_imports, seen_importing
from upswing.core.pinned_files import exists, source_of


class Code(NamedTuple):
    """A group of the user's source files."""

    root: Path
    """The folder from which they are imported."""
    files: tuple[Path, ...]


def code_behind(references: list[str], words: Iterable[str] = ()) -> list[Code]:
    """The user's files that `references` name, and all that those import, apart from installed packages.

    More are found once they are loaded, which may extend `sys.path`. `words` may complete a computed module name.
    """

    def imports_of(file: Path) -> set[str]:
        imports = read_imports(source_of(file))
        return imports.possible(words) | seen_importing(file) | (modules_held_by(file) if imports.prefixes else set())

    return _follow(references, imports_of)


def stated_code_behind(references: list[str]) -> list[Code]:
    """As `code_behind`, but by import statements alone, to match the digests that upswing 0.1 stored."""
    return _follow(references, lambda file: read_imports(source_of(file)).stated)


def modules_behind(value: object) -> list[str]:
    """The modules that another process must import to unpickle `value`."""
    found: set[str] = set()

    class Recorder(cloudpickle.Pickler):
        def reducer_override(self, part: object) -> object:
            reduced = super().reducer_override(part)
            module = part if inspect.ismodule(part) else inspect.getmodule(part) if callable(part) else None
            if reduced is NotImplemented and module and getattr(module, "__spec__", None):
                found.add(module.__name__)
            return reduced

    Recorder(io.BytesIO()).dump(value)
    return sorted(found)


def with_neighbours(file: Path) -> list[Path]:
    """A file, and those in its folder that it imports."""
    files = [file]
    for one in files:
        files += _imported(file.parent, one, read_imports(source_of(one)).possible())[0] - set(files)
    return files


def prefer_neighbours(file: Path) -> None:
    """Let a file import the modules beside it, even if another of the user's folders has some of the same names."""
    root = file.parent
    if str(root) not in sys.path:
        sys.path.append(str(root))
    paths = [found.relative_to(root) for found in with_neighbours(file) if found.is_relative_to(root)]
    for top in {path.parts[0].removesuffix(".py") for path in paths if path != Path(file.name)}:
        if top in sys.stdlib_module_names:
            continue
        for entry in sys.path[: sys.path.index(str(root))]:
            if not is_installed(entry) and Path(entry).resolve() != root and any(_files_of(Path(entry), [top])):
                sys.path.remove(entry)
                sys.path.append(entry)
        loaded = getattr(sys.modules.get(top), "__file__", None)
        if loaded and not is_installed(loaded) and Path(loaded).resolve() not in _files_of(root, [top]):
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]


def _follow(references: list[str], imports_of: Callable[[Path], Iterable[str]]) -> list[Code]:
    found: dict[Path, set[Path]] = {}
    locations = [reference.rpartition(":")[0] for reference in references]
    for location in locations:
        root, files = locate(location)
        for file in files:
            if file not in found.setdefault(root, set()):
                found[root].add(file)
                near, far = _imported(root, file, imports_of(file))
                files += sorted(near)
                locations += sorted(far - set(locations))
    return [Code(root, tuple(sorted(files))) for root, files in found.items()]


def locate(location: str) -> tuple[Path, list[Path]]:
    """The import root of a file or a module, and the user's files that importing it runs first, if it is theirs."""
    if location.endswith(".py"):
        file = Path(location).expanduser().resolve()
        return file.parent, [file] if exists(file) else []
    top, spec = location.partition(".")[0], None
    if top.isidentifier() and top not in ("upswing", "__main__", *sys.stdlib_module_names):
        # A module that was made at run time has no spec.
        with contextlib.suppress(ValueError):
            spec = importlib.util.find_spec(top)
    place = spec and (next(iter(spec.submodule_search_locations or ()), None) or spec.origin)
    if not place or is_installed(place):
        return Path(), []
    root = Path(place).resolve().parent
    return root, list(_files_of(root, location.split(".")))


def _imported(root: Path, file: Path, names: Iterable[str]) -> tuple[set[Path], set[str]]:
    """Of the modules that `file` imports, the files under `root`, and the names of those elsewhere."""
    near: set[Path] = set()
    far: set[str] = set()
    for name in names:
        if Path(name).is_absolute():
            far.add(name)
            continue
        level = len(name) - len(name.lstrip("."))
        if level <= len(file.parents):
            near.update(found := list(_files_of(file.parents[level - 1] if level else root, name[level:].split("."))))
            if not (found or level):
                far.add(name)
    return near, far


def _files_of(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(exists, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part
