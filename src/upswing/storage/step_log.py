"""Logs of steps to imitate: reading one from any of its formats, and leaving out the rows that cannot be used."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from upswing.core import references
from upswing.core.errors import StorageError
from upswing.core.leaves import Leaf
from upswing.core.spaces import MASK, Arrays, Layout
from upswing.storage.log_arrays import minari_folder, minari_root, read_minari, read_npz
from upswing.storage.log_columns import RawLog, element_columns, listed

_TEXT = (".csv", ".tsv", ".txt")
_OTHER_TABLES = (".xlsx", ".xlsm", ".xls", ".ods", ".parquet", ".feather", ".json", ".npy", ".mat", ".h5", ".hdf5")
_MINARI_ID = re.compile(r"[\w./-]+-v\d+")
_PLACEHOLDERS = (-999999, -99999, -32768, -9999.99, -9999.9, -9999, -999.25, -999, 9999, 32767, 65535, 99999, 999999)
_LARGEST, _ROUNDING = 1e30, 1e-3
_FLAGS = ("terminated", "truncated", "done", "episode_start")
_Fault = tuple[str, list[str], np.ndarray, np.ndarray]
"""A cause, the names of some columns, their values, and which of those are at fault."""


@dataclass(frozen=True, eq=False)
class StepLog:
    """The usable rows of a log, in order. A row is an observation, the action taken on it, and what that step gave."""

    observation: Arrays
    """In the leaves' working dtypes, with `MASK` if the log has masks."""
    action: Arrays
    """In the env's units and dtypes."""
    reward: np.ndarray | None
    starts: np.ndarray
    """True at an episode's first row and after every gap, so that no history or transition spans one."""
    terminated: np.ndarray
    left_out: dict[str, int]
    """The number of rows that were left out, by cause."""
    notes: list[str]
    """Sentences for the user, which include those counts."""
    mean_return: float | None = None
    """None unless the log has rewards and whole episodes."""

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def digest(self) -> str:
        """A hash of the rows, which does not depend on the format that they were saved in."""
        content = hashlib.sha256()
        for array in (*self.observation.values(), *self.action.values(), self.reward, self.starts, self.terminated):
            content.update(b"" if array is None else np.ascontiguousarray(array).data)
        return content.hexdigest()[:16]


def is_log(source: object) -> bool:
    """Whether `source` is a log's path, or a Minari data set or its id, as opposed to a controller."""
    if not isinstance(source, str):
        return isinstance(source, os.PathLike) or hasattr(source, "iterate_episodes")
    if Path(source).suffix.lower() in (*_TEXT, ".npz", *_OTHER_TABLES):
        return True
    if source == "random" or references.is_reference(source) or references.is_placeholder(source):
        return False
    return bool(_MINARI_ID.fullmatch(source)) or os.path.isdir(os.path.expanduser(source))  # noqa: PTH111, PTH112


def locate_log(name: str) -> str:
    """The absolute path that a log's path or id stands for, so that it can be sent to a cluster, or else `name`."""
    places = [Path(name).expanduser(), *([minari_root() / name] if _MINARI_ID.fullmatch(name) else [])]
    return next((str(path.resolve()) for path in places if path.exists()), name)


def log_files(source: object) -> list[Path]:
    """The files that a log's path or id stands for."""
    if not (isinstance(source, str | os.PathLike) and is_log(source)):
        return []
    if _is_minari(source):
        return sorted(file for file in minari_folder(source).rglob("*") if file.is_file())
    if not (path := Path(source).expanduser()).is_file():
        raise StorageError(f"There is no log {path}.")
    return [path]


def read_log(source: object, observation: Layout, action: Layout, masked: bool, space: object = None) -> StepLog:
    """Read a log of an env with these layouts. `masked` says whether the policy takes an action mask.

    Given the env's observation `space`, rows outside its bounds are left out too.
    """
    # pandas takes a while to import, and only this needs it.
    from upswing.storage.log_order import find_timeline

    raw = _read_raw(source, observation, action, masked)
    signals, count = raw.signals, len(next(iter(raw.action.values())))
    if not count:
        raise StorageError(f"{source} has no rows.")
    if len(players := sorted(set(map(str, signals.get("player", ()))) - {""})) > 1:
        raise StorageError(f"{source} holds the steps of {listed(players)}. Keep only the rows of the one to imitate.")
    for name in [name for name, column in signals.items() if _is_blank(column)]:
        del signals[name]
        raw.notes.append(f"The column '{name}' holds no values, and is ignored.")
    timeline = find_timeline(raw, count)
    good, left_out, reasons = np.ones(count, bool), dict[str, int](), list[str]()

    def leave_out(cause: str, rows: np.ndarray, example: str = "") -> None:
        good[rows] = False
        if cause not in left_out:
            reasons.append(f"{cause} (first at {raw.place(rows.min())}{example})")
        left_out[cause] = left_out.get(cause, 0) + len(rows)

    for cause, rows in (("no episode, step or time", timeline.unplaced), ("a repeat of another", timeline.repeats)):
        if len(rows):
            leave_out(cause, rows)
    for cause, names, values, bad in _faults(raw, observation, action, space):
        if len(rows := np.flatnonzero(bad.any(axis=1) & good)):
            column = bad[rows[0]].argmax()
            value = float(values[rows[0], column])
            leave_out(
                cause, rows, f", in {names[column]}" if np.isnan(value) else f", where {names[column]} is {value:g}"
            )
    causes = "; ".join(f"{number:,} for {reason}" for number, reason in zip(left_out.values(), reasons, strict=True))
    if 2 * good.sum() < count - len(timeline.repeats):
        raise StorageError(
            f"Only {good.sum():,} of the {count:,} rows of {source} can be used. Left out: {causes}. "
            "Check that the log is in the env's units and within its spaces, or remove those rows."
        )
    notes = [f"{count - good.sum():,} of {count:,} rows are left out: {causes}."] if left_out else []
    if masked and raw.mask is None:
        notes.append("The env gives an action mask, but the log has none, so every action counts as legal in it.")
    if "done" in signals and "terminated" not in signals:
        notes.append("'done' is taken as a time limit. If it marks a terminal state, name the column 'terminated'.")
    kept = good[timeline.rows]
    rows, starts = timeline.rows[kept], (timeline.starts | np.r_[True, ~kept[:-1]])[kept]
    seen = {x.name: _shaped(x, raw.observation.pop(x.name)[rows], x.working_dtype) for x in observation.leaves}
    reward = signals["reward"][rows].astype(np.float32) if "reward" in signals else None
    is_whole = timeline.has_whole_episodes and not any(left_out.values())
    return StepLog(
        seen | ({} if raw.mask is None else {MASK: raw.mask[rows].astype(bool)}),
        {x.name: _shaped(x, raw.action[x.name][rows].clip(x.low, x.high), np.dtype(x.dtype)) for x in action.leaves},
        reward,
        starts,
        signals["terminated"][rows] == 1 if "terminated" in signals else np.zeros(len(rows), bool),
        left_out,
        notes + raw.notes + timeline.notes,
        float(reward.sum(dtype=float) / starts.sum()) if reward is not None and is_whole else None,
    )


def _is_minari(source: str | os.PathLike[str]) -> bool:
    return Path(source).expanduser().is_dir() or bool(_MINARI_ID.fullmatch(str(source)))


def _read_raw(source: object, observation: Layout, action: Layout, masked: bool) -> RawLog:
    from upswing.storage.log_csv import read_csv

    if not isinstance(source, str | os.PathLike) or _is_minari(source):
        return read_minari(source, observation, action, masked)
    path = Path(source).expanduser()
    if path.suffix.lower() not in (*_TEXT, ".npz"):
        raise StorageError(f"{path} is not in a format that logs are read from. Save it as 'CSV UTF-8', or as .npz.")
    try:
        path.stat()
        return (read_npz if path.suffix.lower() == ".npz" else read_csv)(path, observation, action, masked)
    except OSError as error:
        raise StorageError(f"Cannot read the log {path}: {error.strerror or error}.") from error


def _is_blank(column: np.ndarray) -> bool:
    return bool(np.isnan(column).all() if column.dtype.kind == "f" else column.dtype == object and (column == "").all())


def _shaped(leaf: Leaf, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return values.astype(dtype).reshape(len(values), *leaf.shape)


def _faults(raw: RawLog, observation: Layout, action: Layout, space: Any) -> Iterator[_Fault]:
    """Each check of the rows. A row that fails several is counted under the first."""
    seen_names, done_names = element_columns(observation, "observation"), element_columns(action, "action")
    seen = [(leaf, seen_names[leaf.name], raw.observation[leaf.name]) for leaf in observation.leaves]
    done = [(leaf, done_names[leaf.name], raw.action[leaf.name]) for leaf in action.leaves]
    flags = [([name], raw.signals[name][:, None]) for name in _FLAGS if name in raw.signals]
    flags += [] if raw.mask is None else [(["the mask"] * action.options, raw.mask)]
    rewards = [(["reward"], raw.signals["reward"][:, None])] if "reward" in raw.signals else []
    for names, values in (*((names, values) for _, names, values in seen + done), *rewards, *flags):
        yield "a missing value", names, values, ~np.isfinite(values)
    for leaf, names, values in seen + done:
        if not leaf.discrete and values.dtype.itemsize > 1:
            yield "a placeholder for no reading", names, values, _placeholders(values)
    for names, values in rewards:
        # A failure may really cost 9999.
        ended = np.reshape(raw.signals.get("terminated", raw.signals.get("done", 0)) == 1, (-1, 1))
        yield "a placeholder for no reading", names, values, _placeholders(values) & ~(ended & (abs(values) < _LARGEST))
    for leaf, names, values in seen:
        bounds = leaf if leaf.discrete else None if space is None else leaf.find(space)
        if bounds is not None or leaf.working_dtype == np.uint8:
            low, high = (0, 255) if bounds is None else (bounds.low, bounds.high)
            yield "an observation outside its space", names, values, _outside(leaf, values, low, high)
    for leaf, names, values in done:
        yield "an action outside its space", names, values, _outside(leaf, values, leaf.low, leaf.high)
    for names, values in flags:
        yield "a flag that is neither true nor false", names, values, (values != 0) & (values != 1)
    offset = 0
    for leaf, names, values in done if raw.mask is not None else ():
        if leaf.discrete and raw.mask is not None:
            options = np.nan_to_num(values).clip(leaf.low, leaf.high).astype(int) - np.array(leaf.low, int)
            options += offset + np.cumsum([0, *leaf.choices[:-1]])
            offset += sum(leaf.choices)
            yield "an action that its mask forbids", names, values, np.take_along_axis(raw.mask, options, 1) == 0


def _outside(leaf: Leaf, values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Which values are not in the leaf's space. One that rounding has put just past a bound is in it."""
    low, high = np.ravel(low).astype(float), np.ravel(high).astype(float)
    if leaf.is_integer:
        fractions = values != np.round(values) if values.dtype.kind == "f" else False
        return (values < low) | (values > high) | fractions
    bounded = (abs(low) < leaf.unbounded_from) & (abs(high) < leaf.unbounded_from)
    slack = _ROUNDING * (np.where(bounded, high, 0) - np.where(bounded, low, 0))
    return (values < low - slack - 1e-6 * abs(low)) | (values > high + slack + 1e-6 * abs(high))


def _placeholders(values: np.ndarray) -> np.ndarray:
    """Which values are a logger's code for no reading: one such as -9999, far from all the rest of its column."""
    found = abs(values) >= np.float64(_LARGEST)
    suspect = np.isin(values, np.array(_PLACEHOLDERS, np.result_type(values, np.float32)))
    for column in np.flatnonzero(suspect.any(axis=0)):
        own = values[:, column].astype(float)
        rest = own[~suspect[:, column] & ~found[:, column] & np.isfinite(own)]
        far = (own < rest.min() - np.ptp(rest)) | (own > rest.max() + np.ptp(rest)) if len(rest) else own == -9999
        found[:, column] |= suspect[:, column] & far
    return found
