"""Numbers as people type them, in flags, config files and study files."""

import math

import pytest

from upswing.core.errors import SettingError
from upswing.storage.config_file import write_config
from upswing.studies.definition import read_study
from upswing.training.config import resolve_config

ENV = {"env": "Pendulum-v1"}


@pytest.mark.parametrize("text", ["100.000", "100,000", "100 000", "100'000", "1.000.000", "1.500"])
def test_a_thousands_separator_is_named_wherever_it_is_typed(text, tmp_path):
    file = tmp_path / "file.toml"
    with pytest.raises(SettingError, match="thousands separator") as flag:
        resolve_config(ENV | {"steps": text})
    file.write_text(f"steps = {text}\n")
    with pytest.raises(SettingError, match="thousands separator") as config:
        resolve_config(ENV, file)
    file.write_text(f"envs = ['Pendulum-v1']\n[per_env.Pendulum-v1]\nsteps = {text}\n")
    with pytest.raises(SettingError, match="thousands separator") as study:
        read_study(file, {})
    assert all(text in str(error.value) for error in (flag, config, study))


@pytest.mark.parametrize("values", [{"hidden_sizes": ["1,024"]}, {"env_kwargs": ["mass=1,000"]}, {"gamma": "0,9"}])
def test_a_comma_in_a_number_never_makes_a_list(values):
    with pytest.raises(SettingError, match=r"thousands separator|no comma"):
        resolve_config(ENV | values)


def test_numbers_that_only_look_grouped_are_read_as_they_are(tmp_path):
    file = tmp_path / "file.toml"
    file.write_text("steps = 100.0\ngamma = 1.000\nhidden_sizes = '64,128'\nenv_kwargs = { g = [9.810] }")
    values = resolve_config(ENV, file).values()
    found = [values["steps"], values["gamma"], values["hidden_sizes"], values["env_kwargs"]["g"][0]]
    assert found == [100, 1, (64, 128), 9.81] and list(map(type, found)) == [int, float, tuple, float]


@pytest.mark.parametrize(
    "given",
    [
        {"a": math.nan, "b": (-math.inf, math.inf), "c": None, "d": "nan"},
        ["a=NaN", "b=(-inf, Infinity)", "c=None", "d='nan'"],
    ],
)
def test_an_envs_arguments_may_be_nan_or_infinite(given, tmp_path):
    config = resolve_config(ENV | {"env_kwargs": given})
    write_config(tmp_path / "config.toml", config.stored())
    again = resolve_config({}, tmp_path / "config.toml")
    assert repr(again.env_settings.env_kwargs) == "{'a': nan, 'b': (-inf, inf), 'c': None, 'd': 'nan'}"
    assert again.stored() == config.stored() and not config.placeholders()
