"""What a policy carries from one step to the next.

A *view* is an observation with that past added: each leaf stacked with its earlier frames, and the memory under its
own key. A view is all that the policy needs, so whatever holds observations holds views with no more work.
"""

from dataclasses import dataclass
from typing import Any

from upswing.core.spaces import MASK, MEMORY, Arrays


@dataclass(frozen=True)
class History:
    """Its methods take batches, of NumPy or of JAX arrays."""

    frames: int
    width: int
    """The memory's, or 0."""

    def __bool__(self) -> bool:
        return self.frames > 1 or self.width > 0

    def begin(self, observation: Arrays) -> Arrays:
        """The view at an episode's start, where the first frame stands in for those before it."""
        first = next(iter(observation.values()))
        xp = first.__array_namespace__()
        view = {
            name: xp.stack([a] * self.frames, axis=1) if self._stacks(name) else a for name, a in observation.items()
        }
        return view | ({MEMORY: xp.zeros((len(first), self.width), dtype="float32")} if self.width else {})

    def follow(self, view: Arrays, observation: Arrays, memory: Any) -> Arrays:
        """The view one step on. `memory` is what the policy gave for `view`."""
        xp = next(iter(observation.values())).__array_namespace__()
        followed = {
            name: xp.concat([view[name][:, 1:], array[:, None]], axis=1) if self._stacks(name) else array
            for name, array in observation.items()
        }
        return followed | ({MEMORY: xp.asarray(memory)} if self.width else {})

    def restart(self, view: Arrays, observation: Arrays, lanes: Any) -> Arrays:
        """`view`, but beginning from `observation` where `lanes` is true."""
        xp, fresh = lanes.__array_namespace__(), self.begin(observation)
        return {name: xp.where(lanes.reshape(-1, *[1] * (a.ndim - 1)), fresh[name], a) for name, a in view.items()}

    def _stacks(self, name: str) -> bool:
        return self.frames > 1 and name != MASK
