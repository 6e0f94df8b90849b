"""A policy's history: the stacked frames and the recurrent state that it carries from one step to the next.

A *view* is an observation with that history added: each leaf stacked with its earlier frames, and the recurrent state
under its own key. A view is all that the policy needs, so a rollout or a replay buffer need know nothing of history.
"""

from dataclasses import dataclass

from jaxtyping import PyTree

from upswing.core.spaces import MASK, MEMORY, Arrays


@dataclass(frozen=True)
class History:
    """Builds views from batches of NumPy or JAX arrays. It is false for a policy with no history."""

    frames: int
    width: int
    """The size of the recurrent state, or 0."""

    def __bool__(self) -> bool:
        return self.frames > 1 or self.width > 0

    def begin(self, observation: Arrays) -> Arrays:
        """The view at an episode's start, where the first frame is repeated and the recurrent state is zero."""
        first = next(iter(observation.values()))
        xp = first.__array_namespace__()
        view = {
            name: xp.stack([a] * self.frames, axis=1) if self._stacks(name) else a for name, a in observation.items()
        }
        return view | ({MEMORY: xp.zeros((len(first), self.width), dtype="float32")} if self.width else {})

    def follow(self, view: Arrays, observation: Arrays, memory: PyTree) -> Arrays:
        """The view one step on. `memory` is what the policy gave for `view`."""
        xp = next(iter(observation.values())).__array_namespace__()
        followed = {
            name: xp.concat([view[name][:, 1:], array[:, None]], axis=1) if self._stacks(name) else array
            for name, array in observation.items()
        }
        return followed | ({MEMORY: xp.asarray(memory)} if self.width else {})

    def restart(self, view: Arrays, observation: Arrays, lanes: PyTree) -> Arrays:
        """`view`, but beginning from `observation` where `lanes` is true."""
        xp, fresh = lanes.__array_namespace__(), self.begin(observation)
        return {name: xp.where(lanes.reshape(-1, *[1] * (a.ndim - 1)), fresh[name], a) for name, a in view.items()}

    def _stacks(self, name: str) -> bool:
        return self.frames > 1 and name != MASK
