"""A shard is a part of a pool's envs, held in this process or in a worker.

Both kinds are driven alike: `open` and `call` begin some work, and `answer` waits for its result. So the shards of a
pool can work at the same time.
"""

import contextlib
import pickle
import select
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from upswing.core.child import Child
from upswing.core.errors import describe_exception
from upswing.core.watchdog import SimulatorCall, stalled
from upswing.envs.contract import Fault, Pool

START_SECONDS, _CLOSE_SECONDS = 120.0, 2.0


class LocalShard:
    """Envs in this process. It does its work when asked for the answer, by which time the workers have begun theirs."""

    def __init__(self, envs: slice, make_pool: Callable[[], Pool], name: str, timeout: float) -> None:
        self.envs, self._make_pool = envs, make_pool
        self._making, self._calling = SimulatorCall(name, max(timeout, START_SECONDS)), SimulatorCall(name, timeout)
        self._pool: Pool | None = None

    def open(self) -> None:
        self._pool = None

    def call(self, method: str, *arguments: object) -> None:
        self._method, self._arguments = method, arguments

    def answer(self) -> Any:
        if self._pool is None:
            with self._making:
                self._pool = self._make_pool()
            return None
        with self._making if self._method == "renew" else self._calling:
            return getattr(self._pool, self._method)(*self._arguments)

    def begin_closing(self) -> None:
        """Only a worker can close in the background."""

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            with self._making:
                pool.close()


class WorkerShard:
    """Envs in a worker process, which runs `serve`."""

    def __init__(self, envs: slice, make_pool: Callable[[], Pool], timeout: float) -> None:
        self.envs, self._make_pool, self._timeout = envs, make_pool, timeout
        self._only_copy = 0 if envs.stop - envs.start == 1 else None
        self._child: Child | None = None

    def open(self) -> None:
        self._child, self._patience = Child(__name__), max(self._timeout, START_SECONDS)
        self._poll = select.poll()
        self._poll.register(self._child.connection, select.POLLIN)
        try:
            self._child.send(self._make_pool)
        except Exception as error:
            cause = describe_exception(error)
            raise Fault(f"it cannot be sent to a worker process: {cause}. Use workers=0.") from error

    def call(self, method: str, *arguments: object) -> None:
        assert self._child
        self._patience = max(self._timeout, START_SECONDS) if method == "renew" else self._timeout
        self._child.send_bytes(pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))

    def answer(self) -> Any:
        assert self._child
        if not self._poll.poll(min(self._patience * 1000, 2**31 - 1)):
            self.close(patience=0)
            raise Fault(f"its worker {stalled(self._patience)}", self._only_copy, crashed=True)
        try:
            reply = self._child.connection.recv()
        except (EOFError, ConnectionError):
            problem = f"its worker process {self.close()}. Use workers=0 to see the failure in this process."
            raise Fault(problem, self._only_copy, crashed=True) from None
        if isinstance(reply, Fault):
            raise reply
        return reply

    def begin_closing(self) -> None:
        if self._child:
            self._child.connection.close()

    def close(self, patience: float = _CLOSE_SECONDS) -> str | None:
        """Stop the worker, and say how it ended."""
        child, self._child = self._child, None
        return child.stop(patience) if child else None


Shard = LocalShard | WorkerShard


def serve(connection: Connection) -> None:
    """The program of a worker: it holds a local pool and answers calls to it. It imports no JAX."""
    job = connection.recv_bytes()
    try:
        make_pool = pickle.loads(job)
        pool = make_pool()
    except Fault as fault:
        connection.send(Fault(f"{fault} That was in a worker process, which workers=0 avoids.", crashed=fault.crashed))
        return
    except Exception as error:
        connection.send(Fault(f"a worker could not make it: {describe_exception(error)}. Try workers=0."))
        return
    connection.send(None)
    with contextlib.closing(pool):
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(pool, method)(*arguments)
            except Fault as fault:
                reply = fault
            connection.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
