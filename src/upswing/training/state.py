"""`RunState`: all that changes while a run trains, and so all that a checkpoint holds."""

from pathlib import Path
from typing import NamedTuple

from jaxtyping import PyTree

from upswing.collect.collector import CollectorState
from upswing.collect.episodes import Episodes
from upswing.core.clock import Clock
from upswing.learning.state import LearnerState
from upswing.storage.checkpoint import Checkpoint, write_checkpoint
from upswing.training.self_play import Snapshots

_COUNTERS = ("step", "iteration", "reached_target")


class RunState(NamedTuple):
    """A run between two iterations. It has no random state, since every key follows from the seed and `iteration`."""

    learners: dict[str, LearnerState]
    """By group. A single agent is the group "all"."""
    collector: CollectorState
    episodes: dict[str, Episodes]
    """By group, the episode that is under way in each lane."""
    snapshots: Snapshots | None = None
    """In self-play, the past policies."""
    step: int = 0
    iteration: int = 0
    reached_target: bool = False
    warnings: tuple[str, ...] = ()
    """What has gone wrong so far without stopping the run, such as an absurd observation."""

    def save(self, path: Path, seed: int, clock: Clock) -> None:
        header = {"seed": seed} | {name: getattr(self, name) for name in _COUNTERS}
        times = {"seconds": clock.seconds(), "cpu_seconds": clock.cpu_seconds}
        rest = {"saved_envs": self.collector.saved_envs, "warnings": self.warnings}
        write_checkpoint(path, header | times | rest, self._trees())

    def restored(self, checkpoint: Checkpoint) -> "RunState":
        """The state that `checkpoint` holds, in the structure of this one."""
        header, (learners, envs, episodes, snapshots) = checkpoint.header, checkpoint.restore(self._trees()).values()
        state = RunState(learners, CollectorState(envs, header["saved_envs"]), episodes, snapshots)
        return state._replace(**{name: header[name] for name in _COUNTERS}, warnings=tuple(header.get("warnings", ())))

    def _trees(self) -> dict[str, PyTree]:
        """The arrays, under their names in the file."""
        envs = self.collector.arrays
        return {"learner": self.learners, "collector": envs, "episodes": self.episodes, "snapshots": self.snapshots}
