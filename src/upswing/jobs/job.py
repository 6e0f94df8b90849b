"""A job is one training run to be done. An executor does jobs, and gives a result for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from upswing.core.errors import UpswingError, describe_exception
from upswing.core.types import Table
from upswing.jobs.files import JobFiles
from upswing.storage.run_folder import read_summary

OnProgress = Callable[[Mapping[Path, tuple[int, float]]], None]
"""Takes the step count and the recent return of each run that has advanced, by its folder."""


@dataclass(frozen=True)
class Job:
    """A run to train to its end. Its config is already in `folder`, so starting a run is the same as resuming it."""

    folder: Path
    changes: Table = field(default_factory=dict)
    """Settings that replace the stored ones, and the Python objects that a config file cannot name."""
    exact: bool = False
    """Whether the result must equal that of an unbroken run. If it cannot resume bit for bit, it starts again."""
    files: JobFiles = field(default_factory=JobFiles)
    """The user's files that the run reads. A cluster is sent them, and an exact job stops if they change."""


@dataclass(frozen=True)
class SeedResult:
    """How one seed's run ended: with a `score`, if it has one, or with an `error`."""

    folder: Path
    score: float | None = None
    error: str | None = None

    @property
    def seed(self) -> int:
        return int(self.folder.name.removeprefix("seed-"))

    @property
    def summary(self) -> Table:
        """Its summary.json, which says which policy was delivered and how the score's episodes ended."""
        return read_summary(self.folder)

    @classmethod
    def failed(cls, folder: Path, error: Exception) -> "SeedResult":
        return cls(folder, error=str(error) if isinstance(error, UpswingError) else describe_exception(error))


class Executor(Protocol):
    """A place where jobs are done: local processes, one vmapped program, or a Dask cluster."""

    @property
    def slots(self) -> int:
        """How many jobs it can do at once."""

    def submit(self, job: Job) -> None:
        """Queue a job."""

    def collect(self, on_progress: OnProgress) -> SeedResult:
        """Wait until some job has ended and its files are in its folder."""

    def close(self) -> None:
        """Make the runs that are under way save and stop."""
