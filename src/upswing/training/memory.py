"""Refusing a run that cannot fit, before anything is allocated."""

import itertools

import psutil

from upswing.core.errors import SettingError
from upswing.envs.contract import Layouts
from upswing.networks.encoder import encoded_size
from upswing.training.config import Config

# Weights, their flat copy, the gradient and Adam's two moments, before and after an update.
_COPIES_OF_A_PARAMETER = 10
_MOST_SAMPLES = 2**30


def estimate_bytes(config: Config, layouts: Layouts) -> tuple[int, int]:
    """Roughly what a rollout with its update needs, and what the networks need."""
    algorithm, widths = config.algorithm, config.network.hidden_sizes
    features, actions = encoded_size(layouts.observation), encoded_size(layouts.action)
    design = algorithm.critic_design
    passes = design.samples if design.action_values else 1
    # Observations are held raw twice, encoded twice and shuffled once, and a full-batch pass holds its activations.
    floats_per_sample = 5 * features + 8 * actions + 32 + passes * (features + actions + 2 * max(widths, default=0))
    parameters = 2 * sum(a * b for a, b in itertools.pairwise([features, *widths, actions]))
    return 4 * floats_per_sample * algorithm.num_envs * algorithm.rollout_steps, 4 * _COPIES_OF_A_PARAMETER * parameters


def refuse_oversized(config: Config, layouts: Layouts, copies: int = 1) -> None:
    rollout, networks = (copies * part for part in estimate_bytes(config, layouts))
    available, what = (
        psutil.virtual_memory().available,
        "This run" if copies == 1 else f"Running {copies} seeds at once",
    )
    algorithm = config.algorithm
    if rollout + networks > available or algorithm.num_envs * algorithm.rollout_steps > _MOST_SAMPLES:
        raise SettingError(
            f"{what} needs about {_gigabytes(rollout + networks)} of memory and {_gigabytes(available)} is free: "
            f"{_gigabytes(rollout)} for a rollout of {algorithm.num_envs:,} envs × {algorithm.rollout_steps:,} steps "
            f"and {_gigabytes(networks)} for the networks. "
            f"Lower {'num_envs or rollout_steps' if rollout > networks else 'hidden_sizes'}."
        )


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
