"""The user's source files as they were at launch, so that editing one does not change a run that is under way.

Worker processes import the user's files for themselves, perhaps hours later. They find the pinned sources through an
environment variable.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType

_VARIABLE = "UPSWING_PINNED_FILES"
_sources: dict[Path, bytes] = {}


def source_of(file: Path) -> bytes:
    """A file's pinned source or, if it is not pinned, what is on disk."""
    pinned_source = _sources.get(file.resolve())
    return file.read_bytes() if pinned_source is None else pinned_source


def exists(file: Path) -> bool:
    """Whether a file is on disk, or was when it was pinned."""
    return file.is_file() or file.resolve() in _sources


class Loader(SourceFileLoader):
    """Loads a module from its pinned source. It reads no .pyc, which may be of another version of the file."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(source_of(Path(self.path)), self.path)


class _Finder:
    """An import finder that gives pinned files to `Loader`."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not any(name.rpartition(".")[2] in (file.stem, file.parent.name) for file in tuple(_sources)):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and Path(spec.origin).resolve() in _sources:
            spec.loader = Loader(name, spec.origin)
        return spec


@contextlib.contextmanager
def pinned(files: Iterable[Path]) -> Iterator[None]:
    """Within this block, this process and those that it starts import `files` as they are now."""
    new = {file: file.read_bytes() for file in map(Path.resolve, files) if file not in _sources}
    if not new:
        yield
        return
    outer = os.environ.get(_VARIABLE)
    with tempfile.NamedTemporaryFile("w", prefix="upswing-", suffix=".json") as copy:
        json.dump({str(file): source.decode("latin-1") for file, source in (_sources | new).items()}, copy)
        copy.flush()
        finder = _install(new)
        os.environ[_VARIABLE] = copy.name
        try:
            yield
        finally:
            os.environ.pop(_VARIABLE, None)
            os.environ.update({_VARIABLE: outer} if outer else {})
            sys.meta_path.remove(finder)
            for file in new:
                _sources.pop(file, None)


def _install(sources: dict[Path, bytes]) -> _Finder:
    _sources.update(sources)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _Finder())
    return finder


def inherit_pins() -> None:
    """Pin what the parent process has pinned."""
    # The file is gone if the run has ended, and then nothing is pinned.
    with contextlib.suppress(KeyError, OSError):
        inherited = json.loads(Path(os.environ[_VARIABLE]).read_bytes())
        _install({Path(file): source.encode("latin-1") for file, source in inherited.items()})


inherit_pins()
