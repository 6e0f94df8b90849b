"""Writing a file so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from upswing.core.errors import StorageError
from upswing.core.types import PathLike


def destination(path: PathLike) -> Path:
    """Where the user means `path` to be. Call it before their code runs, which may change the working directory."""
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in this block into a `StorageError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file, with the same ending, that takes `path`'s place if the block succeeds."""
    partial = path.with_name(f".partial-{path.name}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Write the whole of a file, or leave it as it was."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def check_version(path: Path, found: object, known: int) -> None:
    """Raise an error unless a file's format version is one that this release can read."""
    if not isinstance(found, int) or found < 1:
        raise StorageError(f"{path} has the format version {found!r}, which no upswing wrote.")
    if found > known:
        raise StorageError(f"{path} has format version {found}, and this upswing reads up to {known}. Upgrade upswing.")
