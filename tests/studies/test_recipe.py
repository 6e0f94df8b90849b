import pytest
from small_studies import FIXTURES

from upswing.storage.config_file import write_config
from upswing.storage.study_folder import Group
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
    group = Group("Pendulum-v1", "a", "e/a", first.identity)
    write_config(group.run(tmp_path, 0) / "config.toml", as_released(first.config.stored()))
    assert group.altered(tmp_path, 0) == []


def test_leaving_out_a_cap_that_was_given_is_a_change():
    assert recipe().differences(recipe(eval_max_steps=10_000).identity) == ["eval_max_steps"]
