"""Resuming with changes: which settings may differ, and whether the stored score still holds."""

import logging
import math
from pathlib import Path

import numpy as np

from upswing.core import references
from upswing.core.devices import gpus
from upswing.core.errors import SettingError, StorageError
from upswing.core.seeding import Stream
from upswing.core.types import Table
from upswing.settings.constraints import Quantity, parse_constraints
from upswing.settings.fields import settings_of
from upswing.settings.run import (
    CODE_SETTINGS,
    OWN_EVALUATIONS,
    EnvSettings,
    NetworkSettings,
    RunSettings,
    without_incidentals,
)
from upswing.storage import run_folder
from upswing.storage.config_file import read_config, storable
from upswing.training.config import Config, resolve_config
from upswing.training.loop import Loop

_FIXED = {*settings_of(NetworkSettings), "warm_start", "imitate", "optimiser"} - {"memory_span"}
# These say how long a run lasts and how it is judged, and not what an update learns.
_FREE = {*settings_of(RunSettings), "env_restarts"} - _FIXED


def resumed_config(file: Path, changes: Table) -> Config:
    """The stored settings with `changes`. The env's arguments are replaced one by one."""
    stored = read_config(file).get("env_kwargs", {})
    if "env_kwargs" in changes and not references.is_placeholder(stored):
        parse = settings_of(EnvSettings)["env_kwargs"].parse
        changes = changes | {"env_kwargs": parse(stored) | parse(changes["env_kwargs"])}
    if changes.keys() & OWN_EVALUATIONS:
        changes = {"eval_budget": None} | changes
    return resolve_config(changes, file)


def for_this_machine(file: Path, changes: Table) -> Table:
    """The changes, with one more if the run was on a GPU and this machine has none."""
    if "device" in changes or read_config(file).get("device") != "gpu" or gpus():
        return changes
    logging.getLogger("upswing").warning("The stored device is gpu, but JAX finds no GPU. Training goes on on the CPU.")
    return changes | {"device": "auto"}


def describe_changes(file: Path, config: Config, changes: Table, goes_on: bool) -> list[str]:
    """Describe each change to what the run learns. A change that could have no effect is an error."""
    before, now, phrases = _stored_settings(file, config), without_incidentals(config.stored()), []
    for name in sorted((changes.keys() & now.keys()) - _FREE):
        old, new = before[name], now[name]
        if references.is_placeholder(old) or references.is_placeholder(new):
            continue
        if name in (*CODE_SETTINGS, "imitate"):
            old, new = references.short_name(old), references.short_name(new)
        if repr(old) == repr(new):
            continue
        if name in _FIXED:
            raise SettingError(f"{name} is fixed once a run has started, and this run's is {old}. Start a new run.")
        if name == "constraints" and _limited(old) != _limited(new):
            raise SettingError(
                "Of its constraints, a run that has started can change only the bounds. To add or drop one, start a "
                "new run with this one as its warm_start."
            )
        if not goes_on:
            raise SettingError(
                f"This run is over, so a new {name} would be credited with a score that it had no part in. Give more "
                "steps as well, or use `upswing evaluate` to score the policy on another env."
            )
        phrases.append(f"{name} from {old} to {new}")
    return phrases


def _limited(constraints: list[str]) -> list[tuple[Quantity, str]]:
    return [(one.quantity, one.sense) for one in parse_constraints(constraints)]


def _stored_settings(file: Path, config: Config) -> Table:
    """The run's stored settings. One that the file lacks, since a later release added it, had its default."""
    groups: list[type] = [RunSettings, EnvSettings, NetworkSettings, type(config.algorithm)]
    defaults = {name: storable(one.default) for group in groups for name, one in settings_of(group).items()}
    return defaults | read_config(file)


# Relative changes in a score: one that rounding explains, and the smallest that is worth an error.
_ROUNDING, _MARGIN = 1e-3, 0.01


def check_stored_score(loop: Loop, folder: Path, may_differ: bool) -> None:
    """Warn if a resumed run will be scored on another env than before, or refuse if that seems unintended.

    `may_differ` says that the user has named the env, or knows that it has changed.
    """
    try:
        summary = run_folder.read_summary(folder)
    except StorageError:
        return
    if summary.get("score") is None:
        return
    if "delivered" in summary:
        _note_another_eval_env(loop, folder, summary["score"])
    else:
        _replay(loop, folder, summary["returns"], may_differ)


def _note_another_eval_env(loop: Loop, folder: Path, score: float) -> None:
    settings = read_config(folder / run_folder.CONFIG), loop.config.stored()
    old, new = (references.short_name(one.get("eval_env", one["env"])) for one in settings)
    if old != new:
        loop.warn(f"The run scored {score:.6g} on {old} at step {loop.state.step:,}, and is now scored on {new}.")


def _replay(loop: Loop, folder: Path, stored: list[float], may_differ: bool) -> None:
    """Play the score's episodes again. upswing 0.1 did not record an eval_env, so only this shows that it had one."""
    again = loop.engine.play(loop.engine.policy(loop.state), len(stored), Stream.SCORE).returns
    old, new = float(np.mean(stored)), float(np.mean(again))
    if math.isclose(old, new, rel_tol=_ROUNDING):
        return
    if not may_differ and _differ(stored, again):
        raise SettingError(
            f"The run in {folder} has a score of {old:.6g}, but its policy scores {new:.6g} on the training env. "
            "upswing 0.1 did not record an eval_env: if the run had one, give it again with --eval-env (eval_env= in "
            "Python). To have the score replaced, use --accept-code-change (accept_code_change=True)."
        )
    loop.warn(f"The policy of step {loop.state.step:,} had a score of {old:.6g}, and scored {new:.6g} on resuming.")


def _differ(first: list[float], second: list[float]) -> bool:
    """Whether two lists of returns differ, by a paired t-test that an unseeded env fails once in 1,000 times."""
    from scipy.special import stdtrit

    differences, count = np.subtract(first, second), len(first)
    noise = stdtrit(count - 1, 0.9995) * differences.std(ddof=1) / math.sqrt(count) if count > 1 else 0
    return bool(abs(differences.mean()) > max(noise, _MARGIN * abs(np.mean(first))))
