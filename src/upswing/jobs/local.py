"""Jobs in worker processes on this machine. Each process takes jobs in turn, and so compiles each shape once."""

import collections
import contextlib
import logging
import os
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path

import jax
import psutil

from upswing.core.child import Child
from upswing.core.devices import find_gpu, gpus
from upswing.core.errors import SettingError, UpswingError
from upswing.core.watchdog import stalled
from upswing.jobs.controller_run import is_controller_run, score_controller
from upswing.jobs.job import Job, OnProgress, SeedResult
from upswing.storage import run_folder
from upswing.storage.config_file import read_config
from upswing.training.train import reopen_run

_SAVING_SECONDS, _STALLED_SAVING_SECONDS, _WATCH_SECONDS = 60.0, 5.0, 0.5
# A process keeps every program that it has compiled, so it is replaced once it has grown by this many bytes.
_MOST_GROWTH = 3 * 10**8
_ONE_CORE = {"PJRT_NPROC": "1", "OMP_NUM_THREADS": "1"}


class LocalExecutor:
    """Does up to `slots` jobs at once, in processes that `launch` starts.

    A job runs on one core of the CPU, unless its `device` is gpu. Then it waits for a GPU of its own.
    """

    def __init__(self, slots: int, launch: Callable[..., Child] = Child) -> None:
        if os.name != "posix":
            raise SettingError("Studies run in worker processes, which need Linux or macOS.")
        self.slots, self._launch = slots, launch
        self._waiting: collections.deque[tuple[Job, bool]] = collections.deque()
        """Each job, and whether it needs a GPU."""
        self._cards: dict[Child, str] = {}
        self._busy: dict[Child, Job] = {}
        self._children: dict[Child, int | None] = {}
        """Each process, and its resident bytes after its first job."""
        self._uncollected: dict[Path, Job] = {}

    def submit(self, job: Job) -> None:
        self._waiting.append((job, _needs_gpu(job)))
        self._uncollected[job.folder] = job
        self._dispatch()

    def collect(self, on_progress: OnProgress) -> SeedResult:
        result = self._wait_for_result(on_progress)
        if self._uncollected[result.folder].may_mix_versions():
            raise SettingError(
                "A file that the runs depend on was changed while they ran, so they were stopped. Run the command "
                "again: to continue if you undo the change, or to start those runs afresh if you keep it."
            )
        del self._uncollected[result.folder]
        return result

    def close(self) -> None:
        for child in self._busy:
            child.process.terminate()
        for child in self._children:
            child.connection.close()
        for child in self._children:
            child.stop(_SAVING_SECONDS)
        for job in filter(Job.may_mix_versions, self._uncollected.values()):
            run_folder.clear(job.folder, keep_config=True)

    def _dispatch(self) -> None:
        while self._waiting and len(self._busy) < self.slots and (child := self._free_child(self._waiting[0][1])):
            self._children.setdefault(child, None)
            job, needs_gpu = self._waiting.popleft()
            self._busy[child] = job
            child.send((job.folder, job.changes, job.exact, needs_gpu))

    def _free_child(self, on_gpu: bool) -> Child | None:
        """An idle or a new process of this kind, or None if every GPU is busy."""
        for child in self._children:
            if child not in self._busy and (child in self._cards) == on_gpu:
                return child
        if not on_gpu:
            return self._launch(__name__, **_ONE_CORE)
        for card in _card_names():
            if card not in self._cards.values():
                platforms = jax.config.values["jax_platforms"] or ""
                child = self._launch(__name__, JAX_PLATFORMS=platforms, CUDA_VISIBLE_DEVICES=card)
                self._cards[child] = card
                return child
        return None

    def _wait_for_result(self, on_progress: OnProgress) -> SeedResult:
        while True:
            ready = wait([child.connection for child in self._busy], _WATCH_SECONDS)
            for child, job in self._busy.items():
                message = self._receive(child, job) if child.connection in ready else self._end_if_stalled(child, job)
                if isinstance(message, SeedResult):
                    del self._busy[child]
                    if child in self._children:
                        self._stop_if_grown(child)
                    self._dispatch()
                    return message
                if message:
                    on_progress({job.folder: message})

    def _receive(self, child: Child, job: Job) -> SeedResult | tuple[int, float]:
        try:
            return child.connection.recv()
        except (EOFError, ConnectionError):
            inside = f" inside {call.name}" if (call := child.status.read()) else ""
            return SeedResult(job.folder, error=f"Its process {self._stop(child)}{inside}.")

    def _end_if_stalled(self, child: Child, job: Job) -> SeedResult | None:
        """Enforce worker_timeout from outside, since a run cannot time out an env that it steps in its own process."""
        call = child.status.read()
        if call is None or call.seconds < call.patience:
            return None
        child.process.terminate()
        self._stop(child, _STALLED_SAVING_SECONDS)
        return SeedResult(job.folder, error=f"{call.name} {stalled(call.patience)}")

    def _stop_if_grown(self, child: Child) -> None:
        size = _resident_bytes(child)
        first = self._children[child] = self._children[child] or size
        if size > first + _MOST_GROWTH:
            self._stop(child)

    def _stop(self, child: Child, seconds: float = 1) -> str:
        del self._children[child]
        self._cards.pop(child, None)
        return child.stop(seconds)


def _resident_bytes(child: Child) -> int:
    """0 if it has ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return int(psutil.Process(child.process.pid).memory_info().rss)
    return 0


def _needs_gpu(job: Job) -> bool:
    """A study that asks for a GPU must have one. Any other job goes on without, as a resumed run does."""
    device = job.changes.get("device")
    # The worker reports a damaged config.
    with contextlib.suppress(UpswingError):
        device = device or read_config(run_folder.config_to_run(job.folder)).get("device")
    return device == "gpu" and find_gpu("gpu" if job.exact else "auto") is not None


def _card_names() -> list[str]:
    """Each GPU's name in CUDA_VISIBLE_DEVICES. A list that the user or a cluster has set there renumbers them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [listed.split(",")[gpu.local_hardware_id] if listed else str(gpu.local_hardware_id) for gpu in gpus()]


def serve(connection: Connection) -> None:
    """The program of a worker process. It sends each run's progress, and then its result."""
    # The parent says how to continue all its runs at once.
    logging.getLogger("upswing").addFilter(lambda record: not record.getMessage().startswith("Interrupted."))
    while True:
        folder, changes, exact, on_gpu = connection.recv()
        try:
            if exact and is_controller_run(folder):
                result = SeedResult(folder, score_controller(folder, changes))
            else:
                with contextlib.ExitStack() as resources:
                    loop = reopen_run(folder, changes, resources, has_spare_cores=on_gpu, exact=exact)
                    result = SeedResult(folder, loop.run(lambda *progress: connection.send(progress)).score)
        except Exception as error:
            result = SeedResult.failed(folder, error)
        connection.send(result)
