"""An evaluation's `info`, on every kind of env."""

import gymnasium
import numpy as np
import pytest
from fake_envs import Counter
from fake_jax_envs import JaxCounter, RandomGoal
from fake_teams import Relay
from gymnasium.vector import AutoresetMode

import upswing
from upswing.core.spaces import Layout
from upswing.networks.layers import Builder
from upswing.settings.run import NetworkSettings


def idle(observation):
    return [0.0]


@pytest.fixture(scope="module")
def policy():
    layouts = Layout.of(Counter.observation_space, "observation"), Layout.of(Counter.action_space, "action")
    return upswing.Policy.create(*layouts, Builder(NetworkSettings(hidden_sizes=(4,)), None))


@pytest.mark.parametrize(
    ("env", "settings"), [(Counter, {}), ("fake_envs:Counter", {"workers": 2}), (JaxCounter, {})], ids=str
)
def test_a_controller_gets_each_numeric_field(env, settings):
    result = upswing.evaluate(idle, env, 3, **settings)
    assert result.info == pytest.approx({"count": 2, "is_success": 1 / 3})
    assert (result.returns, result.terminated, result.episode_info["count"]) == ([6] * 3, 1, [2] * 3)


def test_a_compiled_evaluation_leaves_out_what_is_not_finite(policy):
    class Gappy(JaxCounter):
        def step(self, key, state, action):
            *rest, info = super().step(key, state, action)
            return *rest, info | {"inverse": 1 / state, "never": np.nan}

    result = upswing.evaluate(policy, Gappy, 3)
    assert result.info == pytest.approx({"count": 2, "inverse": 0.75, "is_success": 1 / 3})
    assert result.info_steps["inverse"] == [2] * 3


def test_a_jax_env_plays_the_same_episodes_compiled_and_stepped(policy):
    compiled, stepped = (upswing.evaluate(player, RandomGoal, 12).returns for player in (policy, "random"))
    assert compiled == stepped and len(set(compiled)) == 12


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_counts_steps_and_not_episodes(mode):
    env = gymnasium.vector.SyncVectorEnv([lambda: Counter(1), lambda: Counter(4)], autoreset_mode=mode)
    result = upswing.evaluate(idle, env, 2)
    assert result.info == pytest.approx({"count": 11 / 5, "is_success": 2 / 5})
    assert result.episode_info["count"] == [1, 2.5]


def test_several_agents_are_averaged_at_each_step():
    class Telling(Relay):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"pay": self.pay[agent]} for agent in actions}

    assert upswing.evaluate("random", Telling, 2).info == pytest.approx({"pay": (1.5 + 1.5 + 2 + 6 + 6) / 5})
