"""Bringing the arrays of a policy or a checkpoint from format version 1 to the present one."""

import re
from typing import Any, TypeVar

import numpy as np

from upswing.storage.tensors import Tensors, fill_arrays, name_arrays

Tree = TypeVar("Tree")

# With these at 0 an encoder subtracts no origin and clips at ±10, as it did in version 1.
_ZERO_IF_ABSENT = re.compile(r"\.(encoder|privileged)\.(origins\.|tail$|outliers\.)|\.reward_limit\.open_window$")
_REWARD_LIMIT = "reward_limit.largest"


def fill_migrated(template: Tree, header: dict[str, Any], tensors: Tensors, prefix: str) -> Tree:
    """As `fill_arrays`, from a file of any version."""
    if header["format_version"] == 1:
        tensors = _from_version_1(tensors, name_arrays(template, prefix))
    return fill_arrays(template, tensors, prefix)


def _from_version_1(tensors: Tensors, wanted: Tensors) -> Tensors:
    migrated = dict(tensors)
    for name, like in wanted.items():
        if name in tensors:
            # Host envs' readings were kept as float32.
            if (tensors[name].dtype, like.dtype) == (np.float32, np.float64):
                migrated[name] = tensors[name].astype(np.float64)
        elif _ZERO_IF_ABSENT.search(name):
            migrated[name] = np.zeros_like(like)
        elif (variance := name.replace(_REWARD_LIMIT, "rewards.moments.variance")) in tensors:
            migrated[name] = np.full_like(like, np.sqrt(tensors[variance][0]))
    return migrated
