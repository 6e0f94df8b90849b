"""The search space of a run that was given none: the settings that can matter for its algorithm and its env."""

import contextlib
import inspect
import math
from pathlib import Path
from types import CodeType

from upswing.algorithms.registry import ALGORITHMS
from upswing.core.types import Table
from upswing.envs.open import open_env
from upswing.settings.fields import Setting, settings_of
from upswing.settings.schedule import Schedule
from upswing.storage.config_file import read_toml
from upswing.training.config import Config

# How far a number of the user's own algorithm is varied, each way from its default.
_FLOAT_FACTOR, _WHOLE_FACTOR = 10, 2


def default_space(config: Config) -> tuple[Table, dict[str, str]]:
    """The settings to search, without those that the user has fixed, and the reason for each other one left out.

    A subclass of a built-in algorithm has its parent's space, and a range around the default of each new setting.
    """
    tables, kind = read_toml(Path(__file__).with_name("search_spaces.toml")), type(config.algorithm)
    space = tables["all"]
    for name, built_in in ALGORITHMS.items():
        space |= tables[name] if issubclass(kind, built_in) else {}
    usual = {
        name for built_in in ALGORITHMS.values() for name in settings_of(built_in) if _inherits(kind, built_in, name)
    }
    space |= {name: _around_default(setting) for name, setting in settings_of(kind).items() if name not in usual}
    space = {name: spec for name, spec in space.items() if name not in config.given}
    if "rollout_steps" in space:
        space["rollout_steps"] = _within_budget(space["rollout_steps"], config)
    reasons = {
        name: _why_left_out(name, config) if spec else "its default suggests no range" for name, spec in space.items()
    }
    left = {name: reason for name, reason in reasons.items() if reason}
    return {name: spec for name, spec in space.items() if name not in left}, left


def _inherits(kind: type, built_in: type, name: str) -> bool:
    """Whether `kind` inherits a setting of `built_in`. One of its own may merely have the same name."""
    return any(name in inspect.get_annotations(base) for base in set(kind.__mro__) & set(built_in.__mro__))


def _around_default(setting: Setting) -> list[object] | Table | None:
    """A list or a range around a setting's default, as a search-space file would give it, or None."""
    default, limits = setting.default, setting.limits
    if setting.kind is bool or setting.choices:
        return list(setting.choices or (False, True))
    if setting.kind not in (int, float) or default is None:
        return None
    least, most = limits.get("at_least", limits.get("above", -math.inf)), limits.get("at_most", math.inf)
    if setting.kind is int:
        values = {default // _WHOLE_FACTOR or default, default, default * _WHOLE_FACTOR}
        allowed = sorted(value for value in values if limits.get("above", -math.inf) < value and least <= value <= most)
        return list(allowed) if len(allowed) > 1 else None
    anneal = isinstance(default, Schedule)
    if anneal and (default.shape, default.end) != ("linear", 0):
        return None
    if "at_least" in limits and "at_most" in limits and not 0 < default * _FLOAT_FACTOR < most:
        return {"low": least, "high": most, "anneal": anneal}
    if default <= 0:
        return None
    low = default / _FLOAT_FACTOR if default / _FLOAT_FACTOR > least else least + (default - least) / _FLOAT_FACTOR
    return {"low": low, "high": min(default * _FLOAT_FACTOR, most), "log": True, "anneal": anneal}


def _why_left_out(name: str, config: Config) -> str | None:
    """Why one of the usual settings would change nothing in this run, or should keep its value."""
    values = config.values()
    if name == "gae_lambda" and values["returns"] != "gae":
        return f"returns is {values['returns']}"
    if name == "clip_range" and values["surrogate"] in ("kl-adaptive", "kl-fixed", "none"):
        return f"surrogate is {values['surrogate']}"
    # The shared loop applies the other usual settings, but the bonus is a term of the algorithm's own loss.
    # Every built-in loss has it, and a subclass is taken to build on its parent's.
    kinds = type(config.algorithm).__mro__
    if name == "entropy_weight" and not any(kind in ALGORITHMS.values() or _reads(kind, name) for kind in kinds):
        return "the algorithm's methods do not read it"
    if name == "initial_std" and config.run.warm_start:
        return "the warm start has its own"
    if name == "initial_std" and (config.network.distribution == "beta" or not _has_box_actions(config)):
        return "no action is drawn from a Gaussian"
    return None


def _reads(part: type | CodeType, name: str) -> bool:
    """Whether a class's methods, or the functions inside them, use an attribute of that name."""
    if inspect.iscode(part):
        return name in part.co_names or any(_reads(inner, name) for inner in part.co_consts if inspect.iscode(inner))
    methods = (inspect.unwrap(getattr(member, "fget", member)) for key, member in vars(part).items() if key[:2] != "__")
    return any(_reads(method.__code__, name) for method in methods if inspect.isfunction(method))


def _has_box_actions(config: Config) -> bool:
    with contextlib.closing(open_env(config.env, config.env_settings)) as source:
        return any(not leaf.discrete for spec, _ in source.learner_specs for leaf in spec.action.leaves)


def _within_budget(lengths: list[int], config: Config) -> list[int]:
    """The rollout lengths that add few steps. Steps round up to whole rollouts, and no trial should win by that."""

    def steps_with(length: int) -> int:
        return config.run.steps + -config.run.steps % (length * config.algorithm.num_envs)

    own = config.algorithm.rollout_steps
    return [length for length in lengths if steps_with(length) <= 1.02 * steps_with(own)] or [own]
