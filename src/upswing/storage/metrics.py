"""A run's metrics: one row per update, in memory, in metrics.csv and as TensorBoard events."""

import bisect
import csv
import io
import math
import os
import time
from array import array
from pathlib import Path

import numpy as np

from upswing.core.errors import StorageError
from upswing.storage.files import write_atomically, writing
from upswing.storage.run_folder import EVENTS, METRICS

_LEADING = ("step", "episode_return", "episode_length", "episodes", "eval_return")


class MetricsTable:
    """Columns of equal length. A value that a row lacks is NaN here, and empty in the file."""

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

    def recent_return(self, episodes: int) -> tuple[float, int]:
        """The mean training return over the last rows that hold `episodes` episodes, and how many they do hold."""
        total, count = 0.0, 0
        for mean, ended in zip(
            reversed(self.columns["episode_return"]), reversed(self.columns["episodes"]), strict=True
        ):
            if ended:
                total, count = total + mean * ended, count + int(ended)
            if count >= episodes:
                break
        return total / count if count else math.nan, count


def read_metrics(folder: Path, rows: int | None = None) -> MetricsTable:
    """The table in a run folder, or its first `rows` rows. What follows those may be a torn write, and is not read."""
    table, path = MetricsTable(), folder / METRICS
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for record in csv.DictReader(file):
                if len(table) == rows:
                    break
                table.append({name: float(text or "nan") for name, text in record.items()})
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise StorageError(f"Cannot read {path}: {error}. Put it back as upswing wrote it, or delete it.") from error
    return table


def read_columns(folder: Path, names: tuple[str, ...]) -> np.ndarray:
    """Only these columns of a finished run, as [column, row], which is several times quicker."""
    path = folder / METRICS
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            places = list(map(next(rows, []).index, names))
            return np.array([[float(row[i] or "nan") for i in places] for row in rows]).reshape(-1, len(names)).T
    except (OSError, ValueError, IndexError, csv.Error) as error:
        raise StorageError(f"Cannot read {path}: {error}.") from error


class MetricsWriter:
    """Keeps the files equal to a table. It starts by rewriting them, which drops rows from after a checkpoint."""

    def __init__(self, folder: Path, table: MetricsTable, tensorboard: bool) -> None:
        self.path, self.table = folder / METRICS, table
        self._events = _EventFile(folder / EVENTS) if tensorboard else None
        self.rewrite()
        for index in range(len(table)) if self._events else ():
            self._write_event(index)

    def rewrite(self) -> None:
        self._width = len(self.table.columns)
        rows = [list(self.table.columns), *(self._cells(index) for index in range(len(self.table)))]
        write_atomically(self.path, _as_csv(rows))

    def write_last_row(self) -> None:
        if self._width != len(self.table.columns):
            self.rewrite()
        else:
            with writing(self.path), self.path.open("ab") as file:
                file.write(_as_csv([self._cells(-1)]))
        self._write_event(-1)

    def sync(self) -> None:
        """Called before a checkpoint, so that no checkpoint is ahead of the rows on the disk."""
        with writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _cells(self, index: int) -> list[str]:
        values = self.table.row(index).values()
        return ["" if math.isnan(v) else f"{v:.0f}" if v.is_integer() and abs(v) < 1e15 else f"{v:.9g}" for v in values]

    def _write_event(self, index: int) -> None:
        if self._events:
            self._events.write(self.table.row(index))


class _EventFile:
    """tensorboardX's records, without its writer's thread, queue and habit of naming files after the host."""

    def __init__(self, path: Path) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        self.path, self._event = path, Event
        with writing(path):
            self._records = RecordWriter(str(path.absolute()))
            self._records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, row: dict[str, float]) -> None:
        event = self._event(wall_time=time.time(), step=int(row.pop("step")))
        for name, value in row.items():
            if not math.isnan(value):
                event.summary.value.add(tag=name, simple_value=value)
        with writing(self.path):
            self._records.write(event.SerializeToString())
            self._records.flush()

    def close(self) -> None:
        with writing(self.path):
            self._records.close()


def _as_csv(rows: list[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
