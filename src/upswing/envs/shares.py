"""Some of a pool's envs, in this process or in a worker. Each answers one call at a time."""

import pickle
import select
from collections.abc import Callable
from typing import Any, Protocol

from upswing.core.child import Child
from upswing.core.errors import describe_exception
from upswing.core.watchdog import SimulatorCall, stalled
from upswing.envs.contract import Fault

START_SECONDS, _CLOSE_SECONDS = 120.0, 2.0


class Share(Protocol):
    lanes: slice

    def open(self) -> None:
        """Begin to make the envs. Like a call, this has an answer."""

    def call(self, method: str, *arguments: Any) -> None: ...

    def answer(self) -> Any: ...

    def hang_up(self) -> None:
        """Let the envs begin to close, so that several shares do that side by side."""

    def close(self) -> None: ...


class LocalShare:
    """It does its work when asked for the answer, by which time the workers have begun theirs."""

    def __init__(self, lanes: slice, make_pool: Callable[[], Any], name: str, timeout: float) -> None:
        self.lanes, self._make_pool = lanes, make_pool
        self._making, self._calling = SimulatorCall(name, max(timeout, START_SECONDS)), SimulatorCall(name, timeout)
        self._pool: Any = None

    def open(self) -> None:
        self._pool = None

    def call(self, method: str, *arguments: Any) -> None:
        self._method, self._arguments = method, arguments

    def answer(self) -> Any:
        if self._pool is None:
            with self._making:
                self._pool = self._make_pool()
            return None
        with self._making if self._method == "renew" else self._calling:
            return getattr(self._pool, self._method)(*self._arguments)

    def hang_up(self) -> None:
        pass

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            with self._making:
                pool.close()


class WorkerShare:
    def __init__(self, lanes: slice, maker: Any, layouts: Any, timeout: float) -> None:
        self.lanes, self.timeout = lanes, timeout
        self._job = maker, lanes.stop - lanes.start, layouts
        self._child: Child | None = None

    def open(self) -> None:
        self._child, self._patience = Child("upswing.envs.worker"), max(self.timeout, START_SECONDS)
        self._poll = select.poll()
        self._poll.register(self._child.connection, select.POLLIN)
        try:
            self._child.send(self._job)
        except Exception as error:
            cause = describe_exception(error)
            raise Fault(f"it cannot be sent to a worker process: {cause}. Use workers=0.") from error

    def call(self, method: str, *arguments: Any) -> None:
        assert self._child
        self._patience = max(self.timeout, START_SECONDS) if method == "renew" else self.timeout
        self._child.send_bytes(pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))

    def answer(self) -> Any:
        assert self._child
        if not self._poll.poll(min(self._patience * 1000, 2**31 - 1)):
            self._stop(0)
            raise Fault(f"its worker {stalled(self._patience)}", self._only_lane, broke=True)
        try:
            reply = self._child.connection.recv()
        except (EOFError, ConnectionError):
            ending = self._stop(_CLOSE_SECONDS)
            problem = f"its worker process {ending}. Use workers=0 to see the failure in this process."
            raise Fault(problem, self._only_lane, broke=True) from None
        if isinstance(reply, Fault):
            raise reply
        return reply

    def hang_up(self) -> None:
        if self._child:
            self._child.connection.close()

    def close(self) -> None:
        self._stop(_CLOSE_SECONDS)

    @property
    def _only_lane(self) -> int | None:
        return 0 if self.lanes.stop - self.lanes.start == 1 else None

    def _stop(self, patience: float) -> str | None:
        child, self._child = self._child, None
        return child.stop(patience) if child else None
