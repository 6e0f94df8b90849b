"""Refusing a run that cannot fit, before anything is allocated."""

import itertools

from upswing.core.errors import SettingError
from upswing.core.machine import available_memory
from upswing.envs.layouts import Layouts
from upswing.envs.source import Source
from upswing.networks.encoder import encoded_size, sort_leaves
from upswing.training.config import Config

# Weights, their flat copy, the gradient and Adam's two moments, before and after an update.
_COPIES_OF_A_PARAMETER = 10
# Before an update, after it, and twice more while a checkpoint is written.
_COPIES_OF_A_BUFFER = 4
_MOST_SAMPLES = 2**30


def estimate_bytes(config: Config, layouts: Layouts, agents: int = 1) -> tuple[int, int, int]:
    """Roughly what a rollout with its update needs, what the networks need, and what a replay buffer needs."""
    algorithm, network = config.algorithm, config.network
    widths, frames = network.hidden_sizes, network.frame_stack or 1
    flat, pictures = sort_leaves(layouts.observation, frames, network.convolve)
    features, pixels = frames * encoded_size(flat), sum(picture.size for picture in pictures)
    actions, design, replay = encoded_size(layouts.action.leaves), algorithm.critic_design, algorithm.replay
    passes = design.samples if design.action_values else 1
    critic_widths = widths if design.normalised_sizes is None else design.normalised_sizes
    widest = max((*widths, *critic_widths), default=0)
    # Observations are held raw twice, encoded twice and shuffled once, and a full-batch pass holds its activations.
    floats = 5 * features + 3 * pixels + 8 * actions + 32 + passes * (features + actions + 2 * widest)
    samples = agents * (algorithm.num_envs * algorithm.rollout_steps + (replay.drawn if replay else 0))
    layers = [layer for own in (widths, critic_widths) for layer in itertools.pairwise([features, *own, actions])]
    parameters = sum(a * b for a, b in layers) + 64 * pixels
    raw = frames * sum(leaf.size * leaf.working_dtype.itemsize for leaf in layouts.observation.leaves)
    memory = 4 * (widths[-1] if widths else features) * (network.memory != "none")
    buffer = _COPIES_OF_A_BUFFER * replay.kept * (2 * (raw + memory) + 4 * actions + 8) if replay else 0
    return 4 * floats * samples, 4 * _COPIES_OF_A_PARAMETER * parameters, buffer


def refuse_oversized(config: Config, source: Source, copies: int = 1) -> None:
    if source.kind == "agents":
        each = [estimate_bytes(config, group.layouts, len(group.agents)) for group in source.roster.learners.values()]
    else:
        each = [estimate_bytes(config, source.layouts)]
    rollout, networks, buffer = (copies * sum(part) for part in zip(*each, strict=True))
    algorithm, available, needed = config.algorithm, available_memory(), rollout + networks + buffer
    if needed > available or algorithm.num_envs * algorithm.rollout_steps > _MOST_SAMPLES:
        what = "This run" if copies == 1 else f"Running {copies} seeds at once"
        shape = "num_envs, rollout_steps or update_ratio" if buffer else "num_envs or rollout_steps"
        sizes = "hidden_sizes" if algorithm.critic_design.normalised_sizes is None else "hidden_sizes or critic_sizes"
        _, lever = max((rollout, shape), (networks, sizes), (buffer, "buffer_size"))
        raise SettingError(
            f"{what} needs about {_gigabytes(needed)} of memory and {_gigabytes(available)} is free: "
            f"{_gigabytes(rollout)} for a rollout of {algorithm.num_envs:,} envs × {algorithm.rollout_steps:,} steps"
            f"{f', {_gigabytes(buffer)} for the replay buffer' if buffer else ''} "
            f"and {_gigabytes(networks)} for the networks. Lower {lever}."
        )


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
