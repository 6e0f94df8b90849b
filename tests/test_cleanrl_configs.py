"""The two example configs have the numbers of CleanRL's ppo.py and ppo_continuous_action.py."""

from typing import NamedTuple

import pytest
from small_runs import ROOT

import upswing
from upswing.training.config import resolve_config


class Script(NamedTuple):
    """The defaults in which the two scripts differ, under CleanRL's names."""

    env_id: str
    total_timesteps: int
    learning_rate: float
    num_envs: int
    num_steps: int
    num_minibatches: int
    update_epochs: int
    ent_coef: float
    continuous: bool


SCRIPTS = {
    "cleanrl_ppo.toml": Script("CartPole-v1", 500_000, 2.5e-4, 4, 128, 4, 4, 0.01, False),
    "cleanrl_ppo_continuous.toml": Script("HalfCheetah-v4", 1_000_000, 3e-4, 1, 2048, 32, 10, 0.0, True),
}
VF_COEF = 0.5


@pytest.mark.parametrize(("name", "script"), SCRIPTS.items(), ids=SCRIPTS)
def test_a_config_has_cleanrls_numbers(name, script):
    batch_size = script.num_envs * script.num_steps
    expected = {
        "env": script.env_id,
        "algo": "ppo",
        "preset": False,
        "steps": script.total_timesteps // batch_size * batch_size,
        "num_envs": script.num_envs,
        "rollout_steps": script.num_steps,
        "minibatch_size": batch_size // script.num_minibatches,
        "epochs": script.update_epochs,
        "learning_rate": f"linear:{script.learning_rate}:0.0",
        "entropy_weight": script.ent_coef,
        "value_weight": VF_COEF * 0.5,  # CleanRL's value loss is half the squared error.
        "gamma": 0.99,
        "gae_lambda": 0.95,
        "clip_range": 0.2,
        "max_grad_norm": 0.5,
        "adam_epsilon": 1e-5,
        "hidden_sizes": [64, 64],
        "activation": "tanh",
        "shared_trunk": False,
        "normalise_advantages": True,
        "normalise_observations": script.continuous,
        "scale_rewards": script.continuous,
        "focus": False,
        "weigh_features": False,
        "kl_limit": "none",
        "deliver": "last",
    }
    if script.continuous:
        expected |= {"distribution": "gaussian", "initial_std": 1.0, "learn_std": True, "rescale_actions": False}
    stored = resolve_config({}, ROOT / "examples" / name).stored()
    assert {setting: stored[setting] for setting in expected} == expected
    minibatches = stored["num_envs"] * stored["rollout_steps"] / stored["minibatch_size"]
    assert stored["epochs"] * minibatches == script.update_epochs * script.num_minibatches


def test_a_run_takes_cleanrls_gradient_steps_and_learning_rates():
    script, updates = SCRIPTS["cleanrl_ppo.toml"], 2
    steps = updates * script.num_envs * script.num_steps
    run = upswing.train(config=ROOT / "examples" / "cleanrl_ppo.toml", steps=steps, score_episodes=0)
    assert list(run.metrics["gradient_steps"]) == updates * [script.update_epochs * script.num_minibatches]
    assert run.metrics["learning_rate"] == pytest.approx([script.learning_rate, script.learning_rate / 2])
