"""Other libraries' names for settings get the right hint. As a script, this rewrites their tables in the docs."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

import upswing
from upswing.cli import main as cli
from upswing.cli.flags import setting_groups
from upswing.core.errors import SettingError
from upswing.extend import PPO, setting
from upswing.settings.familiar import TABLE, counterparts
from upswing.studies.definition import read_study
from upswing.training.config import resolve_config

PAGE, MARK = Path(__file__).parents[2] / "docs" / "from-sb3-and-cleanrl.md", "<!-- generated -->\n"
OURS = {one.name for _, settings in setting_groups() for one in settings}
# The parameters of Stable-Baselines3 2.9.2's PPO, learn and ActorCriticPolicy, and of ppo_continuous_action.py.
THEIRS = """
policy learning_rate n_steps batch_size n_epochs gamma gae_lambda clip_range clip_range_vf normalize_advantage ent_coef
vf_coef max_grad_norm use_sde sde_sample_freq rollout_buffer_class rollout_buffer_kwargs target_kl stats_window_size
tensorboard_log policy_kwargs verbose seed device total_timesteps log_interval tb_log_name reset_num_timesteps
progress_bar net_arch activation_fn ortho_init log_std_init full_std use_expln squash_output features_extractor_class
features_extractor_kwargs share_features_extractor normalize_images optimizer_class optimizer_kwargs
exp_name torch_deterministic cuda track wandb_project_name wandb_entity capture_video save_model upload_model hf_entity
env_id num_envs num_steps anneal_lr num_minibatches update_epochs norm_adv clip_coef clip_vloss minibatch_size
num_iterations
"""


def page():
    lines = []
    for title, rows in tomllib.loads(TABLE.read_text(encoding="utf-8")).items():
        lines += ["", f"### {title}", "", "| theirs | ours | notes |", "| --- | --- | --- |"]
        for names, row in rows.items():
            note = re.sub(r"--\w+|\b[a-z]+(_[a-z]+)+\b|\b[a-z]+:[\w:-]+", r"`\g<0>`", row.get("note", ""))
            ours = f"`{row['ours']}`" if "ours" in row else ""
            lines.append(f"| `{'`, `'.join(names.split())}` | {ours} | {note} |")
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == page()


def test_each_of_their_names_is_ours_or_has_a_hint_at_a_real_setting():
    assert set(THEIRS.split()) <= OURS | counterparts().keys()
    assert not OURS & counterparts().keys()
    assert {one.ours for one in counterparts().values()} <= OURS | {None, "env", "algo", "out"}
    for name, (ours, note) in counterparts().items():
        with pytest.raises(SettingError, match=f"no setting '{name}'") as error:
            upswing.train("Pendulum-v1", "ppo", **{name: 1})
        assert note in str(error.value)
        assert re.findall(r"Did you mean '(\w+)'", str(error.value)) == [ours] * bool(ours)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("train Pendulum-v1 --n-steps 128 --clip-vloss", "mean 'rollout_steps'.*\n.*does not clip the value loss"),
        ("train Pendulum-v1 --log_std_init -1", r"'initial_std'\? It is exp\(log_std_init\)"),
        ("train Pendulum-v1 --net-arch 64 64", "mean 'hidden_sizes'"),
        ("train Pendulum-v1 --no-anneal-lr", "mean 'learning_rate'"),
        ("train Pendulum-v1 --vf-coef 0.5", "half of CleanRL's.*only of ppo"),
        ("train Pendulum-v1 --algo trpo --target-kl 0.01", "mean 'max_kl'"),
        ("train Pendulum-v1 --algo SAC", "closest is penalty-ppo-replay"),
        ("train Pendulum-v1 --algo zero", "That is a controller"),
        ("train --env-id Pendulum-v1", "mean 'env'"),
        ("train --cuda Pendulum-v1", "mean 'device'"),
        ("train MlpPolicy", "Leave MlpPolicy out"),
        ("train --config theirs.toml", "beside the others.*\n.*mean 'hidden_sizes'"),
        ("study surrogates --out unused --n-envs 4", "mean 'num_envs'"),
        ("evaluate run --n-eval-episodes 5", "evaluate has episodes"),
    ],
)
def test_flags_and_files_get_the_hints(line, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("theirs.toml").write_text('env = "Pendulum-v1"\n[policy_kwargs]\nnet_arch = [64, 64]\n')
    assert cli.run(shlex.split(line)) == 2
    assert re.search(words, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("table", "ours"),
    [
        ({"total_timesteps": 100}, "steps"),
        ({"grid": {"ent_coef": [0, 0.1]}}, "entropy_weight"),
        ({"variants": {"wide": {"policy_kwargs": {"net_arch": [256]}}}}, "hidden_sizes"),
        ({"per_env": {"Pendulum-v1": {"n_epochs": 4}}}, "epochs"),
    ],
)
def test_a_study_gets_the_hints(table, ours):
    with pytest.raises(SettingError, match=f"Did you mean '{ours}'"):
        read_study({"envs": ["Pendulum-v1"]} | table, {})


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"device": "cuda:0"}, "mean 'gpu'"),
        ({"learning_rate": lambda remaining: 3e-4 * remaining}, "a schedule such as"),
        ({"callback": [print, print]}, "one callback"),
        ({"callback": type("Theirs", (), {"_on_step": print})()}, "function of one upswing.Update"),
    ],
)
def test_their_values_for_our_names_get_hints(given, words):
    with pytest.raises(SettingError, match=words):
        resolve_config({"env": "Pendulum-v1"} | given)


def test_a_users_algorithm_may_have_such_a_name():
    @dataclass(frozen=True)
    class Mine(PPO):
        tau: float = setting(0.1, "A rate.")

    assert resolve_config({"env": "Pendulum-v1", "algo": Mine, "tau": 0.5}).algorithm.tau == 0.5


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
