"""Standard output and error that cannot fail a run."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from upswing.core.errors import StorageError

# A closed pipe (EINVAL on Windows), a terminal that hung up, and a closed descriptor. A full disk is still an error.
_READER_IS_GONE = (errno.EPIPE, errno.EINVAL, errno.EIO, errno.EBADF)
_PLAIN = str.maketrans({"−": "-", "–": "-", "±": "+/-", "×": "x", "λ": "lambda", "…": "..."})


class SafeStream:
    """A text stream that drops what nobody reads any more, and spells out what its encoding lacks."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = None if stream is None or getattr(stream, "closed", False) else stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return bool(self._stream and self._stream.isatty())

    def write(self, text: str) -> int:
        if self._stream:
            with _dropping(self._stream):
                try:
                    self._stream.write(text)
                except UnicodeEncodeError:
                    encoding = self._stream.encoding
                    self._stream.write(text.translate(_PLAIN).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        if self._stream:
            with _dropping(self._stream):
                self._stream.flush()


@contextlib.contextmanager
def safe_streams() -> Iterator[None]:
    """Make `sys.stdout` and `sys.stderr` forgiving, for what an env prints too."""
    out, err = SafeStream(sys.stdout), SafeStream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


def fill_closed_descriptors() -> None:
    """Otherwise the next file opened would become standard output, and take in whatever a simulator prints."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextlib.contextmanager
def _dropping(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python flushes the stream again at exit, and worker processes inherit its descriptor.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        if error.errno not in _READER_IS_GONE:
            raise StorageError(f"Cannot write to {getattr(stream, 'name', 'the output')}: {error.strerror}.") from error
