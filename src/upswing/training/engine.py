"""The parts that move a `RunState` on: the env, the collector, the learner and the scorer."""

import contextlib
import dataclasses
import logging
from typing import Any

import jax.numpy as jnp
import numpy as np

from upswing.collect.collector import Collected, Collector
from upswing.collect.compiled import CompiledCollector
from upswing.collect.episodes import Episodes, follow_episodes
from upswing.collect.host import HostCollector
from upswing.collect.scoring import Evaluation, Scorer
from upswing.core.clock import Clock
from upswing.core.errors import EnvError, SettingError, StorageError
from upswing.core.programs import start_backend
from upswing.core.seeding import Stream, stream_key
from upswing.envs.check import inspect_env
from upswing.envs.source import Source, open_source
from upswing.networks.agent import Agent
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.storage.checkpoint import Checkpoint, RunState
from upswing.training.config import Config
from upswing.training.evaluation import open_for_policy
from upswing.training.learner import Learner
from upswing.training.memory import refuse_oversized
from upswing.training.warm_start import warm_start

_CHECKED_STEPS, _CHECKED_SECONDS = 10, 0.5
_log = logging.getLogger("upswing")


class Engine:
    """Making one finds every mistake that can be found without compiling. `resources` closes its envs."""

    def __init__(
        self,
        config: Config,
        eval_env: Any,
        resources: contextlib.ExitStack,
        resuming: bool,
        has_spare_cores: bool = True,
    ) -> None:
        self.clock = Clock()
        start_backend()
        self.source = source = open_source(config.env, config.env_settings)
        resources.callback(source.close)
        self.config = config = config.with_lanes(source.fixed_lanes, source.name)
        self.seed, algorithm = config.run.seed, config.algorithm
        refuse_oversized(config, source.layouts)
        step_seconds = self._check(source)
        # The step time decides whether envs get worker processes.
        source.step_seconds = step_seconds if has_spare_cores else 0
        self._agent, self._reward_moments = self._create_agent(), None
        if config.run.warm_start and not resuming:
            self._agent, self._reward_moments = warm_start(self._agent, config.run.warm_start)
        policy = self._agent.policy
        evaluated = source if eval_env is None else self._open_eval_env(eval_env, policy, resources)
        self.evaluates = bool(config.run.eval_every) and (eval_env is not None or source.fixed_lanes is None)
        if config.run.eval_every and not self.evaluates:
            _log.warning(f"{source.name} is already made, so evaluation during training needs eval_env=. It is off.")
        self.learner = Learner(algorithm, source.layouts.observation, self.clock)
        self.collector: Collector
        if source.kind == "compiled":
            self.collector = CompiledCollector(source, algorithm.num_envs, algorithm.rollout_steps, self.clock)
        else:
            self.collector = HostCollector(source, policy, algorithm.num_envs, algorithm.rollout_steps, self.clock)
        resources.callback(self.collector.close)
        self._scorer = Scorer(evaluated, policy, config.run.eval_max_steps, self.clock)
        resources.callback(self._scorer.close)

    def start(self, checkpoint: Checkpoint | None) -> RunState:
        lanes, iteration = self.config.algorithm.num_envs, checkpoint.header["iteration"] if checkpoint else 0
        learner = self.learner.start(self._agent)
        if self._reward_moments:
            learner = learner._replace(rewards=learner.rewards._replace(moments=self._reward_moments))
        envs = self.collector.start(stream_key(self.seed, Stream.RESET, iteration))
        fresh = RunState(learner, envs, Episodes.begin(lanes))
        if checkpoint is None:
            return fresh
        if checkpoint.header["seed"] != self.seed:
            raise StorageError(
                f"{checkpoint.path} is from a run with seed {checkpoint.header['seed']}, not {self.seed}."
            )
        state = checkpoint.restore(fresh)
        self.clock.carry_on(checkpoint.header["seconds"])
        if self.collector.restore(state.collector):
            return state
        if iteration and state.step < self.config.run.steps:
            _log.warning(
                f"{self.source.name} has no get_state() and set_state(state), so its episodes restart here. "
                "Learning goes on, but will not match an unbroken run bit for bit."
            )
        rewards = state.learner.rewards._replace(discounted=jnp.asarray(learner.rewards.discounted))
        return state._replace(learner=state.learner._replace(rewards=rewards), collector=envs, episodes=fresh.episodes)

    def progress(self, state: RunState) -> float:
        return state.step / self.config.run.steps

    def key(self, stream: Stream, state: RunState) -> np.ndarray:
        return stream_key(self.seed, stream, state.iteration)

    def advance(self, state: RunState) -> tuple[RunState, dict[str, float]]:
        """One rollout and one update."""
        policy = state.learner.agent.policy
        collected = self.collector.collect(policy, state.collector, self.key(Stream.COLLECT, state), state.step)
        key = self.key(Stream.LEARN, state)
        return self.account(
            state, collected, self.learner.learn(state.learner, collected.rollout, self.progress(state), key)
        )

    def account(self, state: RunState, collected: Collected, learned: Any) -> tuple[RunState, dict[str, float]]:
        """The next state and its row of metrics."""
        step = state.step + int(np.count_nonzero(np.asarray(collected.rollout.valid)))
        finished, running = follow_episodes(state.episodes, collected.rollout)
        row = {"step": float(step), "episodes": float(len(finished.returns))}
        if len(finished.returns):
            row |= {"episode_return": float(finished.returns.mean()), "episode_length": float(finished.lengths.mean())}
        row |= self.learner.read_metrics(learned[1], self.progress(state), step)
        row |= {"seconds": self.clock.split()["total"], **collected.info}
        return RunState(learned[0], collected.state, running, step, state.iteration + 1), row

    def evaluate(self, policy: Policy) -> Evaluation:
        """Always the same episodes, so that two policies are compared on equal terms."""
        return self._scorer.score(policy, self.config.run.eval_episodes, stream_key(self.seed, Stream.EVALUATE))

    def score(self, policy: Policy) -> Evaluation | None:
        episodes = self.config.run.score_episodes
        return self._scorer.score(policy, episodes, stream_key(self.seed, Stream.SCORE)) if episodes else None

    def _check(self, source: Source) -> float:
        """Tracing checks a compiled env, and a host env is stepped a few times. Gives the time of a step."""
        if source.kind == "compiled":
            source.compiled  # noqa: B018
            return 0
        report = inspect_env(source, _CHECKED_STEPS, _CHECKED_SECONDS)
        for level, message in report.findings:
            if level == "error":
                raise EnvError(message)
            if level == "warning":
                _log.warning(f"{source.name}: {message}")
        return 1 / (report.steps_per_second or np.inf)

    def _create_agent(self) -> Agent:
        source = self.source
        builder = Builder(self.config.network, np.random.default_rng(stream_key(self.seed, Stream.NETWORKS)))
        policy = Policy.create(source.policy_layout, source.layouts.action, builder)
        privileged = source.layouts.observation.without(source.policy_layout)
        return Agent.create(policy, privileged, self.config.algorithm.critic_design, builder)

    def _open_eval_env(self, eval_env: Any, policy: Policy, resources: contextlib.ExitStack) -> Source:
        # env_kwargs belong to the training env's constructor.
        own = {} if eval_env != self.config.env else self.config.env_settings.env_kwargs
        evaluated = open_for_policy(eval_env, policy, dataclasses.replace(self.config.env_settings, env_kwargs=own))
        resources.callback(evaluated.close)
        ours, theirs = (getattr(source.env, "unwrapped", source.env) for source in (self.source, evaluated))
        if ours is theirs and evaluated.kind != "compiled":
            raise SettingError("eval_env is the training env itself, and would disturb its episodes. Make a second.")
        return evaluated
