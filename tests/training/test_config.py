import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import upswing
from upswing.core.errors import SettingError
from upswing.settings.presets import preset_for
from upswing.storage.config_file import write_config
from upswing.training.config import resolve_config


def resolved(file=None, **values):
    return resolve_config({"env": "Pendulum-v1", **values}, file).stored()


def test_flags_win_over_the_file_over_the_preset_over_the_defaults(tmp_path):
    file = tmp_path / "settings.toml"
    file.write_text("gamma = 0.7\nepochs = 3\n")
    preset = preset_for("Pendulum-v1", "penalty-ppo")["gamma"]
    assert preset != 0.99
    assert resolved(file, gamma=0.5)["gamma"] == 0.5
    assert resolved(file, gamma=0.5)["epochs"] == 3
    assert resolved(file)["gamma"] == 0.7
    assert resolved()["gamma"] == preset
    assert resolved(preset=False)["gamma"] == 0.99


def test_the_atari_preset_is_table_5_of_the_ppo_paper():
    stored = resolved(env="ALE/Pong-v5", algo="ppo")
    paper = {"rollout_steps": 128, "epochs": 3, "minibatch_size": 32 * 8, "gamma": 0.99, "gae_lambda": 0.95}
    paper |= {"num_envs": 8, "value_weight": 1.0, "entropy_weight": 0.01}
    assert {name: stored[name] for name in paper} == paper


@pytest.mark.parametrize("steps", ["1e6", "1_000_000", "1000000", "1E6", 1e6, np.int64(10**6)])
def test_a_million_however_it_is_written(steps):
    assert resolved(steps=steps)["steps"] == 1_000_000


@pytest.mark.parametrize("sizes", ["32,16", ["32", "16"], ["32,", "16"], (32, 16), [32, 16.0], np.array([32, 16])])
def test_hidden_sizes_however_they_are_written(sizes):
    assert resolved(hidden_sizes=sizes)["hidden_sizes"] == [32, 16]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"gae_lamda": 0.9}, "no setting 'gae_lamda'. Did you mean 'gae_lambda'"),
        ({"ent_coef": 0.1}, "Did you mean 'entropy_weight'"),
        ({"algo": "penaltyppo"}, "Did you mean 'penalty-ppo'"),
        ({"surrogate": "clipped"}, "Did you mean 'clip'"),
        ({"penalty_rule": "loses"}, "Did you mean 'losses'"),
        ({"gamma": 1.5}, "gamma cannot be 1.5: it must be at least 0 and at most 1"),
        ({"gamma": "linear:0.9:2"}, "at most 1"),
        ({"gamma": float("nan")}, "finite"),
        ({"learning_rate": "lineal:1:0"}, "Did you mean 'linear'"),
        ({"steps": 0}, "at least 1"),
        ({"steps": 1.5}, "integer"),
        ({"steps": True}, "number"),
        (
            {"algo": "trpo", "clip_range": 0.1},
            "clip_range is a setting of ppo, penalty-ppo, penalty-ppo-replay, not of trpo",
        ),
        ({"min_penalty_weight": 2, "max_penalty_weight": 1}, "at most max_penalty_weight"),
        ({"surrogate": lambda ratio, advantages: ratio}, "Did you mean 'advantage'"),
        ({"algo": "missing.py:Mine"}, "no file"),
    ],
)
def test_a_mistake_is_named(values, message):
    with pytest.raises(SettingError, match=message):
        resolved(**values)


@pytest.mark.parametrize(
    ("env", "nearest"), [("Pendulum-v0", "Pendulum-v1"), ("cartpole", "CartPole-v1"), ("Acrobat-v1", "Acrobot-v1")]
)
def test_an_unknown_env_is_named_and_nothing_is_written(env, nearest, tmp_path):
    with pytest.raises(upswing.UpswingError, match=f"Did you mean '{nearest}'"):
        upswing.train(env, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("values", "cause"),
    [({"num_envs": 10**6, "rollout_steps": 10**6}, "num_envs"), ({"hidden_sizes": (10**6, 10**6)}, "hidden_sizes")],
)
def test_a_run_too_large_for_memory_is_refused_with_the_estimate(values, cause):
    with pytest.raises(SettingError, match=rf"needs about [\d,.]+ GB .* Lower {cause}"):
        upswing.train("Pendulum-v1", **values)


CLEAN = '# réglages\nalgo = "ppo"\nsteps = 1e6\ngae_lambda = 0.9\nhidden_sizes = [32, 32]\n'


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("1e6", "1_000_000").replace("gae_lambda", "gae-lambda").rstrip().encode(),
    ],
)
def test_a_config_as_editors_save_it(content, tmp_path):
    file = tmp_path / "mes réglages 設定.toml"
    file.write_bytes(content)
    assert resolved(file) == resolved(algo="ppo", steps=10**6, gae_lambda=0.9, hidden_sizes=(32, 32))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"gamma = 0,9", "line 1"),
        (b"[ppo]\ngamma = 0.9", "top level"),
        (b"gae_lambda = 0.9\ngae-lambda = 0.8", "twice"),
        (b"format_version = 2", "Upgrade upswing"),
    ],
)
def test_a_config_that_cannot_be_read_names_the_cause(content, message, tmp_path):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(upswing.UpswingError, match=message):
        resolved(tmp_path / "bad.toml")


def test_a_file_in_a_config_is_found_beside_it(tmp_path):
    (tmp_path / "sim.py").touch()
    (tmp_path / "settings.toml").write_text('env = "sim.py:Sim"')
    assert resolve_config({}, tmp_path / "settings.toml").env == f"{tmp_path / 'sim.py'}:Sim"


literals = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**40), 2**40)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    env_kwargs=st.dictionaries(st.sampled_from(["g", "name", "größe"]), literals),
    gamma=st.floats(0, 1) | st.just("cosine:0.9:0.99"),
    max_grad_norm=st.none() | st.floats(1e-3, 1e3),
)
def test_stored_settings_read_back_the_same(tmp_path_factory, **values):
    file = tmp_path_factory.getbasetemp() / "round-trip.toml"
    config = resolve_config({"env": "Pendulum-v1", **values})
    write_config(file, config.stored())
    again = resolve_config({}, file)
    assert again.stored() == config.stored()
    assert again.env_settings.env_kwargs == values["env_kwargs"]
