"""A run's resolved settings: flags over the config file, over the env's preset, over the defaults."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

from upswing.algorithms.algorithm import Algorithm
from upswing.algorithms.registry import ALGORITHMS, find_algorithm
from upswing.core import references
from upswing.core.errors import SettingError, nearest
from upswing.core.types import EnvLike, PathLike, Table
from upswing.settings.algorithms import DEFAULT_ALGORITHM, built_in_behind
from upswing.settings.constraints import ACTION_CHANGE, Constraint, parse_constraints
from upswing.settings.familiar import refuse_familiar, refuse_familiar_values, refuse_policy_name
from upswing.settings.fields import Code, Group, parse_group, settings_of
from upswing.settings.presets import preset_for
from upswing.settings.run import (
    ENV_SETTINGS,
    EVAL_BUDGET,
    INITIAL_STD,
    OWN_EVALUATIONS,
    EnvSettings,
    NetworkSettings,
    RunSettings,
)
from upswing.storage.config_file import read_config, storable
from upswing.storage.step_log import is_log, locate_log
from upswing.training import improve
from upswing.training.registration import Registration

_OPTIONAL = ("eval_env", "callback")
# A clone has much to lose: from large steps, from a critic's gradient in its trunk, and from being made to explore.
_GENTLE: Table = {"shared_trunk": False, "target_entropy": None}
_GENTLE_PPO = _GENTLE | {"learning_rate": "linear:3e-4:0", "critic_learning_rate": "linear:1e-3:0"}
_IMITATION_DEFAULTS: dict[str | None, Table] = {
    "vpg": {"policy_learning_rate": "linear:1e-3:0"},
    "ppo": _GENTLE_PPO,
    "penalty-ppo": _GENTLE_PPO,
    "penalty-ppo-replay": _GENTLE | {"learning_rate": "linear:1e-4:0"},
}


@dataclass(frozen=True)
class Config:
    """All of a run's settings, in their four groups. The last group is the algorithm itself."""

    env: EnvLike
    algo: Code
    """A built-in algorithm's name, or the user's class or its reference."""
    run: RunSettings
    env_settings: EnvSettings
    network: NetworkSettings
    algorithm: Algorithm
    given: frozenset[str]
    """The settings that the user chose, as opposed to a preset or a default."""

    def values(self) -> Table:
        values: Table = {"env": self.env, "algo": self.algo}
        for group in (self.run, self.env_settings, self.network, self.algorithm):
            values |= {field.name: getattr(group, field.name) for field in dataclasses.fields(group)}
        return values

    @functools.cached_property
    def constraints(self) -> tuple[Constraint, ...]:
        return parse_constraints(self.env_settings.constraints)

    @property
    def preset(self) -> Table:
        """The preset that this run starts from, which may be empty."""
        return preset_for(self.env, built_in_behind(type(self.algorithm))) if self.run.preset else {}

    def stored(self) -> Table:
        """Every setting, as config.toml holds it. It names an eval_env or a callback only if the run has one."""
        values = {name: x for name, x in self.values().items() if not (name in _OPTIONAL and x is None)}
        # A callback that is given as an object is for this call alone, even if another process could import it.
        if callable(callback := values.get("callback")):
            values["callback"] = references.placeholder(references.short_name(callback))
        return {name: storable(value) for name, value in values.items()}

    def placeholders(self) -> Table:
        """The Python objects that config.toml cannot name, and that resuming must be given again."""
        stored = self.stored()
        return {name: value for name, value in self.values().items() if references.is_placeholder(stored.get(name))}

    def unnamed(self) -> Table:
        """All that another process needs beside config.toml: the placeholders' objects, and what each id stands for."""
        found = {name: Registration.of(value) for name, value in self.values().items() if name in ENV_SETTINGS}
        return self.placeholders() | {name: registration for name, registration in found.items() if registration}

    def with_lanes(self, lanes: int | None, env_name: str) -> "Config":
        """Fit an env whose number of copies is fixed. The rollout keeps its size unless the user set its length."""
        current = self.algorithm
        if lanes is None or lanes == current.num_envs:
            return self
        if "num_envs" in self.given:
            raise SettingError(
                f"num_envs is {current.num_envs}, but {env_name} is already made and holds {lanes}. "
                "Leave num_envs out, or pass a class or a factory."
            )
        steps = max(current.num_envs * current.rollout_steps // lanes, min(current.rollout_steps, 16))
        fitted: Table = {"num_envs": lanes} | ({} if "rollout_steps" in self.given else {"rollout_steps": steps})
        return dataclasses.replace(self, algorithm=dataclasses.replace(current, **fitted))


def resolve_config(given: Table, file: PathLike | None = None) -> Config:
    """Parse and check a run's settings. `given` holds its flags or keywords, and `file` is its TOML file."""
    values: Table = (read_config(Path(file).expanduser()) if file else {}) | {
        name: value.install() if isinstance(value, Registration) else references.anchor(value)
        for name, value in given.items()
    }
    if references.is_placeholder(values.get("callback")):
        del values["callback"]
    for name, value in values.items():
        # What was imitated is needed only until it has been cloned.
        if references.is_placeholder(value) and name != "imitate":
            raise SettingError(
                f"This run's {name} was a Python object ({references.short_name(value)}) that no file can name. "
                f"In Python, pass it again as {name}=."
            )
    env, algo = values.pop("env", None), values.pop("algo", DEFAULT_ALGORITHM)
    if "envs" in values:
        raise SettingError("A run has one env, and `envs` belongs to a study. Run a study file with `upswing study`.")
    refuse_policy_name(env)
    refuse_familiar_values(values)
    algorithm_type = find_algorithm(algo)
    algo = next((name for name, known in ALGORITHMS.items() if known is algorithm_type), algo)
    groups = (RunSettings, EnvSettings, NetworkSettings, algorithm_type)
    _refuse_unknown(values, groups, algo)
    if env is None:
        raise SettingError("Name an env: a Gymnasium id such as Pendulum-v1, or file.py:Name.")
    chosen = frozenset(values)
    if build(RunSettings, values).preset:
        values = preset_for(env, built_in_behind(algorithm_type)) | values
    values = algorithm_type.network_defaults | values
    if improves := build(NetworkSettings, values).improve is not None:
        values = values | {name: value for name, value in improve.DEFAULTS.items() if name not in chosen}
    if imitates := build(RunSettings, values).imitate is not None:
        gentle = _IMITATION_DEFAULTS.get(built_in_behind(algorithm_type), {})
        values = values | {name: value for name, value in gentle.items() if name not in chosen}
    run, env_settings = build(RunSettings, values), build(EnvSettings, values)
    if run.warm_start or imitates:
        # Replay's pull keeps a new policy off its bounds, and would only bend one that is already good.
        values = {"centring_weight": 0.0} | values
    network, algorithm = build(NetworkSettings, values), build(algorithm_type, values)
    network.validate()
    if any(x.quantity.signal == ACTION_CHANGE for x in parse_constraints(env_settings.constraints)):
        network = dataclasses.replace(network, previous_action=True)
    if improves:
        improve.refuse_misfits(network, env_settings)
    if imitates:
        run = _with_source_checked(run, improves)
    if not (run.warm_start or imitates):
        network = dataclasses.replace(network, initial_std=network.initial_std or INITIAL_STD)
    elif "initial_std" not in chosen:
        network = dataclasses.replace(network, initial_std=None)
    algorithm.validate()
    if not chosen & OWN_EVALUATIONS:
        run = dataclasses.replace(run, eval_budget=EVAL_BUDGET)
    if run.eval_every is None:
        run = dataclasses.replace(run, eval_every=max(run.steps // 10, 10_000))
    algorithm = algorithm.for_run(run.steps)
    if run.warm_start:
        run = dataclasses.replace(run, warm_start=str(Path(run.warm_start).expanduser().resolve()))
    if env_settings.opponent not in (None, references.RANDOM):
        opponent = str(Path(env_settings.opponent).expanduser().resolve())
        env_settings = dataclasses.replace(env_settings, opponent=opponent)
    if run.callback is not None and not callable(references.load(run.callback)):
        raise SettingError(f"callback must name a function or a class, and {run.callback} is neither.")
    chosen -= {name for name in _OPTIONAL if getattr(run, name) is None}
    return Config(env, algo, run, env_settings, network, algorithm, chosen)


def _with_source_checked(run: RunSettings, improves: bool) -> RunSettings:
    """The settings of a run that imitates, with the path of a log made absolute."""
    if improves or run.warm_start:
        other = "improve" if improves else "warm_start"
        raise SettingError(f"imitate and {other} each say where the policy starts. Give one of the two.")
    if isinstance(run.imitate, str) and is_log(run.imitate):
        return dataclasses.replace(run, imitate=locate_log(run.imitate))
    return run


def build(group: type[Group], values: Table) -> Group:
    """One group of settings, from those of `values` that belong to it."""
    return parse_group(group, values, schedules=issubclass(group, Algorithm))


def _refuse_unknown(values: Table, groups: tuple[type, ...], algo: Code) -> None:
    known = [name for group in groups for name in settings_of(group)]
    refuse_familiar(values, known)
    for name, value in values.items():
        if name in known:
            continue
        if name in ("seeds", "out"):
            raise SettingError(f"{name} is not a run's setting. Give --{name} as a flag, or to upswing.train_seeds.")
        if name == "controller":
            raise SettingError(
                "controller is for a study's variant, which trains nothing and is run by `upswing study`. "
                "To train from a controller, give it as improve or imitate."
            )
        if owners := [other for other, group in ALGORITHMS.items() if name in settings_of(group)]:
            raise SettingError(
                f"{name} is a setting of {', '.join(owners)}, not of {references.short_name(algo)}. "
                "Leave it out, or change algo."
            )
        if isinstance(value, dict) and value.keys() & set(known):
            raise SettingError(f"There is no setting '{name}'. Settings go at the top level, not in a [{name}] table.")
        raise SettingError(f"There is no setting '{name}'. {nearest(name, [*known, 'algo', 'env'])}")
