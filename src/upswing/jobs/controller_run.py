"""A run that trains nothing: it scores a controller on the episodes that score a trained run of the same seed."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import time
from dataclasses import dataclass
from pathlib import Path

from upswing.core import references
from upswing.core.controllers import BUILT_IN, Controller
from upswing.core.errors import SettingError
from upswing.core.types import Table
from upswing.inference.evaluate import evaluate
from upswing.storage import run_folder
from upswing.storage.config_file import read_config, read_toml
from upswing.training.config import Config, resolve_config
from upswing.training.user_code import UserCode

_ENV_SETTINGS = (
    "env_kwargs", "backend", "max_episode_steps", "action_masks", "atari_protocol", "self_play", "opponent", "workers",
    "worker_timeout", "env_restarts", "constraints",
)  # fmt: skip
SCORING_SETTINGS = ("env", "controller", "seed", "eval_env", "score_episodes", "eval_max_steps", *_ENV_SETTINGS)
"""The settings that apply to a controller's run."""


@dataclass(frozen=True)
class ControllerConfig(Config):
    """The settings of a controller's run. Those of training have their defaults, and are never stored."""

    controller: object

    def values(self) -> Table:
        values = super().values() | {"controller": self.controller}
        # A simulator that allows only one copy is run with num_envs = 1.
        names = (*SCORING_SETTINGS, "num_envs") if self.algorithm.num_envs == 1 else SCORING_SETTINGS
        return {name: values[name] for name in names}

    @classmethod
    def resolve(cls, settings: Table) -> "ControllerConfig":
        """Parse the `SCORING_SETTINGS` among `settings`, and check the controller. The others are ignored."""
        given = {name: value for name, value in settings.items() if name in SCORING_SETTINGS}
        given |= {"num_envs": 1} if str(settings.get("num_envs")) == "1" else {}
        controller = Controller(references.anchor(given.pop("controller")))
        if not controller.is_built_in:
            if isinstance(name := controller.code, str) and not references.is_reference(name):
                raise SettingError(f"There is no controller '{name}': it is {', '.join(BUILT_IN)}, or file.py:Name.")
            controller.load()
        config = resolve_config(given | {"preset": False})
        if not config.run.score_episodes:
            raise SettingError("score_episodes is 0, and a controller has no training return. Raise it.")
        fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        return cls(**fields, controller=controller.code)


def is_controller_run(folder: Path) -> bool:
    file = run_folder.config_to_run(folder)
    return file.is_file() and "controller" in read_toml(file)


def score_controller(folder: Path, objects: Table) -> float:
    """Do the run whose config is in `folder`. `objects` are the settings that the config cannot name."""
    with run_folder.locked(folder), contextlib.ExitStack() as resources:
        config = ControllerConfig.resolve(read_config(folder / run_folder.CONFIG) | objects)
        code, run, start = UserCode.pin(config, resources), config.run, time.perf_counter()
        env = config.env if run.eval_env is None else run.eval_env
        # As in a trained run, env_kwargs belong to the training env's constructor.
        names = [name for name in _ENV_SETTINGS if name != "env_kwargs" or env == config.env]
        play = functools.partial(
            evaluate,
            Controller(config.controller),
            env,
            seed=run.seed,
            max_steps=run.eval_max_steps,
            num_envs=config.values().get("num_envs"),
            **{name: getattr(config.env_settings, name) for name in names},
        )
        evaluation, limits = play(episodes=run.score_episodes), play().constraints if config.constraints else []
        summary = {
            "env": references.short_name(config.env),
            "controller": Controller(config.controller).name,
            "outcome": "finished",
            "steps": 0,
            "score": evaluation.mean_return,
            **{name: getattr(evaluation, name) for name in ("returns", "lengths", "terminated", "capped", "info")},
            **({"constraints": [one.to_json() for one in limits]} if limits else {}),
            "code": code.digest,
            "seconds": {"total": time.perf_counter() - start, "compiling": 0.0},
            "versions": {name: importlib.metadata.version(name) for name in ("upswing", "jax", "gymnasium")},
        }
        run_folder.write_summary(folder, summary)
    return evaluation.mean_return
