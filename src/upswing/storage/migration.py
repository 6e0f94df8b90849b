"""Bringing the arrays of a policy or a checkpoint from format version 1 to the present one."""

import re

import numpy as np

from upswing.core.types import Table
from upswing.storage.tensors import Tensors, Tree, fill_arrays, name_arrays

# Part of a present name, and what it may have been in version 1.
_FORMER_NAMES = (
    (".stages.rewards.scaler.", ".rewards."),
    (".stages.novelty.", ".novelty."),
    (".optimisers.main.", ".optimiser."),
    (".optimisers.critic.", ".critic_optimiser."),
    # These two are VPG's.
    (".optimisers.actor.", ".actor."),
    (".optimisers.main.", ".critic."),
)
# With these at 0 an encoder subtracts no origin and clips at ±10, as it did in version 1.
_ZERO_IF_ABSENT = re.compile(
    r"\.(encoder|privileged)\.(origins\.|tail$|outliers\.)|\.rewards\.limit\.open_window$|\.stages\.(relevance|stakes)$"
)
# Version 1 weighed no feature. That is a relevance of 1, and an absolute deviation as large as the standard one.
_RELEVANCE, _ABSOLUTE = (".encoder.relevance", ".privileged.relevance"), ".absolute_deviation"
_REWARD_LIMIT = ".stages.rewards.limit.largest"


def fill_migrated(template: Tree, header: Table, tensors: Tensors, prefix: str) -> Tree:
    """As `fill_arrays`, from a file of any version."""
    if header["format_version"] == 1:
        tensors = _from_version_1(tensors, name_arrays(template, prefix))
    return fill_arrays(template, tensors, prefix)


def _from_version_1(tensors: Tensors, wanted: Tensors) -> Tensors:
    migrated = dict(tensors)
    for name, like in wanted.items():
        # A run with one agent had no group names.
        own = re.sub(r"^(\w+)\.all\.", r"\1.", name) if "episodes.returns" in tensors else name
        if found := _stored_as(own, migrated):
            array = migrated.pop(found)
            # Host envs' readings were kept as float32.
            is_widened = (array.dtype, like.dtype) == (np.float32, np.float64)
            migrated[name] = array.astype(np.float64) if is_widened else array
        elif found := _stored_as(re.sub(r"\.count$", ".bias", own), migrated):
            migrated[name] = _adam_steps(migrated.pop(found), like)
        elif _ZERO_IF_ABSENT.search(name):
            migrated[name] = np.zeros_like(like)
        elif ".average_critic." in name and (critic := own.replace(".average_critic.", ".critic.")) in tensors:
            migrated[name] = tensors[critic]
        elif name.endswith((*_RELEVANCE, ".adapted.actor_pace", ".reward_unit")):
            migrated[name] = np.ones_like(like)
        elif name.endswith(_ABSOLUTE) and (variance := own.replace(_ABSOLUTE, ".moments.variance")) in tensors:
            migrated[name] = np.sqrt(tensors[variance])
        elif (variance := own.replace(_REWARD_LIMIT, ".rewards.moments.variance")) in tensors:
            migrated[name] = np.full_like(like, np.sqrt(tensors[variance][0]))
    return migrated


def _stored_as(name: str, tensors: Tensors) -> str | None:
    candidates = name, *(name.replace(present, former) for present, former in _FORMER_NAMES)
    return next((candidate for candidate in candidates if candidate in tensors), None)


def _adam_steps(bias: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Version 1 kept Adam's β₁ᵗ and β₂ᵗ, perhaps for each parameter: first the actor's, and last the critic's."""
    steps = np.log(np.maximum(np.ravel(bias[1]), 1e-37)) / np.log(np.float32(0.999))
    return np.round([steps[0], steps[-1], 0][: like.size]).astype(like.dtype).reshape(like.shape)
