"""Ctrl-C and SIGTERM as exceptions, for as long as a run lasts."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Terminated(SystemExit):
    """SIGTERM, raised as Ctrl-C raises `KeyboardInterrupt`."""

    def __init__(self) -> None:
        super().__init__(128 + signal.SIGTERM)


@contextlib.contextmanager
def stop_signals() -> Iterator[Callable[[], None]]:
    """The first signal raises at once, even inside a slow rollout. Later ones wait, so that saving can finish.

    The function that this gives raises it again, in case a finaliser or the user's env swallowed it.
    """
    received: list[type[BaseException]] = []

    def raise_pending() -> None:
        if received:
            raise received[0]

    def handle(number: int, frame: Any) -> None:
        received.append(KeyboardInterrupt if number == signal.SIGINT else Terminated)
        # A third signal means that the user will not wait.
        if len(received) != 2:
            raise_pending()

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if in_main_thread and signal.getsignal(n) is not None]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield raise_pending
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
