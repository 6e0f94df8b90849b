"""Putting a log's rows in the order in which they happened, and finding its episodes and its gaps."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from upswing.storage.log_columns import RawLog

_EPISODE_MARKS = {"episode", "terminated", "truncated", "done", "episode_start"}


class Timeline(NamedTuple):
    """The rows that have a place in time, in order."""

    rows: np.ndarray
    starts: np.ndarray
    """For each of those, whether it begins an episode or follows a gap."""
    repeats: np.ndarray
    """The rows that only repeat the one before them."""
    unplaced: np.ndarray
    """The rows with no episode, step or time, in a log whose other rows have one."""
    notes: list[str]
    has_whole_episodes: bool
    """Whether the log marks its episodes, and has no gap in them."""


def find_timeline(log: RawLog, count: int) -> Timeline:
    """Order the rows by episode, and then by step or else by time."""
    signals = log.signals
    notes: list[str] = []
    clock = signals["step"].astype(float) if "step" in signals else _seconds(signals, notes)
    episode = _episode_numbers(signals["episode"]) if "episode" in signals else np.zeros(count)
    placed = np.isfinite(episode) & (True if clock is None else np.isfinite(clock))
    rows = np.flatnonzero(placed)
    rows = rows[np.argsort(episode[rows], kind="stable")]
    repeats = rows[:0]
    if clock is not None:
        rows, repeats = _in_order(log, rows, episode, clock, notes)
    starts = np.ones(len(rows), bool)
    starts[1:] = np.diff(episode[rows]) != 0
    for name in signals.keys() & {"terminated", "truncated", "done"}:
        starts[1:] |= signals[name][rows[:-1]] == 1
    if "episode_start" in signals:
        starts |= signals["episode_start"][rows] == 1
    is_marked, episodes = bool(signals.keys() & _EPISODE_MARKS), starts.sum()
    if clock is not None:
        _mark_gaps(log, rows, np.diff(clock[rows]), starts, notes)
    elif not is_marked:
        notes.append("No column marks episodes, steps or times, so the rows are taken as one unbroken episode.")
    # A row with no place may have been a step between its neighbours.
    if clock is None:
        starts[1:] |= np.diff(np.cumsum(~placed)[rows]) != 0
    return Timeline(rows, starts, repeats, np.flatnonzero(~placed), notes, is_marked and starts.sum() == episodes)


def _in_order(
    log: RawLog, rows: np.ndarray, episode: np.ndarray, clock: np.ndarray, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The rows sorted by the clock within each episode, and apart from them those that are exact repeats."""
    ticks = np.diff(clock[rows])[np.diff(episode[rows]) == 0]
    if (ticks < 0).sum() > (ticks > 0).sum():
        notes.append("The rows run from newest to oldest, and are read in reverse.")
        rows = rows[::-1][np.argsort(episode[rows[::-1]], kind="stable")]
    # Without an episode column, a clock that goes back may have started again for a new episode.
    ordered = rows[np.lexsort((clock[rows], episode[rows]))] if "episode" in log.signals else rows
    tied = np.flatnonzero((np.diff(clock[ordered]) == 0) & (np.diff(episode[ordered]) == 0))
    for block in (*log.observation.values(), *log.action.values()):
        # A clock that starts again, or is coarser than the steps, cannot sort the rows.
        if not np.array_equal(block[ordered[tied]], block[ordered[tied + 1]], equal_nan=True):
            return rows, rows[:0]
    return np.delete(ordered, tied + 1), ordered[tied + 1]


def _mark_gaps(log: RawLog, rows: np.ndarray, ticks: np.ndarray, starts: np.ndarray, notes: list[str]) -> None:
    """Set `starts` wherever the clock does not advance by one step."""
    within = ~starts[1:]
    if not within.any():
        return
    if "step" in log.signals:
        name, skips, returns = "step numbers", ticks > 1, ticks < 1
    elif (usual := np.quantile(ticks[within], 0.5, method="lower")) > 0:
        name, skips, returns = "times", ticks > 1.5 * usual, ticks < 0
    else:
        notes.append("Most rows have the same time as the one before, so gaps cannot be seen. Add a step column.")
        return
    for found, what in ((skips & within, "skip ahead"), (returns & within, "start again")):
        if found.any():
            first = log.place(rows[1:][found][0])
            times = "once, at" if found.sum() == 1 else f"{found.sum():,} times, first at"
            notes.append(f"The {name} {what} {times} {first}. No transition spans such a gap.")
            starts[1:] |= found


def _episode_numbers(labels: np.ndarray) -> np.ndarray:
    """A number for each row's episode, or NaN. Names are numbered in the order in which they come."""
    if labels.dtype.kind in "fiub":
        return labels.astype(float)
    codes, names = pd.factorize(labels.astype(object))
    numbers = _as_numbers(names)[codes]
    if np.isfinite(numbers).mean() > 0.5 and np.nanmax(abs(numbers)) < 2**53:
        return numbers
    return np.where(labels == "", np.nan, codes)


def _as_numbers(texts: np.ndarray) -> np.ndarray:
    return pd.to_numeric(pd.Series(texts).astype(str).str.replace(",", "."), errors="coerce").to_numpy(float)


def _seconds(signals: dict[str, np.ndarray], notes: list[str]) -> np.ndarray | None:
    """Each row's time as a number, or None if the log has no times that can be read."""
    columns = [signals[name] for name in ("date", "time") if name in signals]
    if not columns:
        return None
    if columns[-1].dtype.kind in "fiu":
        return columns[-1].astype(float)
    texts = pd.Series(columns[0]).astype(str)
    if len(columns) == 2:
        texts = texts + " " + pd.Series(columns[1]).astype(str)
    sample = texts.iloc[len(texts) // 2]
    if np.isfinite(_as_numbers(np.array([sample]))[0]):
        times = _as_numbers(texts.to_numpy())
    elif formats := _date_formats(sample):
        some = texts.iloc[:: len(texts) // 5000 + 1]
        times = _dates(texts, min(formats, key=lambda form: _misfit(_dates(some, form))))
    else:
        clock_times = texts.where(texts.str.fullmatch(r"\d+:[\d:.]+")).str.replace(r"^(\d+:\d+)$", r"\1:00", regex=True)
        times = pd.to_timedelta(clock_times, errors="coerce").dt.total_seconds().to_numpy()
    if np.isfinite(times).mean() > 0.5:
        return times
    notes.append(f"Times such as {sample!r:.40} cannot be read, so gaps and the rows' order are not checked.")
    return None


def _date_formats(sample: str) -> list[str]:
    """Each format that a date may be in."""
    if sample[:4].isdigit() and sample[4:5] == "-":
        return ["ISO8601"]
    # pandas cannot guess a twelve-hour clock from every hour.
    sample = re.sub(r"\d+(:[\d:.]+ ?)[AP]M", r"11\1AM", sample)
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(sample, dayfirst=first) for first in (False, True)}
    # pandas does not guess at years of two digits, which spreadsheets write.
    if short_year := re.fullmatch(r"(\d\d?([./-])\w+\2)(\d\d)( .*)?", sample):
        return [form.replace("%Y", "%y") for form in _date_formats(short_year.expand(r"\g<1>20\3\4"))]
    return sorted(guesses - {None})


def _dates(texts: pd.Series, form: str) -> np.ndarray:
    dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


def _misfit(times: np.ndarray) -> tuple[int, float]:
    """How ill a format suits a log. Swapping the day and the month loses rows, or spreads them out."""
    read = times[np.isfinite(times)]
    return -len(read), np.ptp(read) if len(read) else 0
