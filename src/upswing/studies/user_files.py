"""Which of the user's files a run depends on."""

import ast
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Code(NamedTuple):
    root: Path
    """The folder that its imports start from."""
    files: tuple[Path, ...]


def code_behind(reference: str) -> Code | None:
    """The file that a reference names, with the neighbours that it imports. None for an installed package."""
    location = reference.rpartition(":")[0]
    if location.endswith(".py"):
        file = Path(location).expanduser().resolve()
        return Code(file.parent, _with_imports(file.parent, [file]))
    top = location.partition(".")[0]
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "upswing" else None
    place = spec and (next(iter(spec.submodule_search_locations or ()), None) or spec.origin)
    if not place or {"site-packages", "dist-packages"} & set(Path(place).parts):
        return None
    root = Path(place).resolve().parent
    return Code(root, _with_imports(root, list(_files_of(root, location.split(".")))))


def _with_imports(root: Path, files: list[Path]) -> tuple[Path, ...]:
    for file in files:
        files += [found for found in _imported(root, file, file.stat().st_mtime_ns) if found not in files]
    return tuple(sorted(files))


@functools.cache
def _imported(root: Path, file: Path, modified: int) -> set[Path]:
    """Read from the source, so that an import inside a function counts too."""
    found: set[Path] = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = (node.level, node.module) if isinstance(node, ast.ImportFrom) else (0, None)
            for alias in node.names:
                parts = [*(module.split(".") if module else ()), *alias.name.split(".")]
                found |= set(_files_of(file.parents[level - 1] if level else root, parts))
    return found


def _files_of(folder: Path, parts: list[str]) -> Iterator[Path]:
    for part in parts:
        yield from filter(Path.is_file, (folder / f"{part}.py", folder / part / "__init__.py"))
        folder /= part
