"""Cutting a reward that is far larger than any that has recurred, so that one glitch cannot set the reward's scale."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Scalar

from upswing.core.stored import stored

# A size of reward is usual once it has come in this many windows, each of this many steps of all the lanes.
_RECURRENCES, _WINDOW = 4, 64
HEADROOM = 4.0
"""A reward of up to this many times the usual size counts in full."""
# In units of the usual size. A policy that did not learn from its first goal might never reach a second.
_LARGEST_GOAL = 1e4
# Its square must fit in float32.
_LARGEST_LONE_REWARD = 1e15


@stored("largest", "open_window")
class RewardLimit(NamedTuple):
    """The usual size of a reward is the largest that has recurred. Until any has, it is the smallest that is known."""

    largest: Float[Array, " recurrences"]
    """The largest size in each of the windows that had the largest ones, in falling order."""
    open_window: Float[Array, " 2"]
    """The steps so far and the largest size in a window that spans several short rollouts."""

    @classmethod
    def around(cls, size: float) -> "RewardLimit":
        """The limit for rewards that are known to reach `size`, which is 0 if nothing is known."""
        return cls(np.full(_RECURRENCES, size, np.float32), np.zeros(2, np.float32))  # type: ignore[arg-type]

    def observe(self, reward: Float[Array, "time lane"], valid: Bool[Array, "time lane"]) -> "RewardLimit":
        # Lanes may share a fault, as a team does, or copies that replay one file.
        sizes = jnp.where(valid, jnp.abs(reward), 0).max(axis=1)
        count = max(len(sizes) // _WINDOW, 1)
        windows = jnp.pad(sizes, (0, -len(sizes) % count)).reshape(count, -1).max(axis=1).at[0].max(self.open_window[1])
        steps = self.open_window[0] + len(sizes)
        is_open = steps < _WINDOW
        # The very first rewards have only each other to be compared with, so their upper quartile stands for them.
        paid = jnp.count_nonzero(sizes)
        quartile = jnp.sort(sizes)[-1 - jnp.where(paid > 1, (paid + 2) // 4, 0)]
        known = [self.largest, jnp.where(is_open, 0, windows), jnp.where(self.largest[0] > 0, 0, quartile)[None]]
        largest = jax.lax.top_k(jnp.concatenate(known), _RECURRENCES)[0]
        return RewardLimit(largest, jnp.where(is_open, jnp.stack([steps, windows[0]]), 0))

    @property
    def usual(self) -> Scalar:
        smallest = jnp.min(jnp.where(self.largest > 0, self.largest, jnp.inf))
        return jnp.minimum(smallest, jnp.where(self.largest[-1] > 0, jnp.inf, _LARGEST_LONE_REWARD))

    def correction_since(self, earlier: "RewardLimit") -> Scalar:
        """Under 1 if a first reward, which had nothing to be compared with, has now turned out to be an outlier."""
        believed, limit = jnp.minimum(earlier.largest[0], HEADROOM * earlier.usual), HEADROOM * self.usual
        return jnp.where(believed > limit, limit / believed, 1)


def cut_rewards(reward: Array, terminated: Array, usual: Scalar, headroom: float) -> Array:
    """The rewards within `headroom` times the usual size. A goal, which pays and ends the episode, is left whole."""
    is_goal = terminated & (reward > 0) & (reward <= _LARGEST_GOAL * usual)
    return jnp.where(is_goal, reward, jnp.clip(reward, -headroom * usual, headroom * usual))
