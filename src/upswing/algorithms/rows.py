"""From [time, lane] to one axis of rows, in the order that the policy needs."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from upswing.core.rollout import Rollout
from upswing.networks.agent import Agent
from upswing.networks.recurrent import Sequences


def as_rows(agent: Agent, rollout: Rollout, arrays: Any) -> tuple[Any, Array, Sequences | None]:
    """The arrays, and which of their rows are valid. With memory they come in runs, and filler completes the last."""
    if not agent.policy.history.width:
        return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), arrays), rollout.valid.ravel(), None
    steps = len(rollout.valid)
    span = min(agent.memory_span, steps)

    def in_runs(array: Array, mode: str = "edge") -> Array:
        array = jnp.pad(array, [(0, -steps % span)] + [(0, 0)] * (array.ndim - 1), mode)
        return array.reshape(-1, span, *array.shape[1:]).swapaxes(1, 2).reshape(-1, *array.shape[2:])

    follows = jnp.roll(rollout.valid & ~rollout.done, 1, axis=0) & (jnp.arange(steps) % span > 0)[:, None]
    return jax.tree.map(in_runs, arrays), in_runs(rollout.valid, "constant"), Sequences(in_runs(follows), span)
