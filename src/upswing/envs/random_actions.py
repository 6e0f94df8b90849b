"""Legal actions that need no policy: uniformly random ones, and those nearest 0."""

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
    chosen = _best_options(layout, observation[MASK] + rng.random((lanes, layout.options)))
    return {leaf.name: _draw(leaf, lanes, rng) for leaf in layout.leaves} | chosen


def zero_actions(layout: Layout, observation: Arrays) -> Arrays:
    """The action nearest 0 for each row of `observation`, within its mask if it has one."""
    lanes = len(next(iter(observation.values())))
    nearest = {x.name: np.clip(0, x.low, x.high).astype(x.dtype).reshape(1, *x.shape) for x in layout.leaves}
    actions = {name: action.repeat(lanes, axis=0) for name, action in nearest.items()}
    if MASK not in observation:
        return actions
    ranges = (pair for leaf in layout.leaves if leaf.discrete for pair in zip(leaf.low, leaf.high, strict=True))
    distance = np.abs(np.concatenate([np.arange(low, high + 1) for low, high in ranges]))
    return actions | _best_options(layout, np.where(observation[MASK], -distance, -np.inf))


def _best_options(layout: Layout, scores: np.ndarray) -> Arrays:
    """The discrete leaves, with the option of the highest score in each choice. `scores` is laid out like a mask."""
    chosen = (score.argmax(axis=1) for score in np.split(scores, np.cumsum(layout.choices)[:-1], axis=1))
    return {
        leaf.name: np.stack([low + next(chosen) for low in leaf.low], 1).astype(leaf.dtype).reshape(-1, *leaf.shape)
        for leaf in layout.leaves
        if leaf.discrete
    }


def _draw(leaf: Leaf, lanes: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform, but near zero where there is no bound: the space's own sample can be 1e38, which no policy gives."""
    low, high = np.array(leaf.low, float), np.array(leaf.high, float)
    bounded, centre = (low > -leaf.unbounded_from) & (high < leaf.unbounded_from), np.clip(0, low, high)
    low = np.where(bounded, low, np.maximum(low, centre - 1))
    high = np.where(bounded, high, np.minimum(high, centre + 1))
    values = rng.uniform(low, high + leaf.is_integer, (lanes, leaf.size))
    return (np.floor(values) if leaf.is_integer else values).astype(leaf.dtype).reshape(lanes, *leaf.shape)
