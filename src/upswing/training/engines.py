"""Opening a run's env, fitting the settings to it, and choosing its engine."""

import contextlib
import dataclasses
from typing import Any

from upswing.core.clock import Clock
from upswing.core.errors import SettingError
from upswing.core.programs import start_backend
from upswing.envs.open import open_env
from upswing.envs.wrappers import require_raw
from upswing.training.config import Config
from upswing.training.engine import Engine
from upswing.training.team_engine import TeamEngine


def open_engine(
    config: Config, eval_env: Any, resources: contextlib.ExitStack, resuming: bool, has_spare_cores: bool = True
) -> Engine:
    if config.algorithm.noise_correlation is not None and config.network.distribution == "beta":
        raise SettingError(
            "noise_correlation does not work with distribution = beta. Set it to none, or use gaussian or squashed."
        )
    clock = Clock()
    start_backend()
    source = open_env(config.env, config.env_settings)
    resources.callback(source.close)
    require_raw(source, trained_through=resuming)
    network = dataclasses.replace(config.network, frame_stack=config.network.frame_stack or source.usual_frames)
    config = dataclasses.replace(config, network=network).with_lanes(source.fixed_lanes, source.name)
    kind = TeamEngine if source.kind == "agents" else Engine
    return kind(config, source, eval_env, resources, resuming, clock, has_spare_cores)
