"""Ctrl-C, SIGTERM and SIGHUP as exceptions, for as long as a run lasts."""

import _thread
import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

_HANG_UP = getattr(signal, "SIGHUP", None)
_RETRY_SECONDS = 0.05


class Terminated(SystemExit):
    """SIGTERM or SIGHUP, raised as Ctrl-C raises `KeyboardInterrupt`."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        super().__init__(128 + number)


class _Handler:
    """A signal handler that raises the first signal as soon as that is safe. The second lets saving finish."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.held = 0
        self._is_pending = self._retrying = False
        self._outer_imports = _import_depth(sys._getframe())
        self.outer_hook = sys.unraisablehook

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self._retrying:
            self._retrying = False
            if not self._is_pending:
                return
        else:
            # A terminal that closes sends SIGHUP more than once.
            if number == _HANG_UP and self.received:
                return
            self.received.append(number)
            if len(self.received) == 2:
                return
        # An exception inside an import can abort a C extension, or leave a module half made.
        unsafe = self.held or _import_depth(frame) > self._outer_imports
        # A third signal means that the user will not wait.
        if unsafe and len(self.received) < 3:
            self._retry()
        else:
            self.raise_pending()

    def raise_pending(self) -> None:
        if self.received:
            self._is_pending = False
            raise KeyboardInterrupt if self.received[0] == signal.SIGINT else Terminated(self.received[0])

    def unraisable(self, dropped: "sys.UnraisableHookArgs") -> None:
        """Raise the signal again if Python dropped it, as it does in a finaliser or a garbage collector's callback."""
        if self.received and issubclass(dropped.exc_type, KeyboardInterrupt | Terminated):
            self._retry()
        else:
            self.outer_hook(dropped)

    def _retry(self) -> None:
        def interrupt() -> None:
            time.sleep(_RETRY_SECONDS)
            if self._is_pending and self in _active:
                self._retrying = True
                _thread.interrupt_main(signal.Signals(self.received[0]))

        self._is_pending = True
        _thread.start_new_thread(interrupt, ())


_active: list[_Handler] = []


@contextlib.contextmanager
def stop_signals() -> Iterator[Callable[[], None]]:
    """Turn stop signals into exceptions, at once even in a slow rollout. The block cannot end as if none had come.

    It gives a function that raises the exception again, in case the user's env swallowed it.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    with contextlib.nullcontext(_active[0]) if _active else _installed(_Handler()) as handler:
        try:
            yield handler.raise_pending
        except Exception:
            # A library may have turned the signal into an error of its own.
            handler.raise_pending()
            raise
        handler.raise_pending()


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Within `stop_signals`, delay any signal until the end of this block."""
    handlers = list(_active)
    for handler in handlers:
        handler.held += 1
    try:
        yield
    finally:
        for handler in handlers:
            handler.held -= 1


@contextlib.contextmanager
def _installed(handler: _Handler) -> Iterator[_Handler]:
    numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
    # nohup has set SIGHUP to be ignored.
    if _HANG_UP and signal.getsignal(_HANG_UP) != signal.SIG_IGN:
        numbers.append(_HANG_UP)
    previous = {number: signal.signal(number, handler) for number in numbers if signal.getsignal(number) is not None}
    sys.unraisablehook = handler.unraisable
    _active.append(handler)
    try:
        yield handler
    finally:
        _active.clear()
        sys.unraisablehook = handler.outer_hook
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _import_depth(frame: FrameType | None) -> int:
    stack = traceback.walk_stack(frame) if frame else ()
    return sum(one.f_code.co_filename == "<frozen importlib._bootstrap>" for one, _ in stack)
