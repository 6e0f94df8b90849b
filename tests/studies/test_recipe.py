import hashlib

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec
from small_studies import FIXTURES

from upswing.storage.config_file import write_config
from upswing.storage.study_folder import StudyEntry
from upswing.studies.recipe import Recipe
from upswing.training.config import resolve_config


def recipe(env="Pendulum-v1", **settings):
    return Recipe.checked(resolve_config({"env": env, **settings}), ())


def as_released(settings):
    return {name: value for name, value in settings.items() if name != "deliver"} | {
        "eval_max_steps": 10_000,
        "initial_std": 0.6,
    }


@pytest.mark.parametrize("start", [{}, {"warm_start": FIXTURES / "v1"}])
@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({}, []),
        ({"deliver": "last", "eval_max_steps": 10_000}, []),
        ({"deliver": "best"}, ["deliver"]),
        ({"eval_max_steps": 500, "initial_std": 0.1}, ["eval_max_steps", "initial_std"]),
    ],
)
def test_a_released_cell_changes_only_if_the_user_changes_it(start, given, changed, tmp_path):
    first = recipe(preset=False, **start)
    assert recipe(preset=False, **start, **given).differences(as_released(first.identity)) == changed
    group = StudyEntry("Pendulum-v1", "a", "e/a", first.identity)
    write_config(group.run(tmp_path, 0) / "config.toml", as_released(first.config.stored()))
    assert group.altered(tmp_path, 0) == []


def test_leaving_out_a_cap_that_was_given_is_a_change():
    assert recipe().differences(recipe(eval_max_steps=10_000).identity) == ["eval_max_steps"]


SCRIPT = """
import numpy as np
from fake_envs import Box, Counter

GAIN, TABLE, UNREAD = 2, {"rates": np.arange(3.0), "modes": {"on", "off"}}, 0

def cost(count):
    return count * 3

class Plant(Counter):
    _horizon, action_space = 5, Box(-1, 1)

    @property
    def pay(self):
        return [GAIN * cost(rate) for rate in TABLE["rates"]]

def make():
    return Plant()
"""


def from_script(text, name):
    names = {"__name__": "__main__"}
    exec(text, names)
    return recipe(names[name])


@pytest.mark.parametrize("name", ["Plant", "make"])
@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("= 2,", "= 4,", True),
        ("arange(3.0)", "arange(1.0, 4)", True),
        ("count * 3", "count * 4", True),
        ("= 5,", "= 6,", True),
        ("Box(-1, 1)", "Box(-1, 2)", True),
        ("def make", "str(Plant.action_space), Plant.action_space.sample()\ndef make", False),
        ("}, 0", "}, 1", False),
        ("def cost", "# Moved down a line.\ndef cost", False),
    ],
)
def test_a_cell_depends_on_all_that_a_scripts_env_reads(name, old, new, changed):
    earlier = from_script(SCRIPT, name).identity
    assert from_script(SCRIPT.replace(old, new), name).differences(earlier) == ["objects"] * changed


def test_a_cell_depends_on_what_its_id_was_registered_with(monkeypatch):
    def registered(pay):
        monkeypatch.setitem(gymnasium.registry, "Mine-v0", EnvSpec("Mine-v0", "fake_envs:Counter", kwargs={"pay": pay}))
        return recipe("Mine-v0")

    earlier = registered(1).identity
    assert (registered(1).differences(earlier), registered(2).differences(earlier)) == ([], ["objects"])


def test_a_released_cell_of_a_scripts_class_is_still_known():
    now = from_script(SCRIPT, "Plant")
    # 0.1 hashed the files, and then the text of the methods and the public attributes.
    described = b"[[], [('action_space', Box(-1.0, 1.0, (1,), float32)), ('pay', %r)]]" % now.config.env.pay
    code = hashlib.sha256(now.files.digests + described).hexdigest()[:16]
    released = {name: value for name, value in as_released(now.identity).items() if name != "objects"}
    assert now.differences(released | {"code": code}) == []
    assert now.differences(released | {"code": "another"}) == ["code"]
