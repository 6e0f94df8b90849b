"""Mistakes in a user's algorithm or cell are refused by name, before any update."""

from dataclasses import dataclass

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import BOX, make_agent, make_rollout

from upswing.algorithms.registry import find_algorithm
from upswing.core.clock import Clock
from upswing.core.errors import SettingError
from upswing.extend import PPO, TRPO, VPG, Algorithm, FirstOrder, PenaltyPPO, Phase, critic_loss, setting
from upswing.learning.learner import STAGES, Learner, LearnerState
from upswing.training.config import resolve_config

AGENT = make_agent(BOX, PPO().critic_design)
ROLLOUT = make_rollout(AGENT)._replace(reward_scale=np.float32(1))


def learn(kind):
    """Start one update, which these tests expect to fail before it compiles."""
    algorithm = kind(num_envs=4, rollout_steps=8, returns="monte-carlo", focus=False).at(0)
    stages = {x.name: x.init(AGENT, 4, None) for x in STAGES if x.applies(algorithm)}
    state = LearnerState(AGENT, jax.eval_shape(algorithm.init, AGENT, ROLLOUT), stages)
    Learner(algorithm, None, state, Clock()).learn(algorithm, state, ROLLOUT, np.zeros(2, np.uint32))


def with_loss(parent, change):
    return type("Own", (parent,), {"loss": lambda self, agent, batch: change(critic_loss(agent, batch))})


def logging(metrics):
    members = {"init": lambda *_: (), "update": lambda self, agent, state, *_: (agent, state, metrics)}
    return type("Own", (Algorithm,), members)


def test_a_metric_cannot_take_a_column_of_the_run():
    names = ["step", "episode_return", "eval_return", "seconds", "learning_rate", "reward_scale", "info/cost"]
    with pytest.raises(SettingError, match=f"upswing logs {', '.join(names)} itself"):
        learn(logging(dict.fromkeys([*names, "mine"], 0.0)))


@pytest.mark.parametrize("parent", [PPO, TRPO])
def test_a_metric_cannot_take_the_name_of_a_diagnostic(parent):
    with pytest.raises(SettingError, match="upswing logs kl, entropy, gradient_steps itself"):
        learn(with_loss(parent, lambda loss: (loss, dict.fromkeys(["kl", "mine", "entropy", "gradient_steps"], loss))))


def test_a_metric_is_one_number():
    with pytest.raises(SettingError, match=r"'each' has the shape \(32,\).*batch.mean"):
        learn(logging({"each": jnp.zeros(32)}))


@pytest.mark.parametrize("parent", [PPO, VPG, TRPO])
def test_a_loss_gives_metrics_too(parent):
    with pytest.raises(SettingError, match=r"return loss, \{\}"):
        learn(with_loss(parent, lambda loss: loss))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"trains": "critic"}, r"trains=\('critic',\)"),
        ({"trains": ("value",)}, "trains names 'value'.*actor, critic, auxiliary"),
        ({"learning_rates": {"policy": 0.1}}, "learning_rates names 'policy'"),
        ({"rate_factors": lambda agent, batch: {"policy": 0.0}}, "rate_factors names 'policy'"),
    ],
)
def test_a_phase_names_real_parts(fields, words):
    with pytest.raises(SettingError, match=words):
        learn(type("Own", (PPO,), {"phases": lambda self: {"main": Phase(self.loss, **fields)}}))


def test_a_default_that_a_dataclass_would_ignore_is_refused():
    class Mixin:
        gamma: float = 0.5

    @dataclass(frozen=True)
    class Declared(PPO):
        gamma: float = 0.5

    bare = type("Own", (PPO,), {"gamma": 0.5})
    decorated = dataclass(frozen=True)(type("Own", (PPO,), {"gamma": 0.5}))
    for kind in (bare, decorated, type("Child", (bare,), {}), type("Own", (Mixin, PPO), {})):
        with pytest.raises(SettingError, match=r"would ignore \w+.gamma.*gamma: float"):
            find_algorithm(kind)
    with pytest.raises(SettingError, match=r"would ignore Own.pull"):
        find_algorithm(type("Own", (PPO,), {"pull": setting(0.1, "")}))
    assert resolve_config({"env": "Acrobot-v1", "algo": Declared, "preset": False}).algorithm.gamma == 0.5


@pytest.mark.parametrize("parent", [FirstOrder, VPG, PPO, PenaltyPPO, TRPO])
def test_a_hook_that_nothing_calls_is_refused(parent):
    hooks = ["stopping_rule", "learning_rates", "pauses", "critic_passes", "critic_loss"]
    for hook in hooks + ["phases", "adapt", "adaptive"] * (parent is TRPO):
        with pytest.raises(SettingError, match=f"not call Own.{hook}.*{'update' if parent is TRPO else 'phases'}"):
            resolve_config({"env": "Acrobot-v1", "algo": type("Own", (parent,), {"loss": None, hook: None})})


def test_an_algorithm_is_given_as_a_class():
    with pytest.raises(SettingError, match="the class PPO, and not an instance"):
        resolve_config({"env": "Acrobot-v1", "algo": PPO(gamma=0.5)})


def test_a_cells_state_is_one_vector():
    class Paired(eqx.Module):
        state_size = 2

        def __call__(self, x, state):
            return x, (state, state)

    with pytest.raises(SettingError, match=r"concatenate a tuple.*other than two arrays"):
        make_agent(BOX, PPO().critic_design, memory=lambda size, key: Paired())
