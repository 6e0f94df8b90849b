"""Settings that were tuned for one env id and algorithm."""

import functools
import re
import tomllib
from importlib import resources
from typing import Any

from upswing.settings.schedule import Schedule


def preset_for(env: Any, algo: Any) -> dict[str, Any]:
    if not (isinstance(env, str) and isinstance(algo, str)):
        return {}
    tables = [item for pattern, by_algo in _presets().items() if re.fullmatch(pattern, env) for item in by_algo.items()]
    return {name: value for algos, table in tables if algo in algos.split("|") for name, value in table.items()}


def preset_in(stored: dict[str, Any]) -> tuple[str, ...] | None:
    """The settings of a run's config that still have its preset's values, or None if it had no preset."""
    preset = preset_for(stored.get("env"), stored.get("algo")) if stored.get("preset") else {}
    return tuple(name for name, value in preset.items() if stored.get(name) == _as_stored(value)) if preset else None


@functools.cache
def _presets() -> dict[str, Any]:
    return tomllib.loads((resources.files("upswing.settings") / "presets.toml").read_text(encoding="utf-8"))


def _as_stored(value: Any) -> Any:
    return repr(Schedule(value)) if isinstance(value, str) and ":" in value else value
