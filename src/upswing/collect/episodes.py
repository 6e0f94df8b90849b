"""The raw returns and the lengths of the episodes that pass through rollouts."""

from typing import NamedTuple

import numpy as np

from upswing.core.rollout import Rollout
from upswing.core.stored import stored


@stored("returns", "lengths")
class Episodes(NamedTuple):
    returns: np.ndarray
    lengths: np.ndarray

    @classmethod
    def begin(cls, lanes: int) -> "Episodes":
        return cls(np.zeros(lanes), np.zeros(lanes))


def follow_episodes(running: Episodes, rollout: Rollout) -> tuple[Episodes, Episodes]:
    """Continue each lane's `running` episode. Gives those that the rollout finishes, and those it leaves running."""
    valid = np.asarray(rollout.valid)
    done = np.asarray(rollout.terminated) | np.asarray(rollout.truncated)
    ended = done.sum(axis=0)
    last = np.cumsum(ended + 1) - 1
    first = last - ended
    episode = first + np.cumsum(done, axis=0) - done

    def totals(values: np.ndarray, so_far: np.ndarray) -> np.ndarray:
        sums = np.bincount(episode.ravel(), values.ravel(), minlength=last[-1] + 1)
        sums[first] += so_far
        return sums

    returns, lengths = totals(np.where(valid, rollout.reward, 0), running.returns), totals(valid, running.lengths)
    # An episode that ends in padding was dropped.
    whole = np.sort(episode[done & valid])
    return Episodes(returns[whole], lengths[whole]), Episodes(returns[last], lengths[last])
