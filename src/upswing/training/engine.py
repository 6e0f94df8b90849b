"""The parts that move a `RunState` on: the env, the collector, the learner and the scorer."""

import contextlib
import dataclasses
import logging
from typing import Any

import jax
import numpy as np

from upswing.collect.collector import Collected, Collector, CollectorState
from upswing.collect.compiled import CompiledCollector
from upswing.collect.episodes import Episodes, follow_episodes
from upswing.collect.host import HostCollector, Hosted
from upswing.collect.scoring import Evaluation, Scorer
from upswing.core.clock import Clock
from upswing.core.errors import EnvError, SettingError, StorageError
from upswing.core.seeding import Stream, stream_key
from upswing.envs import saved_state
from upswing.envs.check import inspect_env
from upswing.envs.lone_pool import LonePool
from upswing.envs.open import OpenEnv
from upswing.envs.spec import AgentSpec
from upswing.envs.wrappers import require_raw
from upswing.inference.evaluate import load_opponent, log_restarts, open_for_policy
from upswing.learning.learner import Learner
from upswing.learning.state import LearnerState
from upswing.networks.heads import require_resolution
from upswing.storage.checkpoint import Checkpoint, RunState
from upswing.storage.metrics import read_metrics
from upswing.storage.run_folder import METRICS
from upswing.training.config import Config
from upswing.training.footprint import refuse_oversized
from upswing.training.warm_start import warm_start

_TIMED_STEPS, _TIMED_SECONDS = 3, 0.5
_log = logging.getLogger("upswing")


def episode_columns(finished: Episodes) -> dict[str, float]:
    if not len(finished.returns):
        return {"episodes": 0.0}
    means = {"episode_return": float(finished.returns.mean()), "episode_length": float(finished.lengths.mean())}
    return {"episodes": float(len(finished.returns)), **means}


class Engine:
    """Making one finds every mistake that can be found without compiling. `resources` closes its envs."""

    def __init__(
        self,
        config: Config,
        source: OpenEnv,
        eval_env: Any,
        resources: contextlib.ExitStack,
        resuming: bool,
        clock: Clock,
        has_spare_cores: bool = True,
    ) -> None:
        self.config, self.source, self.seed, self.clock = config, source, config.run.seed, clock
        refuse_oversized(config, source)
        if config.env_settings.env_restarts and source.fixed_lanes is not None:
            raise SettingError(f"env_restarts needs an id, a class or a factory of one env, and {source.name} is not.")
        # The step time decides whether envs get worker processes.
        source.step_seconds, source.has_spare_cores = self._check(source), has_spare_cores
        policy = self.create_learners(resuming)
        evaluated = source if eval_env is None else self._open_eval_env(eval_env, policy, resources)
        if evaluated is not source:
            require_raw(evaluated, trained_through=resuming)
        if config.algorithm.num_envs == 1:
            evaluated.most_copies = 1
        self.evaluates = bool(config.run.eval_every) and (eval_env is not None or source.fixed_lanes is None)
        if config.run.eval_every and not self.evaluates:
            _log.warning(f"{source.name} is already made, so evaluation during training needs eval_env=. It is off.")
        self.collector = self.create_collector(policy)
        resources.callback(self.collector.close)
        pool = self.collector.pool if isinstance(self.collector, Hosted) and evaluated is source else None
        borrow = pool.lend if isinstance(pool, LonePool) else None
        self._scorer = Scorer(evaluated, policy, config.run.eval_max_steps, clock, load_opponent(evaluated), borrow)
        resources.callback(self._scorer.close)
        resources.callback(log_restarts, source)

    def create_learners(self, resuming: bool) -> Any:
        """Gives the untrained policy."""
        self.learner = self.create_learner(self.source.layouts, self.config.algorithm.num_envs, resuming)
        return self.learner.first.agent.policy

    def create_learner(self, layouts: AgentSpec, lanes: int, resuming: bool, index: int = 0) -> Learner:
        config, algorithm = self.config, dataclasses.replace(self.config.algorithm, num_envs=lanes)
        if not resuming:
            require_resolution(layouts.action)
        first = LearnerState.create(algorithm, config.network, layouts, stream_key(self.seed, Stream.NETWORKS, index))
        if config.run.warm_start and not resuming:
            first = warm_start(first, config.run.warm_start, config.network.initial_std)
        return Learner(algorithm, layouts, first, self.clock)

    def create_collector(self, policy: Any) -> Collector:
        algorithm = self.config.algorithm
        kind = CompiledCollector if self.source.kind == "compiled" else HostCollector
        return kind(self.source, policy, algorithm.num_envs, algorithm.rollout_steps, self.clock)

    def fresh_state(self, envs: CollectorState) -> RunState:
        return RunState(self.learner.start(), envs, Episodes.begin(self.config.algorithm.num_envs))

    def start(self, checkpoint: Checkpoint | None) -> RunState:
        iteration = checkpoint.header["iteration"] if checkpoint else 0
        fresh = self.fresh_state(self.collector.start(stream_key(self.seed, Stream.RESET, iteration)))
        if checkpoint is None:
            return fresh
        if checkpoint.header["seed"] != self.seed:
            raise StorageError(
                f"{checkpoint.path} is from a run with seed {checkpoint.header['seed']}, not {self.seed}."
            )
        state = checkpoint.restore(fresh)
        self.clock.add_earlier(checkpoint.header["seconds"], checkpoint.header["cpu_seconds"])
        folder = checkpoint.path.parent
        columns = read_metrics(folder, min(iteration, 1)).columns if (folder / METRICS).exists() else {}
        if self.collector.restore(state.collector, columns):
            return state
        if iteration and state.step < self.config.run.steps:
            _log.warning(
                f"{self.source.name} has no {saved_state.METHODS}, so its episodes restart here. "
                "Learning goes on, but will not match an unbroken run bit for bit."
            )
        learner = jax.tree.map(
            LearnerState.with_episodes_restarted, state.learner, is_leaf=lambda x: isinstance(x, LearnerState)
        )
        return state._replace(learner=learner, collector=fresh.collector, episodes=fresh.episodes)

    def policy(self, state: RunState) -> Any:
        return state.learner.agent.policy

    def sole_learner(self, state: RunState) -> LearnerState | None:
        return state.learner

    def progress(self, state: RunState) -> float:
        return state.step / self.config.run.steps

    def key(self, stream: Stream, state: RunState) -> np.ndarray:
        return stream_key(self.seed, stream, state.iteration)

    def correlation(self, state: RunState) -> float | None:
        return self.config.algorithm.at(self.progress(state)).noise_correlation

    def advance(self, state: RunState) -> tuple[RunState, dict[str, float]]:
        """One rollout and one update."""
        key = self.key(Stream.COLLECT, state)
        collected = self.collector.collect(
            self.policy(state), state.collector, key, state.step, self.correlation(state)
        )
        if not np.asarray(collected.rollout.valid).any():
            # Restarts dropped all of it, and Adam's momentum would move the policy all the same.
            return self.account(state, collected, None)
        key = self.key(Stream.LEARN, state)
        return self.account(
            state,
            collected,
            self.learner.learn(self.learner.algorithm.at(self.progress(state)), state.learner, collected.rollout, key),
        )

    def account(self, state: RunState, collected: Collected, learned: Any) -> tuple[RunState, dict[str, float]]:
        """The next state and its row of metrics."""
        step = state.step + int(np.count_nonzero(np.asarray(collected.rollout.valid)))
        finished, running = follow_episodes(state.episodes, collected.rollout)
        row = {"step": float(step), **episode_columns(finished)}
        learner, warnings = state.learner, state.warnings + collected.warnings
        if learned is not None:
            learner = learned[0]
            row |= self.learner.read_metrics(learned, self.progress(state), step)
            warnings += self.learner.warnings(learned, state.step, self.config.algorithm.num_envs)
        row |= self.time_columns() | collected.info
        return RunState(learner, collected.state, running, step, state.iteration + 1, warnings=warnings), row

    def time_columns(self) -> dict[str, float]:
        split = self.clock.seconds()
        return {"seconds": split["total"], "cpu_seconds": self.clock.cpu_seconds, "compile_seconds": split["compiling"]}

    def evaluate(self, policy: Any) -> Evaluation:
        """Always the same episodes, so that two policies are compared on equal terms."""
        return self._scorer.score(policy, self.config.run.eval_episodes, stream_key(self.seed, Stream.EVALUATE))

    def score(self, policy: Any) -> Evaluation | None:
        episodes = self.config.run.score_episodes
        return self._scorer.score(policy, episodes, stream_key(self.seed, Stream.SCORE)) if episodes else None

    def play(self, policy: Any, episodes: int, stream: Stream, sample: bool = False) -> Evaluation:
        """Whole episodes on the evaluation's env. One stream always gives the same episodes."""
        return self._scorer.score(policy, episodes, stream_key(self.seed, stream), sample)

    def renew_evaluation(self) -> None:
        self._scorer.renew()

    def _check(self, source: OpenEnv) -> float:
        """Tracing checks a compiled env, and a host env is stepped a few times. Gives the time of a step."""
        if source.kind == "compiled":
            source.compiled  # noqa: B018
            return 0
        # One step shows whether it keeps the contract. More are only to time an env whose copies we place.
        is_placed = source.fixed_lanes is None and self.config.algorithm.num_envs > 1
        report = inspect_env(source, _TIMED_STEPS if is_placed else 1, _TIMED_SECONDS)
        for level, message in report.findings:
            if level == "error":
                raise EnvError(message)
            if level == "warning":
                _log.warning(f"{source.name}: {message}")
        return 1 / (report.steps_per_second or np.inf)

    def _open_eval_env(self, eval_env: Any, policy: Any, resources: contextlib.ExitStack) -> OpenEnv:
        # env_kwargs belong to the training env's constructor.
        own = {} if eval_env != self.config.env else self.config.env_settings.env_kwargs
        evaluated = open_for_policy(eval_env, policy, dataclasses.replace(self.config.env_settings, env_kwargs=own))
        resources.callback(evaluated.close)
        evaluated.restarts = self.source.restarts
        ours, theirs = (getattr(source.env, "unwrapped", source.env) for source in (self.source, evaluated))
        if ours is theirs and evaluated.kind != "compiled":
            raise SettingError("eval_env is the training env itself, and would disturb its episodes. Make a second.")
        return evaluated
