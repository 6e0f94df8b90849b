"""Starting a run from another's networks."""

import dataclasses
import logging
from pathlib import Path

import equinox as eqx
import numpy as np

from upswing.core.errors import SettingError
from upswing.core.spaces import Layout
from upswing.maths.statistics import Moments
from upswing.networks.agent import Agent
from upswing.networks.policy import Policy
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.migration import fill_migrated
from upswing.storage.policy_file import FORMAT_VERSION, policy_path
from upswing.storage.run_folder import CHECKPOINT
from upswing.storage.tensors import read_tensors

_REWARD_MOMENTS = ".rewards.moments"


def warm_start(agent: Agent, source: str, initial_std: float | None) -> tuple[Agent, Moments | None]:
    """The agent with the source's policy and, where that fits, its critic. Also the reward moments that go with it."""
    policy = _read_policy(agent.policy, source)
    if initial_std is not None:
        log_std = np.full_like(policy.actor.log_std, np.log(initial_std))
        policy = eqx.tree_at(lambda own: own.actor.log_std, policy, log_std)
    agent = dataclasses.replace(agent, policy=policy)
    if not (Path(source) / CHECKPOINT).exists():
        return agent, None
    _, header, tensors = Checkpoint.read(Path(source) / CHECKPOINT)
    # With several agents, the one learner is under the name of its group.
    learner = next(name for name in tensors if name.endswith(f"{_REWARD_MOMENTS}.mean")).rpartition(_REWARD_MOMENTS)[0]
    try:
        moments = fill_migrated(Moments.empty(1), header, tensors, learner + _REWARD_MOMENTS)
        return dataclasses.replace(fill_migrated(agent, header, tensors, f"{learner}.agent"), policy=policy), moments
    except ValueError:
        logging.getLogger("upswing").warning("warm_start has another kind of critic, so this run's starts afresh.")
        return agent, None


def _read_policy(ours: Policy, source: str) -> Policy:
    header, tensors = read_tensors(policy_path(source), "policy", FORMAT_VERSION)
    if "groups" in header:
        raise SettingError("warm_start holds one policy for each group. Save the one to start from with save_policy.")
    for role, layout in (("observation", ours.encoder.layout), ("action", ours.action_layout)):
        if (theirs := Layout.from_json(header[role])) != layout:
            raise SettingError(
                f"warm_start has another {role} space or other bounds ({theirs}) than this env ({layout})."
            )
    if (header["architecture"]["network"] is None) != (ours.network_name is None):
        raise SettingError("warm_start has another network than this run. Give this run the same setting network.")
    for name, value in header["architecture"].items():
        if name not in ("network", "learn_std") and ours.architecture.get(name) != value:
            raise SettingError(f"warm_start was trained with {name} = {value}. Give this run the same.")
    try:
        return fill_migrated(ours, header, tensors, "policy")
    except ValueError as error:
        raise SettingError(f"warm_start has another network than this run: {error}.") from error
