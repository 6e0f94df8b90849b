"""`evaluate`, which scores a policy, and `check`, which tests an env."""

import contextlib
import dataclasses
from typing import Any

from upswing.collect.backend import open_backend
from upswing.collect.evaluate import Evaluation, EvaluatorOptions
from upswing.core.clock import Clock
from upswing.core.programs import persistent_cache
from upswing.core.seeding import Stream, stream_key
from upswing.core.types import EnvLike
from upswing.envs.check import CheckReport, check_env
from upswing.envs.open import open_env
from upswing.inference.policy_env import PlayerLike, choose_env, load_opponent, load_player, parse_env_settings
from upswing.settings.fields import settings_of
from upswing.settings.run import RunSettings

_CHECK_SECONDS = 10.0


def evaluate(
    policy: PlayerLike,
    env: EnvLike = None,
    episodes: int = 100,
    *,
    seed: int = 0,
    sample: bool = False,
    max_steps: int | None = None,
    num_envs: int | None = None,
    allow_code: bool = False,
    **env_settings: object,
) -> Evaluation:
    """Play whole episodes with the deterministic policy, or the stochastic one with `sample`.

    `policy` may be a run folder or a policy file in one, and `env` is then the one that the run was scored on
    unless given. An id always means the real Gymnasium env.

    An episode of an env with no time limit is cut after `max_steps`, or without that only if it does not end. In a
    game of two sides, `opponent=` is "random" or a policy's path, and the two change sides after each episode.
    Up to `num_envs` copies of a host env play at once: 10, or 1 for a run that was trained on one.
    """
    episodes, seed = as_setting("episodes", episodes, "eval_episodes"), as_setting("seed", seed, "seed")
    max_steps = as_setting("max_steps", max_steps, "eval_max_steps")
    num_envs = None if num_envs is None else as_setting("num_envs", num_envs, "eval_episodes")
    with persistent_cache(), contextlib.ExitStack() as resources:
        player, stored = load_player(policy, allow_code)
        opened = (choice := choose_env(env, stored, env_settings)).open(player)
        resources.callback(opened.close)
        options = EvaluatorOptions(max_steps, num_envs or choice.max_envs, load_opponent(opened, allow_code))
        restarts = opened.new_restarts()
        resources.callback(restarts.log_remaining)
        evaluator = open_backend(opened, restarts, Clock()).evaluator(options)
        resources.callback(evaluator.close)
        return evaluator.evaluate(player, episodes, stream_key(seed, Stream.SCORE), sample)


def check(env: EnvLike, steps: int = 5000, *, num_envs: int | None = None, **env_settings: object) -> CheckReport:
    """Step `env` at random for `steps` steps or ten seconds, and say what is wrong with it and how fast it is.

    `num_envs` copies are then tried side by side: 2 unless given, and with 1 no second copy is ever made.
    """
    num_envs = None if num_envs is None else as_setting("num_envs", num_envs, "eval_episodes")
    steps, settings = as_setting("steps", steps, "steps"), parse_env_settings({"backend": "gymnasium", **env_settings})
    with contextlib.closing(open_env(env, settings)) as opened:
        return check_env(opened, steps, _CHECK_SECONDS, num_envs)


def as_setting(name: str, value: object, like: str) -> Any:
    """Check an argument as the run setting `like` is checked."""
    return dataclasses.replace(settings_of(RunSettings)[like], name=name).parse(value)
