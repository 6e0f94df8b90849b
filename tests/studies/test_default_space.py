from dataclasses import dataclass
from typing import Literal

import pytest
from small_runs import ROOT

from upswing.algorithms.ppo import PPO
from upswing.algorithms.registry import ALGORITHMS
from upswing.extend import setting
from upswing.settings.schedule import Schedule
from upswing.studies.default_space import default_space
from upswing.training.config import resolve_config


def space_of(env="Pendulum-v1", **settings):
    return default_space(resolve_config({"env": env, **settings}))


def test_a_users_own_settings_are_searched_around_their_defaults():
    space, left = space_of(algo=f"{ROOT / 'examples' / 'custom_algorithm.py'}:WeightedImitation", max_weight=5)
    assert space["temperature"] == {"low": 0.1, "high": 10, "log": True, "anneal": False}
    assert "max_weight" not in space and "learning_rate" in space
    assert list(left) == ["entropy_weight"]


def test_a_subclass_keeps_its_parents_space_and_each_kind_of_setting_has_a_range():
    @dataclass(frozen=True)
    class Mine(PPO):
        decay: float = setting(0.9, "", at_least=0, at_most=1)
        max_kl: float = setting(2.0, "", above=1)
        bonus: float = setting(Schedule("linear:1:0"), "", at_least=0)
        heads: int = setting(4, "", at_most=6)
        twice: bool = setting(True, "")
        form: Literal["a", "b"] = setting("b", "")
        offset: float = setting(0.0, "")
        name: str = setting("mine", "")

    space, left = space_of(algo=Mine)
    ranges = {name: (space[name]["low"], space[name]["high"]) for name in ("decay", "max_kl", "bonus")}
    assert ranges == {"decay": (0, 1), "max_kl": (1.1, 20), "bonus": (0.1, 10)} and space["bonus"]["anneal"]
    assert [space[name] for name in ("heads", "twice", "form")] == [[2, 4], [False, True], ["a", "b"]]
    assert {"clip_range", "entropy_weight", "initial_std"} <= space.keys() and list(left) == ["offset", "name"]


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({}, []),
        ({"env": "CartPole-v1"}, ["initial_std"]),
        ({"distribution": "beta"}, ["initial_std"]),
        ({"returns": "monte-carlo", "surrogate": "kl-fixed"}, ["gae_lambda", "clip_range"]),
        *(({"algo": algo}, []) for algo in ("vpg", "trpo", "ppo", "penalty-ppo-replay")),
    ],
)
def test_what_cannot_matter_is_left_out_and_named(settings, idle):
    space, left = space_of(**settings)
    assert list(left) == idle and not space.keys() & left.keys()


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_subclass_of_any_built_in_has_its_parents_space_and_its_own_settings(algo):
    @dataclass(frozen=True)
    class Mine(ALGORITHMS[algo]):
        extra_weight: float = setting(0.5, "", above=0)

    space, left = space_of(algo=Mine, preset=False)
    assert space.pop("extra_weight")["high"] == 5 and "entropy_weight" in space
    assert (space, left) == space_of(algo=algo, preset=False)
