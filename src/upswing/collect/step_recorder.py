"""Keeping every step of the episodes that an `EpisodeRunner` plays."""

from collections.abc import Collection

import numpy as np

from upswing.core.leaves import Role
from upswing.core.spaces import MASK, MASK_KEY, Arrays, Layout
from upswing.core.traces import Trace
from upswing.envs.contract import Step
from upswing.envs.groups import ALL
from upswing.envs.spec import AgentSpec


class StepRecorder:
    """Keeps the steps of envs that have one agent, and that began their episodes together."""

    def __init__(self, spec: AgentSpec, most_elements: int) -> None:
        self._observation, self._action = (
            Layout(tuple(leaf for leaf in layout.leaves if leaf.size <= most_elements))
            for layout in (spec.observation, spec.action)
        )
        self._kept = [leaf.name for leaf in self._observation.leaves] + [MASK] * bool(spec.mask)
        self._steps: list[tuple[Arrays, Arrays, np.ndarray, list[dict[str, float]]]] = []

    def before(self, observation: Arrays, action: Arrays) -> None:
        # An env may change its action in place.
        self._acted = {name: observation[name] for name in self._kept}, {name: x.copy() for name, x in action.items()}

    def after(self, step: Step) -> None:
        self._steps.append((*self._acted, step.groups[ALL].reward, step.info))

    def trace(self, lane: int, length: int, terminated: bool, fields: Collection[str]) -> Trace:
        observations, actions, rewards, infos = zip(*self._steps[:length], strict=True)

        def elements(steps: tuple[Arrays, ...], name: str) -> np.ndarray:
            return np.array([step[name][lane] for step in steps]).reshape(length, -1).T

        def columns(layout: Layout, role: Role, steps: tuple[Arrays, ...]) -> dict[str, np.ndarray]:
            values = (column for leaf in layout.leaves for column in elements(steps, leaf.name))
            return dict(zip(layout.columns(role), values, strict=True))

        options = elements(observations, MASK) if MASK in self._kept else ()
        return Trace(
            columns(self._observation, "observation", observations),
            {f"{MASK_KEY}[{index}]": column for index, column in enumerate(options)},
            columns(self._action, "action", actions),
            np.array([reward[lane] for reward in rewards]),
            terminated,
            {f"info.{name}": np.array([info[lane].get(name, np.nan) for info in infos]) for name in fields},
        )
