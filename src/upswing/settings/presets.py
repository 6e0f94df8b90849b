"""Settings that were tuned for one env id and algorithm."""

import functools
import re
import tomllib
from importlib import resources

from upswing.core.types import EnvLike, Table
from upswing.settings.algorithms import built_in_behind
from upswing.settings.schedule import Schedule


def preset_for(env: EnvLike, algo: str | None) -> Table:
    """`algo` is a built-in algorithm's name. Its subclasses have its presets."""
    if not (isinstance(env, str) and algo):
        return {}
    tables = [item for pattern, by_algo in _presets().items() if re.fullmatch(pattern, env) for item in by_algo.items()]
    return {name: value for algos, table in tables if algo in algos.split("|") for name, value in table.items()}


def preset_in(stored: Table) -> tuple[str, ...] | None:
    """The settings of a run's config that still have its preset's values, or None if it had no preset."""
    preset = preset_for(stored.get("env"), built_in_behind(stored)) if stored.get("preset") else {}
    return tuple(name for name, value in preset.items() if stored.get(name) == _as_stored(value)) if preset else None


@functools.cache
def _presets() -> Table:
    return tomllib.loads((resources.files("upswing.settings") / "presets.toml").read_text(encoding="utf-8"))


def _as_stored(value: object) -> object:
    return repr(Schedule(value)) if isinstance(value, str) and ":" in value else value
