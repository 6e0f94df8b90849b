"""Standard output and error that cannot fail a run."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from upswing.core.errors import StorageError

# A closed pipe (EINVAL on Windows), a terminal that hung up, and a closed descriptor. A full disk is still an error.
_READER_IS_GONE = (errno.EPIPE, errno.EINVAL, errno.EIO, errno.EBADF)
_ASCII = str.maketrans({"−": "-", "–": "-", "±": "+/-", "×": "x", "λ": "lambda", "…": "..."})


class SafeStream:
    """A text stream that discards output once its reader has gone, and replaces characters it cannot encode."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = None if stream is None or getattr(stream, "closed", False) else stream

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)

    def isatty(self) -> bool:
        return bool(self._stream and self._stream.isatty())

    def write(self, text: str) -> int:
        if self._stream:
            with _discarding_on_error(self._stream):
                try:
                    self._stream.write(text)
                except UnicodeEncodeError:
                    encoding = self._stream.encoding
                    self._stream.write(text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        if self._stream:
            with _discarding_on_error(self._stream):
                self._stream.flush()


@contextlib.contextmanager
def safe_streams() -> Iterator[None]:
    """Make `sys.stdout` and `sys.stderr` into `SafeStream`s, so that an env's `print` cannot fail either."""
    out, err = SafeStream(sys.stdout), SafeStream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


def fill_closed_descriptors() -> None:
    """Open /dev/null on closed standard descriptors, or the next file opened would receive a simulator's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


@contextlib.contextmanager
def _discarding_on_error(stream: TextIO) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # Python flushes the stream again at exit, and worker processes inherit its descriptor.
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), stream.fileno())
        if error.errno not in _READER_IS_GONE:
            raise StorageError(f"Cannot write to {getattr(stream, 'name', 'the output')}: {error.strerror}.") from error
