"""Setting up a run: opening its env, and building the learners, the collector and the evaluator."""

import contextlib
import logging
from dataclasses import replace

from upswing.collect.backend import open_backend
from upswing.collect.evaluate import EvaluatorOptions
from upswing.core.clock import Clock
from upswing.core.errors import SettingError
from upswing.core.programs import start_backend
from upswing.core.seeding import Stream, stream_key
from upswing.core.types import EnvLike
from upswing.envs import atari
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.groups import ALL, OPPONENT
from upswing.envs.open import open_env
from upswing.envs.wrappers import require_raw
from upswing.inference.policy_env import load_opponent, open_for_policy
from upswing.learning.learner import Learner
from upswing.learning.state import LearnerState
from upswing.networks.heads import require_resolution
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.training.config import Config
from upswing.training.engine import Engine, as_one_policy
from upswing.training.footprint import refuse_oversized
from upswing.training.warm_start import warm_start


def open_engine(
    config: Config, eval_env: EnvLike, resources: contextlib.ExitStack, resuming: bool, has_spare_cores: bool = True
) -> Engine:
    """Build a run's parts, and find every mistake that can be found without compiling. `resources` closes the envs."""
    clock = Clock()
    env, config = _open_training_env(config, resources, resuming)
    num_envs, restarts = config.algorithm.num_envs, env.new_restarts()
    backend = eval_backend = open_backend(env, restarts, clock, num_envs, has_spare_cores)

    learners, opponent = _create_learners(config, env, resuming, clock), load_opponent(env)
    policies = {name: learner.first.agent.policy for name, learner in learners.items()}
    policy, evaluated = as_one_policy(policies, env.groups), env
    if eval_env is not None:
        evaluated = _open_eval_env(eval_env, config, env, policy, resources)
        require_raw(evaluated, trained_through=resuming)
        eval_backend = open_backend(evaluated, restarts, clock)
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
    resources.callback(restarts.log_remaining)
    return Engine(config, env, learners, collector, evaluator, evaluates, opponent, clock)


def _open_training_env(config: Config, resources: contextlib.ExitStack, resuming: bool) -> tuple[OpenEnv, Config]:
    """The env, and the config with the settings that depend on it."""
    if config.algorithm.noise_correlation is not None and config.network.distribution == "beta":
        raise SettingError(
            "noise_correlation does not work with distribution = beta. Set it to none, or use gaussian or squashed."
        )
    start_backend()
    env = open_env(config.env, config.env_settings)
    resources.callback(env.close)
    require_raw(env, trained_through=resuming)
    frames = config.network.frame_stack or (atari.FRAME_STACK if env.maker and env.maker.is_atari else 1)
    config = replace(config, network=replace(config.network, frame_stack=frames))
    config = config.with_lanes(env.fixed_num_envs, env.name)
    refuse_oversized(config, env)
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
