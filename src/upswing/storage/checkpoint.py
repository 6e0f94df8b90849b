"""The checkpoint: a run's whole state between two updates."""

from pathlib import Path
from typing import Any, NamedTuple

from upswing.collect.collector import CollectorState
from upswing.collect.episodes import Episodes
from upswing.core.errors import StorageError
from upswing.maths.returns import RewardScaler
from upswing.networks.agent import Agent
from upswing.storage.tensors import Tensors, fill_arrays, name_arrays, read_tensors, write_tensors

FORMAT_VERSION = 1


class LearnerState(NamedTuple):
    agent: Agent
    algorithm: Any
    rewards: RewardScaler


class RunState(NamedTuple):
    """No random state is here: every key is derived from the seed and the iteration."""

    learner: LearnerState
    collector: CollectorState
    episodes: Episodes
    step: int = 0
    iteration: int = 0
    reached_target: bool = False


class Checkpoint(NamedTuple):
    path: Path
    header: dict[str, Any]
    tensors: Tensors

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        return cls(path, *read_tensors(path, "checkpoint", FORMAT_VERSION))

    def restore(self, template: RunState) -> RunState:
        """The stored state, in the structure of a fresh one."""
        try:
            learner, arrays, episodes = (fill_arrays(v, self.tensors, name) for name, v in _trees(template).items())
        except ValueError as error:
            raise StorageError(
                f"{self.path} does not fit this run's env and settings: {error}. Undo the change, or start a new run."
            ) from error
        counters = (self.header[name] for name in ("step", "iteration", "reached_target"))
        return RunState(learner, CollectorState(arrays, self.header["saved_envs"]), episodes, *counters)


def write_checkpoint(path: Path, state: RunState, seed: int, seconds: dict[str, float]) -> None:
    header = {
        "seed": seed,
        "step": state.step,
        "iteration": state.iteration,
        "reached_target": state.reached_target,
        "seconds": seconds,
        "saved_envs": state.collector.saved_envs,
    }
    tensors = {key: array for name, tree in _trees(state).items() for key, array in name_arrays(tree, name).items()}
    write_tensors(path, "checkpoint", FORMAT_VERSION, header, tensors)


def _trees(state: RunState) -> dict[str, Any]:
    return {"learner": state.learner, "collector": state.collector.arrays, "episodes": state.episodes}
