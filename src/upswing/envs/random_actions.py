"""Uniformly random legal actions."""

from typing import Any

import numpy as np

from upswing.core.spaces import MASK, Arrays, Layout, Leaf
from upswing.envs.agents_pool import by_env
from upswing.envs.groups import AgentGroups
from upswing.envs.spec import AgentSpec


def random_step(form: AgentSpec | AgentGroups, observation: Any, envs: int, rng: np.random.Generator) -> Any:
    """Actions for a step of a pool, of one agent or of several."""
    if isinstance(form, AgentSpec):
        return random_actions(form.action, observation, rng)
    groups = form.groups.items()
    return {name: by_env(random_actions(group.layouts.action, observation[name], rng), envs) for name, group in groups}


def random_actions(layout: Layout, observation: Arrays, rng: np.random.Generator) -> Arrays:
    """One for each row of `observation`, within its mask if it has one."""
    lanes = len(next(iter(observation.values())))
    if MASK not in observation:
        return {leaf.name: _draw(leaf, lanes, rng) for leaf in layout.leaves}
    scores = np.split(observation[MASK] + rng.random((lanes, layout.options)), np.cumsum(layout.choices)[:-1], axis=1)
    chosen = (score.argmax(axis=1) for score in scores)
    actions = {leaf.name: _draw(leaf, lanes, rng) for leaf in layout.leaves}
    for leaf in layout.leaves:
        if leaf.discrete:
            values = np.stack([low + next(chosen) for low in leaf.low], axis=1)
            actions[leaf.name] = values.astype(leaf.dtype).reshape(lanes, *leaf.shape)
    return actions


def _draw(leaf: Leaf, lanes: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform, but near zero where there is no bound: the space's own sample can be 1e38, which no policy gives."""
    low, high = np.array(leaf.low, float), np.array(leaf.high, float)
    bounded, centre = (low > -leaf.unbounded_from) & (high < leaf.unbounded_from), np.clip(0, low, high)
    low = np.where(bounded, low, np.maximum(low, centre - 1))
    high = np.where(bounded, high, np.minimum(high, centre + 1))
    values = rng.uniform(low, high + leaf.is_integer, (lanes, leaf.size))
    return (np.floor(values) if leaf.is_integer else values).astype(leaf.dtype).reshape(lanes, *leaf.shape)
