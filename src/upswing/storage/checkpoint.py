"""The checkpoint: a run's whole state between two updates."""

from pathlib import Path
from typing import Any, NamedTuple

from upswing.collect.collector import CollectorState
from upswing.core.clock import Clock
from upswing.core.errors import StorageError
from upswing.storage.migration import fill_migrated
from upswing.storage.tensors import Tensors, name_arrays, read_tensors, write_tensors

FORMAT_VERSION = 2


class RunState(NamedTuple):
    """No random state is here: every key is derived from the seed and the iteration."""

    learner: Any
    """A `LearnerState` or, with several agents, one for each group."""
    collector: CollectorState
    episodes: Any
    """The `Episodes` under way, in the same form."""
    step: int = 0
    iteration: int = 0
    reached_target: bool = False
    snapshots: Any = None
    """In self-play, the past policies."""
    warnings: tuple[str, ...] = ()
    """What has gone wrong so far without stopping the run, such as an absurd reading."""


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
            trees = {
                name: fill_migrated(tree, self.header, self.tensors, name) for name, tree in _trees(template).items()
            }
        except ValueError as error:
            raise StorageError(
                f"{self.path} does not fit this run's env and settings: {error}. "
                "The env's spaces, the networks, buffer_size and the groups are fixed once a run starts. "
                "Undo the change, or start a new run."
            ) from error
        collector = CollectorState(trees.pop("collector"), self.header["saved_envs"])
        counters = {name: self.header[name] for name in ("step", "iteration", "reached_target")}
        return RunState(collector=collector, **trees, **counters, warnings=tuple(self.header.get("warnings", ())))


def write_checkpoint(path: Path, state: RunState, seed: int, clock: Clock) -> None:
    header = {
        "seed": seed,
        "step": state.step,
        "iteration": state.iteration,
        "reached_target": state.reached_target,
        "seconds": clock.seconds(),
        "cpu_seconds": clock.cpu_seconds,
        "saved_envs": state.collector.saved_envs,
        "warnings": state.warnings,
    }
    tensors = {key: array for name, tree in _trees(state).items() for key, array in name_arrays(tree, name).items()}
    write_tensors(path, "checkpoint", FORMAT_VERSION, header, tensors)


def _trees(state: RunState) -> dict[str, Any]:
    return {
        "learner": state.learner,
        "collector": state.collector.arrays,
        "episodes": state.episodes,
        "snapshots": state.snapshots,
    }
