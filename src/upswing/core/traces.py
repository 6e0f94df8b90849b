"""The steps of evaluated episodes. They wait in a temporary file, so that any number of episodes fits in memory."""

import os
import pickle
import tempfile
from typing import NamedTuple

import numpy as np


class Trace(NamedTuple):
    """One episode of one agent. Each array has a row for each step, and the tables are by a record's column names."""

    observation: dict[str, np.ndarray]
    """What was acted on."""
    mask: dict[str, np.ndarray]
    action: dict[str, np.ndarray]
    reward: np.ndarray
    terminated: bool
    info: dict[str, np.ndarray]
    """NaN at the steps that did not give the field."""

    def columns(self) -> dict[str, np.ndarray]:
        return self.observation | self.mask | self.action | {"reward": self.reward} | self.info


class Traces:
    """The traces of one evaluation, by episode. Leaves with more than `most_elements` elements are left out."""

    def __init__(self, most_elements: int) -> None:
        self.most_elements, self._file = most_elements, tempfile.TemporaryFile()  # noqa: SIM115
        self.places: list[int] = []
        """Where each episode that counted is stored. Others may have been played, to find out where to cut them."""

    def store(self, trace: Trace) -> int:
        place = self._file.seek(0, os.SEEK_END)
        pickle.dump(trace, self._file)
        return place

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, episode: int) -> Trace:
        self._file.seek(self.places[episode])
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
