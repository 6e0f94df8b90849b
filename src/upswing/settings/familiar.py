"""Hints for the names that other libraries give their settings. None of those names is accepted."""

import functools
import tomllib
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

from upswing.core.errors import SettingError
from upswing.core.types import Table
from upswing.settings.algorithms import BUILT_IN
from upswing.settings.schedule import Schedule

TABLE = Path(__file__).with_suffix(".toml")
_POLICIES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy", "MlpLstmPolicy", "CnnLstmPolicy", "MultiInputLstmPolicy")
_ALGORITHMS = {
    "a2c": "The closest is vpg, which takes one policy step for each rollout.",
    "sac td3 ddpg tqc dqn": "The closest is penalty-ppo-replay, which also learns from a replay buffer.",
    "recurrentppo ppo_lstm": "Use ppo with memory = lstm.",
    "maskableppo": "Use ppo. Every algorithm honours the env's action mask.",
    "random zero": "That is a controller. Give it to evaluate, or as the controller of a study's variant.",
}


class Counterpart(NamedTuple):
    ours: str | None = None
    note: str = ""


@functools.cache
def counterparts() -> dict[str, Counterpart]:
    sections = tomllib.loads(TABLE.read_text(encoding="utf-8")).values()
    return {name: Counterpart(**row) for rows in sections for names, row in rows.items() for name in names.split()}


def hint(name: str, known: Collection[str] | None = None) -> str | None:
    """What to use in place of another library's name. `known` has the settings of the chosen algorithm, if any is."""
    if name not in counterparts():
        return None
    ours, note = counterparts()[name]
    sentences = [f"There is no setting '{name}'.", ours and f"Did you mean '{ours}'?", note]
    owners = [algo for algo, group in BUILT_IN.items() if any(x.name == ours for x in fields(group))]
    if owners and known is not None and ours not in known:
        sentences.append(f"It is a setting only of {', '.join(owners)}, so choose that algo too.")
    return " ".join(filter(None, sentences))


def refuse_familiar(values: Table, known: Collection[str]) -> None:
    """Refuse all other libraries' names among `values` at once, with those inside a policy_kwargs."""
    names = [name for name in values if name not in known]
    if "policy_kwargs" in names and isinstance(values["policy_kwargs"], dict):
        names += values["policy_kwargs"]
    hints = [found for name in dict.fromkeys(names) if (found := hint(name, known))]
    if "target_kl" in names and "max_kl" in known:
        hints.append("trpo has no setting 'target_kl'. Did you mean 'max_kl'? That is its trust region's size.")
    if hints:
        raise SettingError("\n".join(hints))


def refuse_familiar_values(values: Table) -> None:
    """Refuse what Stable-Baselines3 takes for a setting of the same name as ours."""
    if str(device := values.get("device")).startswith("cuda"):
        raise SettingError(f"device cannot be '{device}'. Did you mean 'gpu'?")
    for name in ("learning_rate", "clip_range"):
        if callable(value := values.get(name)) and not isinstance(value, Schedule):
            raise SettingError(f"{name} cannot be a function. Give a number, or a schedule such as 'linear:3e-4:0'.")
    if isinstance(callback := values.get("callback"), list | tuple):
        raise SettingError("A run has one callback. Give a function that calls each of these with its argument.")
    if "_on_step" in dir(callback):
        raise SettingError(
            "callback cannot be a BaseCallback. Give a function of one upswing.Update, which is called after each "
            "update. Evaluation and checkpoints are built in: see eval_every and checkpoint_every."
        )


def algorithm_hint(name: str) -> str | None:
    return next((text for names, text in _ALGORITHMS.items() if name.lower() in names.split()), None)


def refuse_policy_name(env: object) -> None:
    """Stable-Baselines3 takes its policy's name where upswing takes the env."""
    if isinstance(env, str) and env in _POLICIES:
        raise SettingError(f"Leave {env} out, and give the env first. upswing builds the network from its spaces.")
