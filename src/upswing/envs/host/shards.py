"""A shard is a part of a pool's envs, held in this process or in a worker.

Both kinds are driven alike: `open` and `call` begin some work, and `answer` waits for its result. So the shards of a
pool can work at the same time. The work is a method of the shard's pool, or a `Task` that steps its envs many times.
"""

import contextlib
import pickle
import select
import threading
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from typing import Any

from upswing.core.child import Child
from upswing.core.errors import describe_exception
from upswing.core.spaces import Arrays
from upswing.core.watchdog import SimulatorCall, stalled
from upswing.envs.contract import Envs, Fault, Flags, GroupArrays, Pool, Reflex, Seeds, Step
from upswing.envs.host.pacing import CAN_MOVE, Pacer, Stepper, move_to
from upswing.envs.host.spare_workers import take_spare

START_SECONDS, _CLOSE_SECONDS, _LOOK_UP_SECONDS = 120.0, 2.0, 0.05
Task = Callable[[Envs], Any]
RUN = "run"
"""The call whose argument is a `Task`. It answers with the task's result and the number of steps that were taken."""


class WatchedEnvs:
    """A pool as a `Task` sees it. The parent process sees each call, and so can tell a hang from a long task."""

    def __init__(
        self, pool: Pool, call: SimulatorCall, parent: Connection | None = None, pacer: Pacer | None = None
    ) -> None:
        self._pool, self._call, self._parent, self._pacer, self.num_envs = pool, call, parent, pacer, pool.num_envs
        self._taken, self._next_look = 0, time.monotonic() + _LOOK_UP_SECONDS

    def run(self, task: Task) -> tuple[Any, int]:
        # A move may have been asked for as the last task ended.
        self._call.take_move()
        try:
            return task(self), self._taken
        finally:
            self._call.step = 0

    def reset(self, seeds: Seeds, active: Flags | None = None) -> GroupArrays:
        self._call.step = 0
        with self._call:
            return self._pool.reset(seeds, active)

    def step(self, actions: GroupArrays, active: Flags | None = None, reflex: Reflex | None = None) -> Step:
        self._keep_pace(now := time.monotonic())
        if now > self._next_look:
            self._next_look = now + _LOOK_UP_SECONDS
            # The parent sends nothing during a task, so it has hung up, as it does after Ctrl-C.
            if self._parent and self._parent.poll():
                raise EOFError

        def watched(observations: Arrays, rewards: list[float], info: list[dict[str, float]]) -> Arrays | None:
            if not reflex or (now := time.monotonic()) > self._next_look:
                return None
            if following := reflex(observations, rewards, info):
                self._call.next_step(now)
                self._keep_pace(now)
            return following

        self._call.step += 1
        with self._call:
            step = self._pool.step(actions, active, watched)
        self._taken += step.taken
        return step

    def _keep_pace(self, now: float) -> None:
        if self._pacer:
            self._pacer.look(now)
        elif self._parent and (core := self._call.take_move()) is not None:
            move_to(core)


class LocalShard:
    """Envs in this process. It does its work when asked for the answer, by which time the workers have begun theirs."""

    def __init__(self, envs: slice, make_pool: Callable[[], Pool], name: str, timeout: float) -> None:
        self.envs, self._make_pool = envs, make_pool
        self._making, self._calling = SimulatorCall(name, max(timeout, START_SECONDS)), SimulatorCall(name, timeout)
        self._pool: Pool | None = None
        self.beside: list[WorkerShard] = []
        """The workers that do each task at the same time as this shard."""

    def open(self) -> None:
        self._pool = None

    def call(self, method: str, *arguments: Any) -> None:
        self._method, self._arguments = method, arguments

    def answer(self) -> Any:
        if self._pool is None:
            with self._making:
                self._pool = self._make_pool()
            return None
        if self._method == RUN:
            return WatchedEnvs(self._pool, self._calling, pacer=self._pacer()).run(*self._arguments)
        with self._making if self._method == "renew" else self._calling:
            return getattr(self._pool, self._method)(*self._arguments)

    def begin_closing(self) -> None:
        """Only a worker can close in the background."""

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            with self._making:
                pool.close()

    def _pacer(self) -> Pacer | None:
        if not (self.beside and CAN_MOVE):
            return None
        own = Stepper(threading.get_native_id(), lambda: self._calling.step, move_to)
        return Pacer([*(worker.stepper() for worker in self.beside), own])


class WorkerShard:
    """Envs in a worker process, which runs `serve`."""

    def __init__(self, envs: slice, make_pool: Callable[[], Pool], timeout: float) -> None:
        self.envs, self._make_pool, self._timeout = envs, make_pool, timeout
        self._only_copy = 0 if envs.stop - envs.start == 1 else None
        self._child: Child | None = None

    def open(self) -> None:
        """Start the worker, unless that was done early. Its time to answer runs from now."""
        self._patience, self._heard = max(self._timeout, START_SECONDS), time.monotonic()
        if self._child:
            return
        self._child = take_spare() or Child(__name__)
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
        if method == RUN:
            # A task names the env's agents, whose class may be the user's script's.
            self._child.send((method, arguments))
        else:
            self._child.send_bytes(pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL))
        self._heard = time.monotonic()

    def answer(self) -> Any:
        assert self._child
        while not self._poll.poll(self._milliseconds_left()):
            if not self._milliseconds_left():
                raise self._failure(f"its worker {stalled(self._patience)}", patience=0)
        try:
            reply = self._child.connection.recv()
        except (EOFError, ConnectionError):
            problem = "its worker process {}. Use workers=0 to see the failure in this process."
            raise self._failure(problem, _CLOSE_SECONDS) from None
        if isinstance(reply, Fault):
            raise reply
        return reply

    def is_busy(self) -> bool:
        """Whether `answer` would have to wait."""
        return not self._poll.poll(0) and self._milliseconds_left() > 0

    def stepper(self) -> Stepper:
        assert self._child
        return Stepper(self._child.process.pid, self._child.status.last_step, self._child.status.ask_to_move)

    def begin_closing(self) -> None:
        if self._child:
            self._child.connection.close()

    def close(self, patience: float = _CLOSE_SECONDS) -> str | None:
        """Stop the worker, and say how it ended."""
        child, self._child = self._child, None
        return child.stop(patience) if child else None

    @staticmethod
    def ready(shards: Collection["WorkerShard"]) -> list["WorkerShard"]:
        """Wait until some of the shards have answered, or have run out of time, and give those."""
        by_descriptor, poll = {x._child.connection.fileno(): x for x in shards if x._child}, select.poll()
        for descriptor in by_descriptor:
            poll.register(descriptor, select.POLLIN)
        answered = {descriptor for descriptor, _ in poll.poll(min(shard._milliseconds_left() for shard in shards))}
        return [x for descriptor, x in by_descriptor.items() if descriptor in answered or not x._milliseconds_left()]

    def _milliseconds_left(self) -> float:
        """Until the worker counts as stalled. Each step of a task gives it the whole timeout again."""
        assert self._child
        heard = max(self._heard, self._child.status.last_start)
        return min(max(heard + self._patience - time.monotonic(), 0) * 1000, 2**31 - 1)

    def _failure(self, problem: str, patience: float) -> Fault:
        """Stop the worker, and give its fault. How it ended goes in place of any {} in `problem`."""
        call = self._child.status.read() if self._child else None
        fault = Fault(problem.format(self.close(patience)), self._only_copy, crashed=True)
        fault.step = call.step if call else None
        return fault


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
    call = SimulatorCall("a task", 0)
    with contextlib.closing(pool):
        while True:
            method, arguments = connection.recv()
            try:
                reply = getattr(WatchedEnvs(pool, call, connection) if method == RUN else pool, method)(*arguments)
            except Fault as fault:
                reply = fault
            connection.send_bytes(pickle.dumps(reply, pickle.HIGHEST_PROTOCOL))
