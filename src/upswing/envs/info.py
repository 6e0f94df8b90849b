"""The numeric fields of `info`, totalled into columns of the metrics."""

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

NUMBERS = (float, int, np.floating, np.integer, np.bool_)
_USUAL_NUMBERS = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})
_PREFIXES = ("info/", "final_info/")
_COLUMNS_ON_SIGHT, _MOST_COLUMNS, _MOST_REMEMBERED = 128, 256, 4096


def is_one_number(array: np.ndarray) -> bool:
    return array.size == 1 and array.dtype.kind in "fiub"


def as_number(value: object) -> float | None:
    if isinstance(value, NUMBERS):
        return float(value)
    return float(value.item()) if isinstance(value, np.ndarray) and is_one_number(value) else None


def numeric_fields(info: Mapping[str, Any]) -> dict[str, float]:
    """The finite numbers in one step's `info`."""
    if _USUAL_NUMBERS.issuperset(map(type, info.values())):
        return {str(key): float(value) for key, value in info.items() if math.isfinite(value)}
    return {str(key): x for key, value in info.items() if (x := as_number(value)) is not None and math.isfinite(x)}


def mean_fields(infos: Iterable[Mapping[str, object]]) -> dict[str, float]:
    """The `numeric_fields` of several agents, each averaged over those that have it."""
    totals = InfoTotals()
    for info in infos:
        for key, number in numeric_fields(info).items():
            totals.count(key, number, 1)
    return totals.means()


class InfoHistory:
    """Remembers the episode in which one lane first gave each key, to tell whether the key recurs."""

    def __init__(self) -> None:
        self._first: dict[Hashable, int] = {}
        self.episode = 0

    def recurs(self, key: Hashable) -> bool:
        if len(self._first) > _MOST_REMEMBERED:
            self._first.clear()
        return self._first.setdefault(key, self.episode) != self.episode


class InfoTotals(dict[str, list[float]]):
    """The sum and the count of each field's finite values, over all steps and over episodes' last steps."""

    def __init__(self) -> None:
        self.recurring: set[Hashable] = set()
        """The keys that one lane has given in more than one episode."""

    def add_batch(self, key: str, values: np.ndarray, present: np.ndarray, done: np.ndarray) -> None:
        present = present & np.isfinite(values)
        for name, rows in ((f"info/{key}", present), (f"final_info/{key}", present & done)):
            if rows.any():
                self.count(name, float(values[rows].sum(dtype=float)), int(rows.sum()))

    def count(self, name: str, total: float, count: float) -> None:
        if name in self:
            self[name][0] += total
            self[name][1] += count
        else:
            self[name] = [total, count]

    def merge(self, other: "InfoTotals") -> None:
        self.recurring |= other.recurring
        for name, (total, count) in other.items():
            self.count(name, total, count)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in sorted(self.items())}


class InfoTally:
    """Totals the `info` of one lane, a step at a time."""

    def __init__(self) -> None:
        self._totals, self._history = InfoTotals(), InfoHistory()
        self._in_episode: dict[str, list[float]] = {}
        self._waiting: list[Mapping[str, Any]] = []
        """The latest ones that hold only plain numbers. Adding them up together is quicker."""

    def add(self, info: Mapping[str, Any], done: bool) -> None:
        # An array cannot wait, since the env may change it.
        if not done and _USUAL_NUMBERS.issuperset(map(type, info.values())):
            self._waiting.append({**info})
            return
        if self._waiting:
            self._add_waiting()
        self._add_one(info, done)

    def take(self) -> InfoTotals:
        """The totals since the last call."""
        self._flush()
        totals, self._totals = self._totals, InfoTotals()
        return totals

    def _add_one(self, info: Mapping[str, Any], done: bool) -> None:
        sums = self._in_episode
        for key, value in info.items():
            if (number := float(value) if isinstance(value, NUMBERS) else as_number(value)) is None:
                continue
            if (entry := sums.get(key)) is None:
                entry = sums[key] = [0.0, 0]
                if self._history.recurs(key):
                    self._totals.recurring.add(key)
            if math.isfinite(number):
                entry[0] += number
                entry[1] += 1
                if done:
                    self._totals.count(f"final_info/{key}", number, 1)
        if done:
            self._flush()
            self._history.episode += 1

    def _add_waiting(self) -> None:
        for keys, (first, *rest) in itertools.groupby(self._waiting, tuple):
            self._add_one(first, done=False)
            for key, column in zip(keys, zip(*(info.values() for info in rest), strict=True), strict=False):
                numbers, (total, count) = [*filter(math.isfinite, map(float, column))], self._in_episode[key]
                self._in_episode[key] = [functools.reduce(operator.add, numbers, total), count + len(numbers)]
        self._waiting = []

    def _flush(self) -> None:
        self._add_waiting()
        for key, (total, count) in self._in_episode.items():
            if count:
                self._totals.count(f"info/{key}", total, count)
        self._in_episode = {}


class InfoColumns:
    """Limits the columns of a whole run. Keys that change with each episode can take only half of the room."""

    def __init__(self, earlier: Iterable[str] = ()) -> None:
        self._names = {name for name in earlier if name.startswith(_PREFIXES)}

    def means(self, parts: Iterable[InfoTotals]) -> dict[str, float]:
        totals = InfoTotals()
        for part in parts:
            totals.merge(part)
        recurring = {f"{prefix}{key}" for key in totals.recurring for prefix in _PREFIXES}
        new = sorted(totals.keys() - self._names, key=lambda name: (name not in recurring, -totals[name][1], name))
        for name in new:
            if len(self._names) < (_MOST_COLUMNS if name in recurring else _COLUMNS_ON_SIGHT):
                self._names.add(name)
        return {name: mean for name, mean in totals.means().items() if name in self._names}
