"""Demonstrations: observations with the action to take in each, from a controller or a log."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from upswing.core.spaces import MASK, Arrays
from upswing.networks.heads import BoxHead
from upswing.networks.policy import Policy


@dataclass(frozen=True)
class Demonstrations:
    """A row for each step, with the episodes one after another."""

    observation: Arrays
    """Raw, with any action mask."""
    action: Arrays
    """In the env's units."""
    starts: np.ndarray
    """Whether a row is the first of its episode."""

    @classmethod
    def joined(cls, parts: Sequence["Demonstrations"]) -> "Demonstrations":
        fields = [(part.observation, part.action, part.starts) for part in parts]
        return cls(*jax.tree.map(lambda *arrays: np.concatenate(arrays), *fields))

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: np.ndarray) -> "Demonstrations":
        """These rows, in rising order. One that does not follow the last starts an episode."""
        observation, action = jax.tree.map(lambda array: array[rows], (self.observation, self.action))
        return Demonstrations(observation, action, self.starts[rows] | (np.diff(rows, prepend=-2) != 1))

    def views(self, rows: np.ndarray, frames: int) -> Arrays:
        """The observations of these rows, each stacked with its earlier frames as `History` stacks them."""
        stacked = np.maximum(rows[:, None] + np.arange(1 - frames, 1), self._first_rows[rows, None])
        return {name: x[stacked if frames > 1 and name != MASK else rows] for name, x in self.observation.items()}

    def targets(self, policy: Policy) -> tuple[np.ndarray, ...]:
        """For each of the policy's heads, the actions as `BoxHead.encode` gives them, or as the options' indices."""
        parts = []
        for head in policy.heads:
            flat = np.concatenate([self.action[leaf.name].reshape(len(self), -1) for leaf in head.leaves], axis=1)
            if isinstance(head, BoxHead):
                parts.append(((flat - head.offset) / head.scale).astype(np.float32))
            else:
                parts.append((flat - head.start).astype(np.int32))
        return tuple(parts)

    @functools.cached_property
    def _first_rows(self) -> np.ndarray:
        return np.maximum.accumulate(np.where(self.starts, np.arange(len(self)), 0))
