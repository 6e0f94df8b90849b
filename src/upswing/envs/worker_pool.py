"""Gymnasium envs stepped in worker processes.

A worker is a fresh interpreter. Forking after JAX has started can deadlock, and multiprocessing's spawn would run
the user's script again.
"""

import contextlib
import itertools
import os
import select
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from upswing.core.errors import describe_exception
from upswing.core.spaces import Arrays
from upswing.envs.contract import Fault, InfoTotals, Layouts, Transition

_START_SECONDS, _CLOSE_SECONDS = 120.0, 2.0


class _Worker:
    def __init__(self, lanes: slice) -> None:
        self.lanes = lanes
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from upswing.envs.worker import main; main()", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(p) for p in sys.path)},  # noqa: PTH100
                # Ctrl-C goes to the terminal's whole process group, and is the parent's to handle.
                start_new_session=True,
            )
        self.connection = Connection(ours.detach())
        self._poll = select.poll()
        self._poll.register(self.connection, select.POLLIN)

    def send(self, method: str, *arguments: Any) -> None:
        # A dead worker is reported by the receive that follows.
        with contextlib.suppress(ConnectionError):
            self.connection.send((method, arguments))

    def receive(self, timeout: float) -> Any:
        if not self._poll.poll(min(timeout * 1000, 2**31 - 1)):
            self.process.kill()
            raise Fault(f"its worker stalled: no answer in {timeout:g} s. If it is only slow, raise worker_timeout.")
        try:
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            code = self.stop()
            cause = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise Fault(f"its worker process {cause}. Use workers=0 to see the failure in this process.") from None
        if isinstance(reply, Fault):
            raise Fault(reply.problem, None if reply.lane is None else self.lanes.start + reply.lane)
        return reply

    def stop(self) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_CLOSE_SECONDS)
        self.process.kill()
        return self.process.wait()


class WorkerPool:
    def __init__(self, maker: Any, lanes: int, layouts: Layouts, workers: int, timeout: float) -> None:
        self.lanes, self.timeout = lanes, timeout
        self._workers: list[_Worker] = []
        edges = np.linspace(0, lanes, min(workers, lanes) + 1).astype(int).tolist()
        try:
            for start, stop in itertools.pairwise(edges):
                job = _pack((maker, stop - start, layouts))
                self._workers.append(worker := _Worker(slice(start, stop)))
                with contextlib.suppress(ConnectionError):
                    worker.connection.send_bytes(job)
            for worker in self._workers:
                worker.receive(max(timeout, _START_SECONDS))
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: list[int]) -> Arrays:
        return _concatenate(self._call("reset", lambda lanes: (seeds[lanes],)))

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> Transition:
        def share(lanes: slice) -> tuple[Arrays, np.ndarray | None]:
            return {name: array[lanes] for name, array in actions.items()}, None if active is None else active[lanes]

        return Transition(*map(_concatenate, zip(*self._call("step", share), strict=True)))

    def take_info(self) -> InfoTotals:
        totals = InfoTotals()
        for part in self._call("take_info"):
            for name, (total, count) in part.items():
                totals.count(name, total, count)
        return totals

    def save(self) -> list[str] | None:
        parts = self._call("save")
        return None if parts[0] is None else [state for part in parts for state in part]

    def restore(self, states: list[str]) -> None:
        self._call("restore", lambda lanes: (states[lanes],))

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.send("close")
        for worker in workers:
            worker.stop()
            worker.connection.close()
            assert worker.process.stdin
            worker.process.stdin.close()

    def _call(self, method: str, share: Any = lambda lanes: ()) -> list[Any]:
        for worker in self._workers:
            worker.send(method, *share(worker.lanes))
        return [worker.receive(self.timeout) for worker in self._workers]


def _pack(job: Any) -> bytes:
    try:
        return cloudpickle.dumps(job)
    except Exception as error:
        raise Fault(f"it cannot be sent to a worker process: {describe_exception(error)}. Use workers=0.") from error


def _concatenate(parts: Any) -> Any:
    if isinstance(parts[0], dict):
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return np.concatenate(parts)
