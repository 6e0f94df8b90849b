"""What the gallery's policies are compared with: random actions, a constant action, and a drone that flies straight."""

import contextlib
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

from upswing.envs.open import open_env
from upswing.envs.random_actions import random_group_actions
from upswing.envs.registry import find_spec
from upswing.envs.tasks.drone import GRAVITY, MOST_STEPS, Drone
from upswing.settings.run import EnvSettings

FLIGHTS = 1000


def random_return(env: str, episodes: int) -> float:
    """Of uniformly random legal actions. With several agents, it is their mean."""
    rng, total = np.random.default_rng(0), 0.0
    with contextlib.closing(open_env(env, EnvSettings(backend="gymnasium"))) as source:
        pool = source.pool()
        observations, ended = pool.reset([0]), 0
        while ended < episodes:
            step = pool.step(random_group_actions(source.groups, observations, rng))
            rewards = np.concatenate([transition.reward for transition in step.groups.values()])
            observations, total, ended = step.observations, total + rewards.mean(), ended + int(step.done[0])
    return total / episodes


def constant_return(env_id: str, action: int, episodes: int) -> float:
    env, total = gymnasium.make(find_spec(env_id)), 0.0
    for seed in range(episodes):
        _, done = env.reset(seed=seed), False
        while not done:
            _, reward, terminated, truncated, _ = env.step(action)
            total, done = total + reward, terminated or truncated
    return total / episodes


def fly_straight(observation: dict[str, Any]) -> Any:
    """Holds 2 m/s towards the goal, and ignores the sensors."""
    goal, (*velocity, sine, cosine, spin) = observation["goal"], observation["motion"]
    wanted = 3 * (2 * goal / jnp.maximum(jnp.linalg.norm(goal), 1) - jnp.array(velocity)) + jnp.array([0, GRAVITY])
    lift = (wanted[1] * cosine - wanted[0] * sine) / GRAVITY - 1
    turn = 2 * (jnp.arctan2(-wanted[0], wanted[1]) - jnp.arctan2(sine, cosine)) - 0.3 * spin
    return jnp.clip(jnp.array([lift - turn, lift + turn]), -1, 1)


def arrivals(act: Callable[[dict[str, Any]], Any], obstacles: int = 6) -> float:
    """The share of the drone's flights that reach the goal with no collision. `act` takes a batch."""
    env, key = Drone(obstacles), jax.random.key(1000)
    state, observation = jax.vmap(env.reset)(jax.random.split(key, FLIGHTS))
    step, flying, arrived = jax.jit(jax.vmap(env.step, (None, 0, 0))), np.ones(FLIGHTS, bool), 0
    for _ in range(MOST_STEPS):
        state, observation, _, ended, _, info = step(key, state, act(observation))
        arrived, flying = arrived + np.sum(info["is_success"] & flying), flying & ~np.asarray(ended)
    return float(arrived) / FLIGHTS
