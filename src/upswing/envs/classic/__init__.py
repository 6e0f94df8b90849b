"""JAX versions of Gymnasium's classic-control tasks. Their time limits come from Gymnasium's registry."""

from upswing.envs.classic.acrobot import Acrobot
from upswing.envs.classic.cartpole import CartPole
from upswing.envs.classic.mountain_car import MountainCar, MountainCarContinuous
from upswing.envs.classic.pendulum import Pendulum

BUILT_IN: dict[str, type] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
