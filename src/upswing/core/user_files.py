"""Which of the user's files a run depends on."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from upswing.core.pinned_files import exists, source_of


class Code(NamedTuple):
    root: Path
    """The folder that its imports start from."""
    files: tuple[Path, ...]


def code_behind(references: list[str]) -> list[Code]:
    """The files that the references name, and all that those import, but for installed packages."""
    found: dict[Path, set[Path]] = {}
    locations = [reference.rpartition(":")[0] for reference in references]
    for location in locations:
        root, first = _locate(location)
        for file in _with_imports(root, first):
            found.setdefault(root, set()).add(file)
            locations += sorted(_imported(root, file, source_of(file))[1] - set(locations))
    return [Code(root, tuple(sorted(files))) for root, files in found.items()]


def modules_behind(value: Any) -> list[str]:
    """The modules that another process must import to unpickle `value`."""
    found: set[str] = set()

    class Recorder(cloudpickle.Pickler):
        def reducer_override(self, part: Any) -> Any:
            reduced = super().reducer_override(part)
            module = part if inspect.ismodule(part) else inspect.getmodule(part) if callable(part) else None
            if reduced is NotImplemented and module and getattr(module, "__spec__", None):
                found.add(module.__name__)
            return reduced

    Recorder(io.BytesIO()).dump(value)
    return sorted(found)


def with_neighbours(file: Path) -> list[Path]:
    """A file, and those in its folder that it imports."""
    return _with_imports(file.parent, [file])


def prefer_neighbours(file: Path) -> None:
    """Let a file import its own neighbours, even where another of the user's folders has namesakes."""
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


def is_installed(place: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(place).parts))


def _locate(location: str) -> tuple[Path, list[Path]]:
    """The import root of a file or a module, and the files that importing it runs first."""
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


def _with_imports(root: Path, files: list[Path]) -> list[Path]:
    for file in files:
        files += [found for found in _imported(root, file, source_of(file))[0] if found not in files]
    return files


@functools.cache
def _imported(root: Path, file: Path, source: bytes) -> tuple[set[Path], set[str]]:
    """Files under `root`, and the names of modules elsewhere. From the source, so an import in a function counts."""
    near: set[Path] = set()
    far: set[str] = set()
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Importing the file reports this, if it is ever imported.
        return near, far
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = (node.level, node.module) if isinstance(node, ast.ImportFrom) else (0, None)
            for alias in node.names:
                parts = [*(module.split(".") if module else ()), *alias.name.split(".")]
                near.update(found := list(_files_of(file.parents[level - 1] if level else root, parts)))
                if not (found or level):
                    far.add(".".join(parts))
    return near, far


def _files_of(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(exists, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part
