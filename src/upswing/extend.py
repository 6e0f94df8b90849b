"""What an algorithm of your own is built from."""

from upswing.algorithms.base import Algorithm
from upswing.algorithms.batch import Batch, critic_loss, make_batch
from upswing.algorithms.first_order import FirstOrder
from upswing.core.rollout import Rollout
from upswing.networks.agent import Agent
from upswing.networks.critics import CriticDesign
from upswing.settings.fields import setting

__all__ = [
    "Agent",
    "Algorithm",
    "Batch",
    "CriticDesign",
    "FirstOrder",
    "Rollout",
    "critic_loss",
    "make_batch",
    "setting",
]
