"""Opening the env that a policy is to play in, and making sure that the two fit."""

import contextlib
import dataclasses
import inspect
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from upswing.collect.players import Playable
from upswing.core import references
from upswing.core.controllers import BUILT_IN, Controller
from upswing.core.devices import start_backend
from upswing.core.errors import EnvError, MissingKeyError, SettingError, StorageError, nearest
from upswing.core.types import EnvLike, PathLike, Table
from upswing.envs.adapters.base import OpenEnv
from upswing.envs.attributes import EnvAttributes
from upswing.envs.groups import OPPONENT
from upswing.envs.open import open_env
from upswing.envs.spec import AgentSpec
from upswing.envs.wrappers import require_raw
from upswing.networks.policy import Policy
from upswing.networks.team import Team
from upswing.settings.familiar import hint
from upswing.settings.fields import parse_group, settings_of
from upswing.settings.run import EnvSettings
from upswing.storage.config_file import read_config
from upswing.storage.policy_file import load_policy, policy_path
from upswing.storage.run_folder import CONFIG, POLICY, summary_so_far

INHERITED_SETTINGS = {
    "env_kwargs",
    "max_episode_steps",
    "atari_protocol",
    "self_play",
    "opponent",
    "env_restarts",
    "constraints",
}
"""The settings of a run that also hold when its policy is played."""
_NAMED_PLAYERS = *BUILT_IN, "none"
PlayerLike = Playable | PathLike | object
"""A policy, its path, any form of a controller, or "random"."""


@dataclasses.dataclass(frozen=True)
class EnvChoice:
    """The env to play in and its settings. Each player opens it for itself, on the observation keys that it reads."""

    env: EnvLike
    settings: EnvSettings
    trained_through: bool
    """Whether the policy was trained through this env's wrappers."""
    max_envs: int | None
    attributes: Table = dataclasses.field(default_factory=dict)
    """What the run's callback had set on this env."""

    def with_arguments(self, arguments: Table) -> "EnvChoice":
        settings = dataclasses.replace(self.settings, env_kwargs=self.settings.env_kwargs | arguments)
        attributes = {name: value for name, value in self.attributes.items() if name not in arguments}
        return dataclasses.replace(self, settings=settings, attributes=attributes)

    def open(self, player: Playable, render_mode: str | None = None, beside: Playable | None = None) -> OpenEnv:
        """Open it for `player`. If a controller cannot be given every key, it gets those of the policy `beside` it."""
        if isinstance(player, Controller):
            try:
                return _open_for_controller(self.env, self.settings, render_mode)
            except EnvError:
                if not (isinstance(beside, Policy) and (keys := _keys_of(beside))):
                    raise
            return _open_for_controller(
                self.env, dataclasses.replace(self.settings, observation_keys=keys), render_mode
            )
        with contextlib.ExitStack() as on_failure:
            opened = open_for_policy(self.env, player, self.settings, render_mode=render_mode)
            on_failure.callback(opened.close)
            require_raw(opened, trained_through=self.trained_through)
            on_failure.pop_all()
        return opened


def anchored(given: PlayerLike) -> PlayerLike:
    """A reference or an existing path made absolute, before any user's code can change the working directory."""
    if isinstance(given, str | os.PathLike) and given not in _NAMED_PLAYERS and Path(given).exists():
        return str(Path(given).absolute())
    return references.anchor(given)


def with_anchored_opponent(env_settings: Table) -> Table:
    return {name: anchored(value) if name == "opponent" else value for name, value in env_settings.items()}


def load_player(player: PlayerLike, allow_code: bool, corrected: object = None) -> tuple[Playable, Table]:
    """A policy or a controller, and the settings of its run if it has one. `corrected` replaces a run's controller."""
    start_backend()
    if isinstance(player, Playable):
        return player, {}
    is_named = isinstance(player, str) and references.is_reference(player) and not Path(player).expanduser().exists()
    is_built_in = Controller(player).is_built_in and not Path(str(player), POLICY).exists()
    if is_named or is_built_in or callable(player) or hasattr(player, "act"):
        controller = Controller(references.anchor(player))
        if not is_built_in:
            controller.load()
        return controller, {}
    if not isinstance(player, str | os.PathLike):
        found = type(player).__name__
        raise SettingError(f"Give a Policy (such as run.policy), a path or a controller, not a {found}.")
    if Path(player).suffix == ".py":
        raise SettingError(f"Name the controller in {player} too, as in {player}:Name.")
    config = policy_path(player).with_name(CONFIG)
    stored = read_config(config) if config.exists() else {}
    # A damaged summary must not keep the policy from being played.
    with contextlib.suppress(StorageError):
        stored |= EnvAttributes.from_json(summary_so_far(config.parent) if stored else {}).to_json()
    policy = load_policy(player, controller=corrected, allow_code=allow_code)
    if corrected is None and controller_of(policy) and (named := stored.get("improve")):
        controller = Controller(references.anchor(named))
        correction = dataclasses.replace(policy.correction, controller=controller)
        policy = dataclasses.replace(policy, correction=correction)
        try:
            controller.load()
        except SettingError as error:
            raise SettingError(f"{error} You can name the run's controller with --controller file.py:Name.") from error
    return policy, stored


def controller_of(player: Playable) -> Controller | None:
    """The controller that a policy corrects."""
    return player.correction.controller if isinstance(player, Policy) and player.correction else None


def choose_env(env: EnvLike, stored: Table, env_settings: Table) -> EnvChoice:
    """`env`, or else the env of the run whose settings are `stored`."""
    env = _scored_env(stored) if env is None else env
    # The run's own settings still hold for its env under another path, but not for another env or a made one.
    is_own, is_scored = (_is_named(env, stored.get(name)) for name in ("env", "eval_env"))
    names = INHERITED_SETTINGS if is_own else INHERITED_SETTINGS - {"env_kwargs"} if is_scored else set()
    inherited = {name: stored[name] for name in stored.keys() & names}
    if env is None or references.is_placeholder(env):
        raise SettingError("No file names the env to play in. Give it with --env (env= in Python).")
    if references.is_placeholder((inherited | env_settings).get("env_kwargs")):
        raise SettingError("This run's env_kwargs held Python objects. In Python, pass them again as env_kwargs=.")
    settings = parse_env_settings({"backend": "gymnasium", **inherited, **env_settings})
    if not references.is_placeholder(arguments := inherited.get("env_kwargs", {})):
        merged = parse_env_settings({"env_kwargs": arguments}).env_kwargs | settings.env_kwargs
        settings = dataclasses.replace(settings, env_kwargs=merged)
    # A run that has no name for its env can only be given it again as an object.
    trained_through = is_own or is_scored or references.is_placeholder(stored.get("env"))
    max_envs = 1 if (is_own or is_scored) and stored.get("num_envs") == 1 else None
    training, evaluation = EnvAttributes.from_json(stored)
    given = parse_env_settings(env_settings).env_kwargs
    held = evaluation if is_scored else training if is_own else {}
    if attributes := {name: value for name, value in held.items() if name not in given}:
        listed = ", ".join(f"{name} = {value!r:.40}" for name, value in attributes.items())
        logging.getLogger("upswing").warning(f"The env has {listed}, as the run's callback left it.")
    return EnvChoice(env, settings, trained_through, max_envs, attributes)


def _open_for_controller(env: EnvLike, settings: EnvSettings, render_mode: str | None) -> OpenEnv:
    with contextlib.ExitStack() as on_failure:
        opened = open_env(env, settings, render_mode).on_host()
        on_failure.callback(opened.close)
        # Reading the spaces refuses those that are not supported.
        _ = opened.groups
        on_failure.pop_all()
    return opened


def open_for_policy(
    env: EnvLike, policy: Policy | Team, settings: EnvSettings, render_mode: str | None = None
) -> OpenEnv:
    """Open an env on just the observation keys that the policy reads, and make sure that the two fit."""
    policies = list(policy.policies.values()) if isinstance(policy, Team) else [policy]
    settings = dataclasses.replace(
        settings,
        observation_keys=_keys_of(policies[0]),
        critic_keys=(),
        action_masks=any(one.masked for one in policies),
        central_critic=False,
        sharing=EnvSettings.sharing,
    )
    with _naming_a_missing_key(), contextlib.ExitStack() as on_failure:
        opened = open_env(env, settings, render_mode)
        on_failure.callback(opened.close)
        if policies[0].correction:
            opened = opened.on_host()
        if isinstance(policy, Team):
            opened = _with_a_group_per_agent(opened, policy)
        for group in opened.groups.by_name.values():
            name = f"{group.agents[0]} of {opened.name}" if opened.is_multi_agent else opened.name
            _require_fit(policy[group.agents[0]] if isinstance(policy, Team) else policy, group.spec, name)
        on_failure.pop_all()
    return opened


def load_opponent(env: OpenEnv, allow_code: bool = False) -> Policy | None:
    """The policy that the setting `opponent` names. None for a random one, and where the env has no other side."""
    if env.settings.opponent is None or env.settings.opponent == references.RANDOM:
        return None
    if not Path(env.settings.opponent).expanduser().exists():
        raise SettingError(f"opponent is random or a policy's path, and there is no {env.settings.opponent}.")
    opponent = load_policy(env.settings.opponent, allow_code=allow_code)
    if isinstance(opponent, Team):
        raise SettingError("opponent must be one policy for both sides, and this has one for each group.")
    _require_fit(opponent, env.groups.by_name[OPPONENT].spec, f"the other side of {env.name}")
    return opponent


@contextlib.contextmanager
def _naming_a_missing_key() -> Iterator[None]:
    """The key is the policy's and not one that the user typed, so no other is suggested."""
    try:
        yield
    except MissingKeyError as error:
        problem = f"it reads '{error.key}', which the observation lacks"
        raise EnvError(f"The policy does not fit the env: {problem}.") from error


def _scored_env(stored: Table) -> str | None:
    if references.is_placeholder(stored.get("eval_env")) and not references.is_placeholder(stored.get("env")):
        logging.getLogger("upswing").warning("No file names this run's eval_env, so its training env is used.")
        return stored.get("env")
    return stored.get("eval_env") or stored.get("env")


def _is_named(env: EnvLike, stored: str | None) -> bool:
    is_recipe = isinstance(env, str) or inspect.isclass(env) or inspect.isfunction(env)
    return bool(is_recipe and stored and references.short_name(env) == references.short_name(stored))


def _keys_of(policy: Policy) -> tuple[str, ...]:
    return tuple(leaf.name for leaf in policy.observation_layout.leaves if leaf.path)


def _with_a_group_per_agent(env: OpenEnv, team: Team) -> OpenEnv:
    if not env.is_multi_agent or env.settings.opponent:
        raise EnvError("This policy is a team, which plays every agent of its PettingZoo env and takes no opponent.")
    settings = dataclasses.replace(env.settings, sharing="none")
    return dataclasses.replace(env, settings=settings, observation_keys_of=lambda agent: _keys_of(team[agent]))


def _require_fit(policy: Policy, spec: AgentSpec, name: str) -> None:
    pairs = {"observation": (policy.observation_layout, spec.policy), "action": (policy.action_layout, spec.action)}
    for role, (ours, theirs) in pairs.items():
        if [leaf.signature for leaf in ours.leaves] != [leaf.signature for leaf in theirs.leaves]:
            other = "other bounds" if str(ours) == str(theirs) else str(theirs)
            raise EnvError(f"The policy does not fit {name}: its {role} is {ours}, and the env has {other}.")
    if policy.masked and not spec.mask:
        raise EnvError(f"The policy was trained with action masks, and {name} gives none.")


def parse_env_settings(values: Table) -> EnvSettings:
    known = settings_of(EnvSettings)
    for name in values.keys() - known.keys():
        raise SettingError(hint(name) or f"There is no env setting '{name}'. {nearest(name, known)}")
    return parse_group(EnvSettings, values)
