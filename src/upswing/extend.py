"""The public names for writing an algorithm of your own, or for changing a built-in one."""

from upswing.algorithms.algorithm import Algorithm
from upswing.algorithms.first_order import FirstOrder
from upswing.algorithms.parts.batch import Batch, make_batch, to_rows
from upswing.algorithms.parts.phase import Phase
from upswing.algorithms.parts.terms import critic_loss
from upswing.algorithms.penalty_ppo import PenaltyPPO
from upswing.algorithms.ppo import PPO
from upswing.algorithms.replay.algorithm import PenaltyPPOReplay
from upswing.algorithms.trpo import TRPO
from upswing.algorithms.vpg import VPG
from upswing.core.rollout import Rollout
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.fields import setting

__all__ = [
    "PPO", "TRPO", "VPG", "Agent", "Algorithm", "Batch", "CriticDesign", "FirstOrder", "PenaltyPPO",
    "PenaltyPPOReplay", "Phase", "Rollout", "critic_loss", "make_batch", "setting", "to_rows",
]  # fmt: skip
