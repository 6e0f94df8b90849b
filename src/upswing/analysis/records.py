"""What a report needs of one run folder."""

import contextlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from upswing.core.errors import StorageError, UpswingError
from upswing.settings.presets import preset_in
from upswing.storage import run_folder
from upswing.storage.config_file import read_toml
from upswing.storage.metrics import read_columns

SMOOTHED_EPISODES, SCORED_EPISODES = 20, 100
_MOST_POINTS = 500
_COLUMNS = ("step", "seconds", "episode_return", "episodes", "cpu_seconds")
_SCORE_KEYS = ("score", "capped", "terminated")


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
    """Less those spent compiling."""
    curve: np.ndarray | None = None
    """Rows of step, seconds, the smoothed training return, the best of those so far, and CPU seconds.

    Then come the seconds and the CPU seconds again, without compiling.
    """
    episodes: int = 0
    capped: float = math.nan
    """How many of the `episodes` behind `final` were cut. This and `terminated` are NaN if the run did not say."""
    terminated: float = math.nan
    gap: str | None = None
    """The run's own words, if its score is far from its training return."""
    code: str | None = None
    """A digest of the user's code."""
    versions: dict[str, str] = field(default_factory=dict)
    deliver: str = "last"
    preset: tuple[str, ...] | None = None
    """The settings that came from a preset, if it had one."""

    def steps_to(self, threshold: float) -> float:
        if self.curve is None or self.curve[3, -1] < threshold:
            return math.inf
        return float(self.curve[0, np.argmax(self.curve[3] >= threshold)])


def read_record(folder: Path, seed: int) -> Record:
    """A run that cannot be read counts as failed, so that one damaged folder does not hide the others."""
    try:
        summary = run_folder.read_summary(folder) if (folder / run_folder.SUMMARY).exists() else {}
        if summary.get("outcome") == "failed":
            return Record(folder, seed, "failed", summary["error"], code=summary.get("code"))
        if not run_folder.has_ended(summary):
            return Record(folder, seed, "unfinished", code=summary.get("code"))
        config = read_toml(folder / run_folder.CONFIG)
        step, seconds, mean, count, cpu_seconds = read_columns(folder, _COLUMNS)
        compiling = _compile_seconds(folder, seconds, summary)
    except UpswingError as error:
        return Record(folder, seed, "failed", str(error))
    curve, training, ended = None, math.nan, count > 0
    if ended.any():
        smooth = trailing_mean(mean[ended], count[ended], SMOOTHED_EPISODES)
        # A lucky first few episodes reach no threshold.
        enough = np.cumsum(count[ended]) >= min(SMOOTHED_EPISODES, count[ended].sum())
        best = np.maximum.accumulate(np.where(enough, smooth, -math.inf))
        # Only wall time is split into parts, so each row's CPU time is split in the same proportions.
        learning = 1 - np.diff(compiling, prepend=0) / np.maximum(np.diff(seconds, prepend=0), 1e-9)
        times = seconds - compiling, np.cumsum(np.diff(cpu_seconds, prepend=0) * learning.clip(0, 1))
        curve = np.stack([step[ended], seconds[ended], smooth, best, *(x[ended] for x in (cpu_seconds, *times))])
        curve = curve[:, np.unique(np.linspace(0, len(smooth) - 1, _MOST_POINTS).astype(int))]
        training = float(trailing_mean(mean[ended], count[ended], SCORED_EPISODES)[-1])
    final, capped, terminated = (math.nan if summary.get(name) is None else summary[name] for name in _SCORE_KEYS)
    return Record(
        folder,
        seed,
        "finished",
        final=final,
        training=training,
        steps=summary["steps"],
        seconds=summary["seconds"]["total"] - summary["seconds"]["compiling"],
        curve=curve,
        episodes=len(summary["returns"]),
        capped=capped,
        terminated=terminated,
        gap=(summary.get("gap") or {}).get("message"),
        code=summary.get("code"),
        versions=summary["versions"],
        deliver=config.get("deliver", Record.deliver),
        preset=preset_in(config),
    )


def trailing_mean(means: np.ndarray, counts: np.ndarray, episodes: int) -> np.ndarray:
    """At each row, the mean over the last `episodes` episodes. The oldest row among them counts in part."""
    seen, total = np.r_[0, np.cumsum(counts)], np.r_[0, np.cumsum(means * counts)]
    start = np.maximum(seen[1:] - episodes, 0)
    return (total[1:] - np.interp(start, seen, total)) / (seen[1:] - start)


def _compile_seconds(folder: Path, seconds: np.ndarray, summary: dict[str, Any]) -> np.ndarray:
    """The time spent compiling, up to each row."""
    with contextlib.suppress(StorageError):
        (recorded,) = read_columns(folder, ("compile_seconds",))
        if not np.isnan(recorded).any():
            return recorded
    # Version 0.1 kept only the total. It goes to the rows that took longer than usual, the slowest first.
    durations = np.diff(seconds, prepend=0)
    excess = np.maximum(durations - (np.median(durations[1:]) if len(durations) > 1 else 0), 0)
    order, shares = np.argsort(-excess), np.empty_like(excess)
    shares[order] = np.diff(np.minimum(np.cumsum(excess[order]), summary["seconds"]["compiling"]), prepend=0)
    return np.cumsum(shares)
