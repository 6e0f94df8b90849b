"""A run's metrics: one row per update, in memory, in metrics.csv and as TensorBoard events."""

import bisect
import csv
import io
import itertools
import math
import os
import time
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from upswing.core.errors import StorageError
from upswing.storage.files import write_atomically, writing
from upswing.storage.run_folder import EVENTS, METRICS, event_files

_LEADING = ("step", "episode_return", "episode_length", "episodes", "eval_return")


class MetricsTable:
    """A run's metrics, as columns with one row per update. A missing value is NaN here, and empty in the file."""

    def __init__(self) -> None:
        self.columns: dict[str, array[float]] = {name: array("d") for name in _LEADING}

    def __len__(self) -> int:
        return len(self.columns["step"])

    def append(self, row: dict[str, float]) -> None:
        length = len(self)
        for name in row:
            if name not in self.columns:
                self.columns[name] = array("d", [math.nan] * length)
        for name, column in self.columns.items():
            column.append(row.get(name, math.nan))

    def drop_after(self, step: int) -> None:
        rows = bisect.bisect_right(self.columns["step"], step)
        for column in self.columns.values():
            del column[rows:]

    def row(self, index: int) -> dict[str, float]:
        return {name: column[index] for name, column in self.columns.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: np.array(column) for name, column in self.columns.items()}

    def last_returns(self, rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The mean return and the number of episodes, in the last `rows` of the rows in which any ended."""
        ended = np.array(list(itertools.islice(self._ended_episodes(), rows))[::-1]).reshape(-1, 2)
        return ended[:, 0], ended[:, 1]

    def recent_return(self, episodes: int) -> tuple[float, int]:
        """The mean training return over the last rows that hold `episodes` episodes, and how many they do hold."""
        total, count = 0.0, 0
        for mean, ended in self._ended_episodes():
            total, count = total + mean * ended, count + int(ended)
            if count >= episodes:
                break
        return total / count if count else math.nan, count

    def _ended_episodes(self) -> Iterator[tuple[float, float]]:
        rows = zip(reversed(self.columns["episode_return"]), reversed(self.columns["episodes"]), strict=True)
        return (row for row in rows if row[1] > 0)


def read_metrics(folder: Path, rows: int | None = None) -> MetricsTable:
    """The table in a run folder, or its first `rows` rows. Later rows may be half written, and are not read."""
    table, path = MetricsTable(), folder / METRICS
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for record in itertools.islice(csv.DictReader(file), rows):
                table.append({name: float(text or "nan") for name, text in record.items()})
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise StorageError(f"Cannot read {path}: {error}. Put it back as upswing wrote it, or delete it.") from error
    return table


def read_header(folder: Path) -> list[str]:
    """The names of the columns of a run whose metrics are known to be readable."""
    with (folder / METRICS).open(encoding="utf-8-sig", newline="") as file:
        return next(csv.reader(file))


def whole_rows(folder: Path) -> int:
    """How many rows have been written to their end, in a run that may be under way or may have been killed."""
    try:
        return max((folder / METRICS).read_bytes().count(b"\n") - 1, 0)
    except OSError as error:
        raise StorageError(f"Cannot read {folder / METRICS}: {error}.") from error


def read_columns(folder: Path, names: tuple[str, ...]) -> np.ndarray:
    """Read some columns of a finished run, as [column, row]. This is several times quicker than `read_metrics`."""
    path = folder / METRICS
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            places = list(map(next(rows, []).index, names))
            return np.array([[float(row[i] or "nan") for i in places] for row in rows]).reshape(-1, len(names)).T
    except (OSError, ValueError, IndexError, csv.Error) as error:
        raise StorageError(f"Cannot read {path}: {error}.") from error


class MetricsWriter:
    """Writes a table to metrics.csv and to TensorBoard as it grows. It first drops stored rows that the table lacks."""

    def __init__(self, folder: Path, table: MetricsTable, tensorboard: bool) -> None:
        self.path, self.table = folder / METRICS, table
        self.rewrite()
        # Earlier event files stay as they are, with their true times.
        logged = len(table) if event_files(folder) else 0
        next_step = int(table.columns["step"][logged - 1]) + 1 if logged else 0
        self._events = _EventFile(folder, next_step) if tensorboard else None
        if self._events:
            for row in map(table.row, range(logged, len(table))):
                self._events.write(row, seconds_ago=table.columns["seconds"][-1] - row["seconds"])

    def rewrite(self) -> None:
        self._width = len(self.table.columns)
        rows = [list(self.table.columns), *(self._cells(index) for index in range(len(self.table)))]
        write_atomically(self.path, _as_csv(rows))

    def write_last_row(self) -> None:
        """Append the table's last row. A row with a new column makes the whole file be written again."""
        if self._width != len(self.table.columns):
            self.rewrite()
        else:
            with writing(self.path), self.path.open("ab") as file:
                file.write(_as_csv([self._cells(-1)]))
        if self._events:
            self._events.write(self.table.row(-1))

    def sync(self) -> None:
        """Flush the rows to the disk, so that the checkpoint that follows is never ahead of them."""
        for path in (self.path, self._events.path) if self._events else (self.path,):
            with writing(path), path.open("ab") as file:
                os.fsync(file.fileno())

    def _cells(self, index: int) -> list[str]:
        values = self.table.row(index).values()
        return ["" if math.isnan(v) else f"{v:.0f}" if v.is_integer() and abs(v) < 1e15 else f"{v:.9g}" for v in values]


class _EventFile:
    """A TensorBoard event file. tensorboardX's writers would name it for the host, and sync each row to the disk."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.proto.event_pb2 import Event, SessionLog
        from tensorboardX.record_writer import masked_crc32c

        # TensorBoard never reads a file again from its start, and moves on only to one whose name sorts later.
        self.path, self._event, self._checksum = folder / f"{EVENTS}.{time.time_ns() // 1000}", Event, masked_crc32c
        self._append(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        # This record makes TensorBoard drop what it has from this step on.
        start = Event(wall_time=time.time(), step=first_step, session_log=SessionLog(status=SessionLog.START))
        self._append(start.SerializeToString())

    def write(self, row: dict[str, float], seconds_ago: float = 0.0) -> None:
        event = self._event(wall_time=time.time() - seconds_ago, step=int(row.pop("step")))
        for name, value in row.items():
            if not math.isnan(value):
                event.summary.value.add(tag=name, simple_value=value)
        self._append(event.SerializeToString())

    def _append(self, data: bytes) -> None:
        """A record is the data's length and then the data, each followed by its checksum."""
        parts = len(data).to_bytes(8, "little"), data
        with writing(self.path), self.path.open("ab") as file:
            file.write(b"".join(part + self._checksum(part).to_bytes(4, "little") for part in parts))


def _as_csv(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
