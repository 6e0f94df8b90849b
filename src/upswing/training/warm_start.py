"""Starting a run from another's networks."""

import contextlib
import dataclasses
import logging
from pathlib import Path

import equinox as eqx
import numpy as np

from upswing.core.errors import SettingError
from upswing.core.spaces import Layout
from upswing.learning.learner import LearnerState
from upswing.learning.stages.rewards import RewardStatistics
from upswing.maths.outliers import RewardLimit
from upswing.networks.policy import Policy
from upswing.settings.run import MEMORIES
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.migration import fill_migrated
from upswing.storage.policy_file import FORMAT_VERSION, policy_path
from upswing.storage.run_folder import CHECKPOINT
from upswing.storage.tensors import Tree, read_tensors

_POLICY_ARRAY = ".agent.policy.actor.output.bias"


def warm_start(first: LearnerState, source: str, initial_std: float | None) -> LearnerState:
    """The state with the source's policy and, where they fit, its critic, reward scale and auxiliary modules."""
    policy = _read_policy(first.agent.policy, source)
    if initial_std is not None:
        log_std = np.full_like(policy.actor.log_std, np.log(initial_std))
        policy = eqx.tree_at(lambda own: own.actor.log_std, policy, log_std)
    first = first._replace(agent=dataclasses.replace(first.agent, policy=policy))
    if not (Path(source) / CHECKPOINT).exists():
        return first
    _, header, tensors = Checkpoint.read(Path(source) / CHECKPOINT)
    # The one learner's arrays are under the name of its group.
    learner = next(name for name in tensors if name.endswith(_POLICY_ARRAY)).removesuffix(_POLICY_ARRAY)

    def read(template: Tree, name: str) -> Tree:
        return fill_migrated(template, header, tensors, f"{learner}.{name}")

    agent, rewards = first.agent, first.stages["rewards"]
    with contextlib.suppress(ValueError):
        agent = dataclasses.replace(agent, auxiliary_modules=read(agent.auxiliary_modules, "agent.auxiliary"))
    try:
        critic, privileged = read(agent.critic, "agent.critic"), read(agent.privileged, "agent.privileged")
        moments = read(rewards.scaler.moments, "stages.rewards.scaler.moments")
    except ValueError:
        logging.getLogger("upswing").warning("warm_start has another kind of critic, so this run's starts afresh.")
        return first._replace(agent=agent)
    limit = RewardLimit.around(float(moments.variance[0]) ** 0.5)
    stages = first.stages | {"rewards": RewardStatistics(limit, rewards.scaler._replace(moments=moments))}
    stages["relevance"] = read(stages["relevance"], "stages.relevance")
    average = agent.average_critic and critic
    agent = dataclasses.replace(agent, critic=critic, average_critic=average, privileged=privileged)
    return first._replace(agent=agent, stages=stages)


def _read_policy(ours: Policy, source: str) -> Policy:
    header, tensors = read_tensors(policy_path(source), "policy", FORMAT_VERSION)
    if "groups" in header:
        raise SettingError("warm_start holds one policy for each group. Save the one to start from with save_policy.")
    for role, layout in (("observation", ours.observation_layout), ("action", ours.action_layout)):
        if (theirs := Layout.from_json(header[role])) != layout:
            raise SettingError(
                f"warm_start has another {role} space or other bounds ({theirs}) than this env ({layout})."
            )
    if ("improve" in header["architecture"]) != bool(ours.correction):
        raise SettingError("Only one of warm_start and this run corrects a controller. Give both the same improve.")
    if (header["architecture"]["network"] is None) != (ours.network_name is None):
        raise SettingError("warm_start has another network than this run. Give this run the same setting network.")
    own, stored = ({"previous_action": False} | one for one in (ours.architecture, header["architecture"]))
    for name, value in stored.items():
        # A user's code may have moved, so only its arrays are compared.
        is_own_cell = name == "memory" and not {value, ours.memory_name} & set(MEMORIES)
        if name not in ("network", "improve", "learn_std") and not is_own_cell and own.get(name) != value:
            raise SettingError(f"warm_start was trained with {name} = {value}. Give this run the same.")
    try:
        return fill_migrated(ours, header, tensors, "policy")
    except ValueError as error:
        raise SettingError(f"warm_start has another network than this run: {error}.") from error
