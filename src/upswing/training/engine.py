"""The engine: a run's env, learners, collector and evaluator, and how they are built."""

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from upswing.collect.backend import Training, open_backend
from upswing.collect.collector import Collector, Episodes
from upswing.collect.evaluate import Evaluator, EvaluatorOptions
from upswing.core.clock import Clock
from upswing.core.devices import computing_on, find_gpu
from upswing.core.errors import SettingError, StorageError
from upswing.core.evaluation import Evaluation
from upswing.core.seeding import Stream, stream_key
from upswing.core.types import EnvLike
from upswing.envs import atari
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.groups import ALL, OPPONENT, AgentGroups
from upswing.envs.host import saved_state
from upswing.envs.open import open_env
from upswing.envs.wrappers import require_raw
from upswing.inference.policy_env import load_opponent, open_for_policy
from upswing.learning.learner import Learner, LearnerState
from upswing.learning.stages.normaliser import KeepOutputs
from upswing.networks.heads import require_resolution
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.metrics import read_metrics
from upswing.storage.run_folder import METRICS
from upswing.training import improve
from upswing.training.config import Config
from upswing.training.footprint import refuse_oversized, suits_a_gpu
from upswing.training.imitate import Imitator, open_source
from upswing.training.shortlist import Shortlist
from upswing.training.state import RunState, Snapshots
from upswing.training.steering import Steering
from upswing.training.warm_start import warm_start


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
    imitator: Callable[[], Imitator]
    """For a run with the setting `imitate`, opens its source. Only a new run calls it."""
    has_spare_cores: bool
    """False if other runs have the machine's other cores."""

    def start(self, checkpoint: Checkpoint | None) -> RunState:
        """The state of a new run, or of the one that `checkpoint` holds."""
        seed, iteration = self.config.run.seed, checkpoint.header["iteration"] if checkpoint else 0
        learners = {name: learner.start() for name, learner in self.learners.items()}
        imitation, warnings = None, list[str]()
        # Cloning may borrow the training envs, so it comes before their episodes begin.
        if self.config.run.imitate is not None and not checkpoint:
            learners[ALL], imitation, warnings = self.imitator().clone_into(learners[ALL])
        envs = self.collector.start(stream_key(seed, Stream.RESET, iteration))
        episodes = {name: Episodes.begin(learner.algorithm.num_envs) for name, learner in self.learners.items()}
        snapshots = Snapshots.begin(learners[ALL].agent.policy) if self.env.settings.self_play else None
        fresh = RunState(learners, envs, episodes, snapshots, warnings=tuple(warnings), imitation=imitation)
        if count := len(self.config.constraints):
            fresh = fresh._replace(
                steering=Steering.begin(count), shortlist=Shortlist.begin(learners[ALL].agent.policy)
            )
        return self._resume(fresh, checkpoint) if checkpoint else fresh

    def commit(self, after: dict[str, LearnerState], before: dict[str, LearnerState]) -> dict[str, LearnerState]:
        """`Learner.commit` for each group. Every update needs it, and `before` cannot be saved afterwards."""
        return {name: learner.commit(after[name], before[name]) for name, learner in self.learners.items()}

    def policy(self, state: RunState) -> Policy | Team:
        return as_one_policy({name: state.learners[name].agent.policy for name in self.learners}, self.env.groups)

    def evaluate(self, policy: Policy | Team, episodes: int) -> Evaluation:
        """Play the first episodes of a list that is always the same, so that policies are compared on equal terms."""
        return self.play(policy, episodes, Stream.EVALUATE)

    def begin_evaluating(self, policy: Policy | Team, episodes: int) -> Callable[[], bool] | None:
        """`Evaluator.begin`, for `evaluate`."""
        return self.evaluator.begin(policy, episodes, stream_key(self.config.run.seed, Stream.EVALUATE, 0))

    def play(
        self, policy: Policy | Team, episodes: int, stream: Stream, sample: bool = False, index: int = 0
    ) -> Evaluation:
        """Play whole episodes on the evaluation's env. One stream and `index` always give the same episodes."""
        return self.evaluator.evaluate(policy, episodes, stream_key(self.config.run.seed, stream, index), sample)

    def _resume(self, fresh: RunState, checkpoint: Checkpoint) -> RunState:
        header, folder, run = checkpoint.header, checkpoint.path.parent, self.config.run
        if header["seed"] != run.seed:
            raise StorageError(f"{checkpoint.path} is from a run with seed {header['seed']}, not {run.seed}.")
        state = fresh.restored(checkpoint)
        self.clock.add_earlier(header["seconds"], header["cpu_seconds"])
        self.clock.simulator_steps += header.get("simulator_steps", state.step)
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


def open_engine(
    config: Config,
    resources: contextlib.ExitStack,
    resuming: bool,
    has_spare_cores: bool = True,
    has_started: bool = False,
) -> Engine:
    """Build a run's parts, and find every mistake that can be found without compiling. `resources` closes the envs.

    `has_started` says that there is a checkpoint, also where the run may yet start again and so is not `resuming`.
    """
    clock, eval_env = Clock(), config.run.eval_env
    env, config = _open_training_env(config, resources, resuming)
    source = functools.cache(functools.partial(open_source, config, env))
    if config.run.imitate is not None and not (resuming or has_started):
        source()
    num_envs, restarts = config.algorithm.num_envs, env.new_restarts()
    training = Training(num_envs, config.run.steps, config.run.callback is not None)
    backend = eval_backend = open_backend(env, restarts, clock, training, has_spare_cores)

    learners, opponent = _create_learners(config, env, resuming, clock), load_opponent(env)
    policies = {name: learner.first.agent.policy for name, learner in learners.items()}
    policy, evaluated = as_one_policy(policies, env.groups), env
    if eval_env is not None:
        evaluated = _open_eval_env(eval_env, config, env, policy, resources)
        require_raw(evaluated, trained_through=resuming)
        eval_backend = open_backend(evaluated, restarts, clock, training._replace(num_envs=0), has_spare_cores)
    elif config.constraints and env.fixed_num_envs is not None:
        raise SettingError(
            f"constraints are steered by episodes of their own, and {env.name} is already made. Pass a class or a "
            "factory of one env, or give a second env as eval_env."
        )
    if evaluated.is_compiled:
        config = replace(config, run=replace(config.run, eval_budget=None))
    evaluates = bool(config.run.eval_every) and (eval_env is not None or env.fixed_num_envs is None)
    if config.run.eval_every and not evaluates:
        problem = f"{env.name} is already made, so evaluation during training needs eval_env=. It is off."
        logging.getLogger("upswing").warning(problem)

    if first_opponent := (policies[ALL] if env.settings.self_play else opponent):
        policies[OPPONENT] = first_opponent
    collector = backend.collector(policies, num_envs, config.algorithm.rollout_steps)
    resources.callback(collector.close)
    max_envs, eval_opponent = 1 if num_envs == 1 else None, opponent if evaluated is env else load_opponent(evaluated)
    evaluator = eval_backend.evaluator(EvaluatorOptions(config.run.eval_max_steps, max_envs, eval_opponent))
    resources.callback(evaluator.close)
    evaluator.expect(max(config.run.score_episodes, evaluates * config.run.eval_episodes))
    resources.callback(restarts.log_remaining)
    if config.network.improve is not None and not (resuming or config.run.warm_start):
        learners[ALL].first = improve.with_gentle_noise(learners[ALL].first, evaluator, config.run.seed)

    def imitator() -> Imitator:
        imitated = source()
        # A long log is not kept for the whole run.
        source.cache_clear()
        return Imitator(imitated, config, backend.placement, evaluator, clock)

    return Engine(config, env, learners, collector, evaluator, evaluates, opponent, clock, imitator, has_spare_cores)


def _open_training_env(config: Config, resources: contextlib.ExitStack, resuming: bool) -> tuple[OpenEnv, Config]:
    """The env, and the config with the settings that depend on it."""
    if config.algorithm.noise_correlation is not None and config.network.distribution == "beta":
        raise SettingError(
            "noise_correlation does not work with distribution = beta. Set it to none, or use gaussian or squashed."
        )
    gpu = find_gpu(config.run.device)
    resources.enter_context(computing_on(gpu if config.run.device == "gpu" else None))
    env = open_env(config.env, config.env_settings)
    resources.callback(env.close)
    require_raw(env, trained_through=resuming)
    if config.network.improve is not None:
        env = env.on_host()
    frames = config.network.frame_stack or (atari.FRAME_STACK if env.maker and env.maker.is_atari else 1)
    config = replace(config, network=replace(config.network, frame_stack=frames))
    config = config.with_lanes(env.fixed_num_envs, env.name)
    refuse_oversized(config, env)
    if gpu and suits_a_gpu(config, env):
        resources.enter_context(computing_on(gpu))
    if env.settings.env_restarts and env.fixed_num_envs is not None:
        raise SettingError(f"env_restarts needs an id, a class or a factory of one env, and {env.name} is not.")
    return env, config


def _create_learners(config: Config, env: OpenEnv, resuming: bool, clock: Clock) -> dict[str, Learner]:
    groups, learners = env.groups.learners, {}
    if config.run.warm_start and len(groups) > 1:
        raise SettingError(f"warm_start needs one shared policy, but the groups here are {', '.join(groups)}.")
    for index, (name, group) in enumerate(groups.items()):
        # To its algorithm, each of a group's lanes is an env.
        algorithm = replace(config.algorithm, num_envs=config.algorithm.num_envs * len(group.agents))
        if not resuming:
            require_resolution(group.spec.action)
        key = stream_key(config.run.seed, Stream.NETWORKS, index)
        state = LearnerState.create(algorithm, config.network, group.spec, key)
        if config.run.warm_start and not resuming:
            state = warm_start(state, config.run.warm_start, config.network.initial_std)
        if config.run.imitate is not None:
            state = state._replace(stages=state.stages | {"normaliser": KeepOutputs()})
        learners[name] = Learner(algorithm, group.spec, state, clock)
    return learners


def _open_eval_env(
    eval_env: EnvLike, config: Config, env: OpenEnv, policy: Policy | Team, resources: contextlib.ExitStack
) -> OpenEnv:
    # env_kwargs belong to the training env's constructor.
    kwargs = {} if eval_env != config.env else config.env_settings.env_kwargs
    evaluated = open_for_policy(eval_env, policy, replace(config.env_settings, env_kwargs=kwargs))
    resources.callback(evaluated.close)
    ours, theirs = (getattr(one.instance, "unwrapped", one.instance) for one in (env, evaluated))
    if ours is theirs and not evaluated.is_compiled:
        raise SettingError("eval_env is the training env itself, and would disturb its episodes. Make a second.")
    return evaluated
