"""`evaluate` and `check`, and finding the env that a saved policy belongs to."""

import contextlib
import dataclasses
import inspect
import logging
import os
from pathlib import Path
from typing import Any

from upswing.collect.scoring import Evaluation, Scorer
from upswing.core import references
from upswing.core.clock import Clock
from upswing.core.errors import EnvError, SettingError, nearest
from upswing.core.programs import persistent_cache, start_backend
from upswing.core.seeding import Stream, stream_key
from upswing.envs.check import CheckReport, check_source
from upswing.envs.groups import OPPONENT
from upswing.envs.open import OpenEnv, open_env
from upswing.envs.spec import AgentSpec
from upswing.envs.wrappers import require_raw
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.settings.fields import parse_group, settings_of
from upswing.settings.run import RANDOM_OPPONENT, EnvSettings, RunSettings
from upswing.storage.config_file import read_config
from upswing.storage.policy_file import load_policy, policy_path
from upswing.storage.run_folder import CONFIG

_CHECK_SECONDS = 10.0
INHERITED_SETTINGS = {"env_kwargs", "max_episode_steps", "atari_protocol", "self_play", "opponent", "env_restarts"}
"""Those of a run that also hold when its policy is played."""


def evaluate(
    policy: Policy | Team | str | os.PathLike[str],
    env: Any = None,
    episodes: int = 100,
    *,
    seed: int = 0,
    sample: bool = False,
    max_steps: int | None = None,
    num_envs: int | None = None,
    allow_code: bool = False,
    **env_settings: Any,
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
        policy, source = open_pair(policy, env, env_settings, allow_code)
        resources.callback(source.close)
        resources.callback(log_restarts, source)
        source.most_copies = num_envs or source.most_copies
        scorer = Scorer(source, policy, max_steps, Clock(), load_opponent(source, allow_code))
        resources.callback(scorer.close)
        return scorer.score(policy, episodes, stream_key(seed, Stream.SCORE), sample)


def check(env: Any, steps: int = 5000, *, num_envs: int | None = None, **env_settings: Any) -> CheckReport:
    """Step `env` at random for `steps` steps or ten seconds, and say what is wrong with it and how fast it is.

    `num_envs` copies are then tried side by side: 2 unless given, and with 1 no second copy is ever made.
    """
    num_envs = None if num_envs is None else as_setting("num_envs", num_envs, "eval_episodes")
    steps, settings = as_setting("steps", steps, "steps"), _env_settings({"backend": "gymnasium", **env_settings})
    with contextlib.closing(open_env(env, settings)) as source:
        return check_source(source, steps, _CHECK_SECONDS, num_envs)


def as_setting(name: str, value: Any, like: str) -> Any:
    """Check an argument as the run setting `like` is checked."""
    return dataclasses.replace(settings_of(RunSettings)[like], name=name).parse(value)


def open_pair(
    policy: Any, env: Any, env_settings: dict[str, Any], allow_code: bool, render_mode: str | None = None
) -> tuple[Policy | Team, OpenEnv]:
    start_backend()
    stored: dict[str, Any] = {}
    if not isinstance(policy, Policy | Team):
        if not isinstance(policy, str | os.PathLike):
            raise SettingError(
                f"policy must be a Policy (such as run.policy) or a path, not a {type(policy).__name__}."
            )
        config = policy_path(policy).with_name(CONFIG)
        policy = load_policy(policy, allow_code=allow_code)
        stored = read_config(config) if config.exists() else {}
        env = _scored_env(stored) if env is None else env
    # The run's own settings still hold for its env under another path, but not for another env or a made one.
    is_own, is_scored = (_is_named(env, stored.get(name)) for name in ("env", "eval_env"))
    names = INHERITED_SETTINGS if is_own else INHERITED_SETTINGS - {"env_kwargs"} if is_scored else set()
    inherited = {name: stored[name] for name in stored.keys() & names}
    if env is None or references.is_placeholder(env):
        raise SettingError("No file names this policy's env. Give it with --env (env= in Python).")
    if references.is_placeholder((inherited | env_settings).get("env_kwargs")):
        raise SettingError("This run's env_kwargs held Python objects. In Python, pass them again as env_kwargs=.")
    settings = _env_settings({"backend": "gymnasium", **inherited, **env_settings})
    if not references.is_placeholder(arguments := inherited.get("env_kwargs", {})):
        merged = _env_settings({"env_kwargs": arguments}).env_kwargs | settings.env_kwargs
        settings = dataclasses.replace(settings, env_kwargs=merged)
    with contextlib.ExitStack() as on_failure:
        source = open_for_policy(env, policy, settings, render_mode=render_mode)
        on_failure.callback(source.close)
        # A run that has no name for its env can only be given it again as an object.
        require_raw(source, trained_through=is_own or is_scored or references.is_placeholder(stored.get("env")))
        on_failure.pop_all()
    if (is_own or is_scored) and stored.get("num_envs") == 1:
        source.most_copies = 1
    return policy, source


def open_for_policy(env: Any, policy: Policy | Team, settings: EnvSettings, render_mode: str | None = None) -> OpenEnv:
    """Open an env on just the observation keys that the policy reads, and make sure that the two fit."""
    policies = list(policy.policies.values()) if isinstance(policy, Team) else [policy]
    fitted = {
        "observation_keys": _keys_of(policies[0]),
        "critic_keys": (),
        "action_masks": any(one.masked for one in policies),
        "central_critic": False,
        "sharing": EnvSettings.sharing,
    }
    source = open_env(env, dataclasses.replace(settings, **fitted), render_mode)  # type: ignore[arg-type]
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(source.close)
        if isinstance(policy, Team):
            _seat_team(policy, source)
        elif source.kind == "agents":
            for group in source.roster.groups.values():
                _require_fit(policy, group.layouts, f"{group.agents[0]} of {source.name}")
        else:
            _require_fit(policy, source.layouts, source.name)
        on_failure.pop_all()
    return source


def load_opponent(source: OpenEnv, allow_code: bool = False) -> Policy | None:
    """None for a random one, and where the env has no other side."""
    if source.settings.opponent is None or source.settings.opponent == RANDOM_OPPONENT:
        return None
    if not Path(source.settings.opponent).expanduser().exists():
        raise SettingError(f"opponent is random or a policy's path, and there is no {source.settings.opponent}.")
    opponent = load_policy(source.settings.opponent, allow_code=allow_code)
    if isinstance(opponent, Team):
        raise SettingError("opponent must be one policy for both sides, and this has one for each group.")
    _require_fit(opponent, source.roster.groups[OPPONENT].layouts, f"the other side of {source.name}")
    return opponent


def log_restarts(source: OpenEnv) -> None:
    """Those that no later rollout will report."""
    for line in source.restarts.take_lines():
        logging.getLogger("upswing").warning(line)


def _scored_env(stored: dict[str, Any]) -> Any:
    if references.is_placeholder(stored.get("eval_env")) and not references.is_placeholder(stored.get("env")):
        logging.getLogger("upswing").warning("No file names this run's eval_env, so its training env is used.")
        return stored.get("env")
    return stored.get("eval_env") or stored.get("env")


def _is_named(env: Any, stored: str | None) -> bool:
    is_recipe = isinstance(env, str) or inspect.isclass(env) or inspect.isfunction(env)
    return bool(is_recipe and stored and references.short_name(env) == references.short_name(stored))


def _keys_of(policy: Policy) -> tuple[str, ...]:
    return tuple(leaf.name for leaf in policy.encoder.layout.leaves if leaf.path)


def _seat_team(team: Team, source: OpenEnv) -> None:
    if source.kind != "agents" or source.settings.opponent:
        raise EnvError("This policy is a team, which plays every agent of its PettingZoo env and takes no opponent.")
    source.settings = dataclasses.replace(source.settings, sharing="none")
    source.agent_keys = {str(agent): _keys_of(team[agent]) for agent in source.env.possible_agents}
    for agent, group in source.roster.groups.items():
        _require_fit(team[agent], group.layouts, f"{agent} of {source.name}")


def _require_fit(policy: Policy, layouts: AgentSpec, name: str) -> None:
    pairs = {"observation": (policy.encoder.layout, layouts.policy), "action": (policy.action_layout, layouts.action)}
    for role, (ours, theirs) in pairs.items():
        if [leaf.signature for leaf in ours.leaves] != [leaf.signature for leaf in theirs.leaves]:
            other = "other bounds" if str(ours) == str(theirs) else str(theirs)
            raise EnvError(f"The policy does not fit {name}: its {role} is {ours}, and the env has {other}.")
    if policy.masked and not layouts.mask:
        raise EnvError(f"The policy was trained with action masks, and {name} gives none.")


def _env_settings(values: dict[str, Any]) -> EnvSettings:
    known = settings_of(EnvSettings)
    for name in values.keys() - known.keys():
        raise SettingError(f"There is no env setting '{name}'. {nearest(name, known)}")
    return parse_group(EnvSettings, values)
