"""How one of several seeds ended, and how far they all are."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upswing.core.errors import UpswingError, describe_exception
from upswing.storage.run_folder import read_summary
from upswing.training.progress import Show


@dataclass(frozen=True)
class SeedResult:
    folder: Path
    score: float | None = None
    error: str | None = None

    @property
    def seed(self) -> int:
        return int(self.folder.name.removeprefix("seed-"))

    @property
    def summary(self) -> dict[str, Any]:
        """Its summary.json, which says which policy was delivered and how the score's episodes ended."""
        return read_summary(self.folder)

    @classmethod
    def failed(cls, folder: Path, error: Exception) -> "SeedResult":
        return cls(folder, error=str(error) if isinstance(error, UpswingError) else describe_exception(error))


class Tally:
    """Shows the seeds' steps added up, and the mean of their recent returns."""

    def __init__(self, show: Show) -> None:
        self._show = show
        self._latest: dict[Path, tuple[int, float]] = {}

    def note(self, folder: Path, step: int, recent_return: float) -> None:
        self._latest[folder] = step, recent_return

    def update(self, folder: Path, step: int, recent_return: float) -> None:
        self.note(folder, step, recent_return)
        self.show()

    def show(self) -> None:
        returns = [value for _, value in self._latest.values() if not math.isnan(value)]
        self._show(sum(step for step, _ in self._latest.values()), sum(returns) / len(returns) if returns else math.nan)
