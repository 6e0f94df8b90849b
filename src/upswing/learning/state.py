"""What one policy's learning carries from update to update."""

from typing import Any, NamedTuple

from upswing.algorithms.novelty import Novelty
from upswing.maths.returns import RewardScaler
from upswing.maths.reward_limit import RewardLimit
from upswing.networks.agent import Agent


class LearnerState(NamedTuple):
    agent: Agent
    algorithm: Any
    rewards: RewardScaler
    novelty: Novelty | None = None
    reward_limit: RewardLimit | None = None
