"""The past policies that self-play trains against. Against its present self alone, a policy could go in circles."""

from typing import NamedTuple

import numpy as np

from upswing.core.stored import stored
from upswing.networks.policy import Policy
from upswing.storage.run_folder import SNAPSHOTS


@stored("policies", "steps")
class Snapshots(NamedTuple):
    """The policy from the start of each tenth of the run."""

    policies: tuple[Policy, ...]
    steps: np.ndarray
    """When each was taken, or −1."""

    @classmethod
    def begin(cls, policy: Policy) -> "Snapshots":
        return cls((policy,) * len(SNAPSHOTS), np.full(len(SNAPSHOTS), -1))

    def updated(self, policy: Policy, step: int, progress: float) -> "Snapshots":
        """Take a snapshot if a new tenth has begun. An extended run repeats some tenths, and replaces theirs."""
        slot = min(int(progress * len(self.steps)), len(self.steps) - 1)
        if self.steps[slot] == self.steps.max() >= 0:
            return self
        steps = np.where(np.arange(len(self.steps)) == slot, step, self.steps)
        return Snapshots((*self.policies[:slot], policy, *self.policies[slot + 1 :]), steps)

    def draw(self, present: Policy, key: np.ndarray) -> Policy:
        """The next rollout's opponent: the present policy half of the time, and otherwise any snapshot."""
        rng = np.random.default_rng(key)
        return present if rng.random() < 0.5 else self.policies[rng.choice(np.flatnonzero(self.steps >= 0))]
