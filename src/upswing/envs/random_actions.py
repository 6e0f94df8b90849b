"""Uniformly random legal actions."""

import numpy as np

from upswing.core.spaces import MASK, Arrays, Layout, Leaf
from upswing.envs.contract import GroupArrays
from upswing.envs.groups import AgentGroups


def random_group_actions(groups: AgentGroups, observations: GroupArrays, rng: np.random.Generator) -> GroupArrays:
    return {name: random_actions(group.spec.action, observations[name], rng) for name, group in groups.by_name.items()}


def random_actions(layout: Layout, observation: Arrays, rng: np.random.Generator) -> Arrays:
    """An action for each row of `observation`, within its mask if it has one."""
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
