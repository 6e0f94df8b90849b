"""Starting a run from another's networks."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from upswing.core.errors import SettingError
from upswing.core.spaces import Layout
from upswing.maths.statistics import Moments
from upswing.networks.agent import Agent
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.policy_file import FORMAT_VERSION, policy_path
from upswing.storage.run_folder import CHECKPOINT
from upswing.storage.tensors import fill_arrays, read_tensors


def warm_start(agent: Agent, source: str, initial_std: float | None) -> tuple[Agent, Any]:
    """The agent with the source's policy and, where that fits, its critic. Also the reward moments that go with it."""
    path = policy_path(source)
    header, tensors = read_tensors(path, "policy", FORMAT_VERSION)
    ours = agent.policy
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
        agent = dataclasses.replace(agent, policy=fill_arrays(ours, tensors, "policy"))
    except ValueError as error:
        raise SettingError(f"warm_start has another network than this run: {error}.") from error
    if not (Path(source) / CHECKPOINT).exists():
        return agent, None
    stored = Checkpoint.read(Path(source) / CHECKPOINT).tensors
    try:
        moments = fill_arrays(Moments.empty(1), stored, "learner.rewards.moments")
        return dataclasses.replace(fill_arrays(agent, stored, "learner.agent"), policy=agent.policy), moments
    except ValueError:
        logging.getLogger("upswing").warning("warm_start has another kind of critic, so this run's starts afresh.")
        return agent, None
