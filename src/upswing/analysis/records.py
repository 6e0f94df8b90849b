"""What a report needs of one run folder."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upswing.core.errors import StorageError
from upswing.storage import run_folder
from upswing.storage.metrics import read_columns

SMOOTHED_EPISODES, SCORED_EPISODES = 20, 100
_MOST_POINTS = 500
_COLUMNS = ("step", "seconds", "episode_return", "episodes", "cpu_seconds")


@dataclass(frozen=True)
class Record:
    folder: Path
    seed: int
    state: str
    """finished, failed or unfinished."""
    error: str = ""
    final: float = math.nan
    training: float = math.nan
    steps: int = 0
    seconds: float = math.nan
    curve: np.ndarray | None = None
    """Rows of step, seconds, the smoothed training return, the best of those so far, and CPU seconds."""

    def steps_to(self, threshold: float) -> float:
        if self.curve is None or self.curve[3, -1] < threshold:
            return math.inf
        return float(self.curve[0, np.argmax(self.curve[3] >= threshold)])


def read_record(folder: Path, seed: int) -> Record:
    """A run that cannot be read counts as failed, so that one damaged folder does not hide the others."""
    try:
        summary = run_folder.read_summary(folder) if (folder / run_folder.SUMMARY).exists() else {}
        if summary.get("outcome") == "failed":
            return Record(folder, seed, "failed", summary["error"])
        if not run_folder.has_ended(summary):
            return Record(folder, seed, "unfinished")
        step, seconds, mean, count, cpu_seconds = read_columns(folder, _COLUMNS)
    except StorageError as error:
        return Record(folder, seed, "failed", str(error))
    curve, training, ended = None, math.nan, count > 0
    if ended.any():
        smooth = trailing_mean(mean[ended], count[ended], SMOOTHED_EPISODES)
        # A lucky first few episodes reach no threshold.
        enough = np.cumsum(count[ended]) >= min(SMOOTHED_EPISODES, count[ended].sum())
        best = np.maximum.accumulate(np.where(enough, smooth, -math.inf))
        curve = np.stack([step[ended], seconds[ended], smooth, best, cpu_seconds[ended]])
        curve = curve[:, np.unique(np.linspace(0, len(smooth) - 1, _MOST_POINTS).astype(int))]
        training = float(trailing_mean(mean[ended], count[ended], SCORED_EPISODES)[-1])
    final = math.nan if summary["score"] is None else summary["score"]
    return Record(folder, seed, "finished", "", final, training, summary["steps"], summary["seconds"]["total"], curve)


def trailing_mean(means: np.ndarray, counts: np.ndarray, episodes: int) -> np.ndarray:
    """At each row, the mean over the last `episodes` episodes. The oldest row among them counts in part."""
    seen, total = np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(means * counts)]
    start = np.maximum(seen[1:] - episodes, 0)
    return (total[1:] - np.interp(start, seen, total)) / (seen[1:] - start)
