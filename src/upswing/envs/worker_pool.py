"""Host envs stepped in worker processes."""

import itertools
import pickle
import select
from typing import Any

import numpy as np

from upswing.core.child import Child
from upswing.core.errors import describe_exception
from upswing.core.spaces import Arrays
from upswing.envs.agents_pool import local_pool
from upswing.envs.contract import Fault, InfoTotals

_START_SECONDS, _CLOSE_SECONDS = 120.0, 2.0


class _Worker(Child):
    def __init__(self, lanes: slice) -> None:
        super().__init__("upswing.envs.worker")
        self.lanes = lanes
        self._poll = select.poll()
        self._poll.register(self.connection, select.POLLIN)

    def call(self, method: str, *arguments: Any) -> None:
        self.send_bytes(pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))

    def receive(self, timeout: float) -> Any:
        if not self._poll.poll(min(timeout * 1000, 2**31 - 1)):
            self.process.kill()
            raise Fault(f"its worker stalled: no answer in {timeout:g} s. If it is only slow, raise worker_timeout.")
        try:
            reply = self.connection.recv()
        except (EOFError, ConnectionError):
            ending = self.stop(_CLOSE_SECONDS)
            raise Fault(f"its worker process {ending}. Use workers=0 to see the failure in this process.") from None
        if isinstance(reply, Fault):
            raise Fault(reply.problem, None if reply.lane is None else self.lanes.start + reply.lane)
        return reply


class WorkerPool:
    def __init__(self, maker: Any, lanes: int, layouts: Any, shares: int, timeout: float, keep_one: bool) -> None:
        """Split the lanes into `shares`. With `keep_one`, this process steps the first, beside the workers."""
        self.lanes, self.timeout = lanes, timeout
        self._workers: list[_Worker] = []
        self._kept: Any = None
        edges = np.linspace(0, lanes, min(shares, lanes) + 1).astype(int).tolist()
        try:
            for start, stop in itertools.pairwise(edges[1:] if keep_one else edges):
                self._workers.append(_Worker(slice(start, stop)))
                _send_job(self._workers[-1], (maker, stop - start, layouts))
            if keep_one:
                self._kept = local_pool([maker.make() for _ in range(edges[1])], layouts)
            for worker in self._workers:
                worker.receive(max(timeout, _START_SECONDS))
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: list[int]) -> Arrays:
        return _concatenate(self._call("reset", lambda lanes: (seeds[lanes],)))

    def step(self, actions: Arrays, active: np.ndarray | None = None) -> Any:
        return _concatenate(self._call("step", lambda lanes: (_share(actions, lanes), _share(active, lanes))))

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
        for worker in self._workers:
            worker.connection.close()
        while self._workers:
            self._workers.pop().stop(_CLOSE_SECONDS)
        if self._kept:
            self._kept.close()

    def _call(self, method: str, share: Any = lambda lanes: ()) -> list[Any]:
        for worker in self._workers:
            worker.call(method, *share(worker.lanes))
        kept = [getattr(self._kept, method)(*share(slice(self._kept.lanes)))] if self._kept else []
        return kept + [worker.receive(self.timeout) for worker in self._workers]


def _send_job(worker: _Worker, job: Any) -> None:
    try:
        worker.send(job)
    except Exception as error:
        raise Fault(f"it cannot be sent to a worker process: {describe_exception(error)}. Use workers=0.") from error


def _share(whole: Any, lanes: slice) -> Any:
    if isinstance(whole, dict):
        return {name: _share(part, lanes) for name, part in whole.items()}
    return None if whole is None else whole[lanes]


def _concatenate(parts: Any) -> Any:
    if isinstance(parts[0], dict):
        return {name: _concatenate([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], tuple):
        return type(parts[0])(*map(_concatenate, zip(*parts, strict=True)))
    return np.concatenate(parts)
