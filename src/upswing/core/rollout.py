"""The one form in which experience passes from a collector to an algorithm."""

from typing import Any, NamedTuple

from upswing.core.spaces import Arrays


class Rollout(NamedTuple):
    """Arrays whose first two axes are [time, lane]. A lane is one agent in one env."""

    observation: Arrays
    """Raw, as the env gave it, with any earlier frames, the action mask and the memory before the step.

    An algorithm gets it as float32, less any large offset."""
    action: tuple[Any, ...]
    """The raw sample of each part of the distribution, before squashing, rescaling and clipping."""
    distribution: Any
    """The distribution that the action was drawn from."""
    reward: Any
    terminated: Any
    truncated: Any
    final_observation: Arrays
    """What the action led to. At an episode's end it is the last observation, not the next episode's first."""
    valid: Any
    """False on a filler row, which enters no loss, statistic or step count."""
    reward_scale: Any = None
    """What `reward` has been divided by, once an algorithm gets it."""
    bonus: Any = None
    """The novelty bonus, which never had the env's units. `reward` includes it, times `novelty_weight`."""
    usual_reward: Any = None
    """The largest size of reward that has recurred, in the env's units, once an algorithm gets it."""

    @property
    def done(self) -> Any:
        return self.terminated | self.truncated
