"""The parts of a run, which `setup.py` builds and `iteration.py` uses."""

import logging
from dataclasses import dataclass

from upswing.collect.collector import Collector
from upswing.collect.episodes import Episodes
from upswing.collect.evaluate import Evaluation, Evaluator
from upswing.core.clock import Clock
from upswing.core.errors import StorageError
from upswing.core.seeding import Stream, stream_key
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.groups import ALL, AgentGroups
from upswing.envs.host import saved_state
from upswing.learning.learner import Learner
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.metrics import read_metrics
from upswing.storage.run_folder import METRICS
from upswing.training.config import Config
from upswing.training.state import RunState, Snapshots


@dataclass(frozen=True)
class Engine:
    """Everything that a run works with, apart from its `RunState`."""

    config: Config
    env: OpenEnv
    learners: dict[str, Learner]
    """One for each group that learns."""
    collector: Collector
    evaluator: Evaluator
    evaluates: bool
    """Whether the policy is evaluated during training."""
    opponent: Policy | None
    """The saved policy that the setting `opponent` names."""
    clock: Clock

    def start(self, checkpoint: Checkpoint | None) -> RunState:
        """The state of a new run, or of the one that `checkpoint` holds."""
        seed, iteration = self.config.run.seed, checkpoint.header["iteration"] if checkpoint else 0
        envs = self.collector.start(stream_key(seed, Stream.RESET, iteration))
        learners = {name: learner.start() for name, learner in self.learners.items()}
        episodes = {name: Episodes.begin(learner.algorithm.num_envs) for name, learner in self.learners.items()}
        snapshots = Snapshots.begin(learners[ALL].agent.policy) if self.env.settings.self_play else None
        fresh = RunState(learners, envs, episodes, snapshots)
        return self._resume(fresh, checkpoint) if checkpoint else fresh

    def policy(self, state: RunState) -> Policy | Team:
        return as_one_policy({name: state.learners[name].agent.policy for name in self.learners}, self.env.groups)

    def evaluate(self, policy: Policy | Team) -> Evaluation:
        """Play the episodes of an evaluation. They are always the same, so policies are compared on equal terms."""
        return self.play(policy, self.config.run.eval_episodes, Stream.EVALUATE)

    def play(self, policy: Policy | Team, episodes: int, stream: Stream, sample: bool = False) -> Evaluation:
        """Play whole episodes on the evaluation's env. One stream always gives the same episodes."""
        return self.evaluator.evaluate(policy, episodes, stream_key(self.config.run.seed, stream), sample)

    def _resume(self, fresh: RunState, checkpoint: Checkpoint) -> RunState:
        header, folder, run = checkpoint.header, checkpoint.path.parent, self.config.run
        if header["seed"] != run.seed:
            raise StorageError(f"{checkpoint.path} is from a run with seed {header['seed']}, not {run.seed}.")
        state = fresh.restored(checkpoint)
        self.clock.add_earlier(header["seconds"], header["cpu_seconds"])
        columns = read_metrics(folder, min(state.iteration, 1)).columns if (folder / METRICS).exists() else {}
        if self.collector.restore(state.collector, columns):
            return state
        if state.iteration and state.step < run.steps:
            logging.getLogger("upswing").warning(
                f"{self.env.name} has no {saved_state.METHODS}, so its episodes restart here. "
                "Learning goes on, but will not match an unbroken run bit for bit."
            )
        learners = {name: learner.with_episodes_restarted() for name, learner in state.learners.items()}
        return state._replace(learners=learners, collector=fresh.collector, episodes=fresh.episodes)


def as_one_policy(policies: dict[str, Policy], groups: AgentGroups) -> Policy | Team:
    """What a user gets: the policy itself if one group learns, and otherwise a `Team`."""
    if len(policies) == 1:
        return next(iter(policies.values()))
    return Team(policies, tuple((str(agent), name) for name, x in groups.learners.items() for agent in x.agents))
