"""The settings that `resume` is given: how they join the stored ones, and which of them a run can take."""

from pathlib import Path

from upswing.core import references
from upswing.core.errors import SettingError
from upswing.core.types import Table
from upswing.settings.fields import settings_of
from upswing.settings.run import CODE_SETTINGS, EnvSettings, NetworkSettings, RunSettings, without_incidentals
from upswing.storage.config_file import read_config, storable
from upswing.training.config import Config, resolve_config

_FIXED = {*settings_of(NetworkSettings), "warm_start"} - {"memory_span"}
# These say how long a run lasts and how it is judged, and not what an update learns.
_FREE = {*settings_of(RunSettings), "env_restarts"} - _FIXED


def resumed_config(file: Path, changes: Table) -> Config:
    """The stored settings with `changes`. The env's arguments are replaced one by one."""
    stored = read_config(file).get("env_kwargs", {})
    if "env_kwargs" in changes and not references.is_placeholder(stored):
        parse = settings_of(EnvSettings)["env_kwargs"].parse
        changes = changes | {"env_kwargs": parse(stored) | parse(changes["env_kwargs"])}
    return resolve_config(changes, file)


def describe_changes(file: Path, config: Config, changes: Table, goes_on: bool) -> list[str]:
    """Describe each change to what the run learns. A change that could have no effect is an error."""
    before, now, phrases = _stored_settings(file, config), without_incidentals(config.stored()), []
    for name in sorted((changes.keys() & now.keys()) - _FREE):
        old, new = before[name], now[name]
        if references.is_placeholder(old) or references.is_placeholder(new):
            continue
        if name in CODE_SETTINGS:
            old, new = references.short_name(old), references.short_name(new)
        if repr(old) == repr(new):
            continue
        if name in _FIXED:
            raise SettingError(f"{name} is fixed once a run has started, and this run's is {old}. Start a new run.")
        if not goes_on:
            raise SettingError(
                f"This run is over, so a new {name} would be credited with a score that it had no part in. Give more "
                "steps as well, or use `upswing evaluate` to score the policy on another env."
            )
        phrases.append(f"{name} from {old} to {new}")
    return phrases


def _stored_settings(file: Path, config: Config) -> Table:
    """The run's stored settings. One that the file lacks, since a later release added it, had its default."""
    groups: list[type] = [RunSettings, EnvSettings, NetworkSettings, type(config.algorithm)]
    defaults = {name: storable(one.default) for group in groups for name, one in settings_of(group).items()}
    return defaults | read_config(file)
