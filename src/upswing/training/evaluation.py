"""`evaluate` and `check`, and finding the env that a saved policy belongs to."""

import contextlib
import dataclasses
import inspect
import os
from typing import Any

from upswing.collect.scoring import Evaluation, Scorer
from upswing.core import references
from upswing.core.clock import Clock
from upswing.core.errors import EnvError, SettingError, nearest
from upswing.core.programs import persistent_cache, start_backend
from upswing.core.seeding import Stream, stream_key
from upswing.envs.check import CheckReport, check_source
from upswing.envs.source import Source, open_source
from upswing.networks.policy import Policy
from upswing.settings.fields import settings_of
from upswing.settings.run import EnvSettings, RunSettings
from upswing.storage.config_file import read_config
from upswing.storage.policy_file import load_policy, policy_path
from upswing.storage.run_folder import CONFIG
from upswing.training.config import build

_CHECK_SECONDS = 10.0


def evaluate(
    policy: Policy | str | os.PathLike[str],
    env: Any = None,
    episodes: int = 100,
    *,
    seed: int = 0,
    sample: bool = False,
    max_steps: int = RunSettings.eval_max_steps,
    allow_code: bool = False,
    **env_settings: Any,
) -> Evaluation:
    """Play whole episodes with the deterministic policy, or the stochastic one with `sample`.

    `policy` may be a run folder or a policy file in one, and `env` is then the run's own unless given. An id always
    means the real Gymnasium env. An episode of an env with no time limit is cut after `max_steps`.
    """
    episodes, seed = as_setting("episodes", episodes, "eval_episodes"), as_setting("seed", seed, "seed")
    max_steps = as_setting("max_steps", max_steps, "eval_max_steps")
    with persistent_cache(), contextlib.ExitStack() as resources:
        policy, source = open_pair(policy, env, env_settings, allow_code)
        resources.callback(source.close)
        scorer = resources.enter_context(contextlib.closing(Scorer(source, policy, max_steps, Clock(), sample)))
        return scorer.score(policy, episodes, stream_key(seed, Stream.SCORE))


def check(env: Any, steps: int = 5000, **env_settings: Any) -> CheckReport:
    """Step `env` at random for `steps` steps or ten seconds, and say what is wrong with it and how fast it is."""
    steps, settings = as_setting("steps", steps, "steps"), _env_settings({"backend": "gymnasium", **env_settings})
    with contextlib.closing(open_source(env, settings)) as source:
        return check_source(source, steps, _CHECK_SECONDS)


def as_setting(name: str, value: Any, like: str) -> Any:
    """Check an argument as the run setting `like` is checked."""
    return dataclasses.replace(settings_of(RunSettings)[like], name=name).parse(value)


def open_pair(
    policy: Any, env: Any, env_settings: dict[str, Any], allow_code: bool, render_mode: str | None = None
) -> tuple[Policy, Source]:
    start_backend()
    stored: dict[str, Any] = {}
    if not isinstance(policy, Policy):
        if not isinstance(policy, str | os.PathLike):
            raise SettingError(
                f"policy must be a Policy (such as run.policy) or a path, not a {type(policy).__name__}."
            )
        config = policy_path(policy).with_name(CONFIG)
        policy = load_policy(policy, allow_code=allow_code)
        stored = read_config(config) if config.exists() else {}
        env = stored.get("env") if env is None else env
    # The run's own arguments still hold for its env under another path, but not for another env or a made one.
    is_own = (isinstance(env, str) or inspect.isclass(env) or inspect.isfunction(env)) and (
        references.short_name(env) == references.short_name(stored.get("env", ""))
    )
    inherited = {name: stored[name] for name in stored.keys() & {"env_kwargs", "max_episode_steps"} if is_own}
    if env is None or references.is_placeholder(env):
        raise SettingError("No file names this policy's env. Give it with --env (env= in Python).")
    if references.is_placeholder((inherited | env_settings).get("env_kwargs")):
        raise SettingError("This run's env_kwargs held Python objects. In Python, pass them again as env_kwargs=.")
    settings = _env_settings({"backend": "gymnasium", **inherited, **env_settings})
    if not references.is_placeholder(arguments := inherited.get("env_kwargs", {})):
        merged = _env_settings({"env_kwargs": arguments}).env_kwargs | settings.env_kwargs
        settings = dataclasses.replace(settings, env_kwargs=merged)
    return policy, open_for_policy(env, policy, settings, render_mode=render_mode)


def open_for_policy(env: Any, policy: Policy, settings: EnvSettings, render_mode: str | None = None) -> Source:
    """Open an env on just the observation keys that the policy reads, and make sure that the two fit."""
    layout = policy.encoder.layout
    keys = tuple(leaf.name for leaf in layout.leaves if leaf.path)
    source = open_source(env, dataclasses.replace(settings, observation_keys=keys, critic_keys=()), render_mode)
    pairs = zip(("observation", "action"), (layout, policy.action_layout), source.layouts, strict=True)
    for role, ours, theirs in pairs:
        if [leaf.form for leaf in ours.leaves] != [leaf.form for leaf in theirs.leaves]:
            source.close()
            other = "other bounds" if str(ours) == str(theirs) else str(theirs)
            raise EnvError(f"The policy does not fit {source.name}: its {role} is {ours}, and the env has {other}.")
    return source


def _env_settings(values: dict[str, Any]) -> EnvSettings:
    known = settings_of(EnvSettings)
    for name in values.keys() - known.keys():
        raise SettingError(f"There is no env setting '{name}'. {nearest(name, known)}")
    return build(EnvSettings, values)
