"""The names of stored arrays are declared, and do not follow the attributes."""

from typing import NamedTuple

import jax
import numpy as np
import pytest
from fake_teams import Auction

import upswing
from upswing.core.stored import STORED_NAMES, stored
from upswing.storage import checkpoint
from upswing.storage.tensors import fill_arrays, name_arrays


@stored("bias", kernel="weight")
class Renamed(NamedTuple):
    kernel: object
    bias: object
    later: object = None


def test_an_attribute_is_stored_under_its_declared_name():
    tensors = name_arrays({"a": [Renamed(np.ones(2), np.zeros(1))]}, "x")
    assert {name: array.size for name, array in tensors.items()} == {"x.a.0.weight": 2, "x.a.0.bias": 1}
    assert fill_arrays(Renamed(np.zeros(2), np.ones(1)), tensors, "x.a.0").kernel.tolist() == [1, 1]
    with pytest.raises(KeyError, match="later"):
        name_arrays(Renamed(*np.ones((3, 1))), "x")


def test_every_class_of_ours_in_a_checkpoint_declares_its_names(tmp_path, monkeypatch):
    found = set()

    def note(node):
        found.add(type(node))
        return False

    def name(tree, prefix):
        jax.tree.leaves(tree, is_leaf=note)
        return name_arrays(tree, prefix)

    monkeypatch.setattr(checkpoint, "name_arrays", name)
    small = {"num_envs": 2, "rollout_steps": 4, "update_ratio": 2, "buffer_size": 8, "hidden_sizes": (2,), "workers": 0}
    quiet = {"progress": False, "report": False, "eval_every": 0, "score_episodes": 0}
    features = {"self_play": True, "memory": "lstm", "novelty_weight": 1.0}
    upswing.train(Auction, "penalty-ppo-replay", 8, out=tmp_path, **small | quiet | features)
    ours = {kind for kind in found if kind.__module__.startswith("upswing.")}
    assert len(ours) > 20 and ours <= STORED_NAMES.keys()
