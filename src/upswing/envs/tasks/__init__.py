"""JAX versions of Gymnasium's classic-control tasks. Their time limits come from Gymnasium's registry."""

from upswing.envs.tasks.acrobot import Acrobot
from upswing.envs.tasks.cartpole import CartPole
from upswing.envs.tasks.mountain_car import MountainCar, MountainCarContinuous
from upswing.envs.tasks.pendulum import Pendulum

BUILT_IN: dict[str, type] = {
    "Acrobot-v1": Acrobot,
    "CartPole-v1": CartPole,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Pendulum-v1": Pendulum,
}
