"""`improve`: a bounded correction that starts at the controller, and is delivered only if it does no harm."""

import json

import equinox as eqx
import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces

import upswing
from upswing.algorithms.parts.batch import make_batch
from upswing.algorithms.ppo import PPO
from upswing.collect.controlling import ControllerPlayer
from upswing.core.controllers import Controller, ControllerCopies
from upswing.core.evaluation import Evaluation
from upswing.core.rollout import Rollout
from upswing.core.spaces import Layout
from upswing.envs.contract import Transition
from upswing.envs.spec import AgentSpec
from upswing.learning.learner import LearnerState
from upswing.maths.statistics import Moments
from upswing.networks.layers import Builder
from upswing.networks.policy import Policy
from upswing.settings.run import NetworkSettings, RunSettings
from upswing.training.gentle_start import noisiest_affordable
from upswing.training.improve import ControllerTrial

READING = Layout.of(spaces.Box(-9, 9, (1,)), "observation")
VALVE = Layout.of(spaces.Box(100, 140, (1,)), "action")
MIXED = spaces.Dict({"valve": spaces.Box(100, 140, (2,)), "gear": spaces.Discrete(4, start=-1)})
SMALL = {"hidden_sizes": (16,), "num_envs": 4, "rollout_steps": 32, "eval_every": 0, "progress": False, "report": False}


class Offset(gymnasium.Env):
    """The best valve setting is 120 + 10·reading, and a step costs 1 and the squared miss."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Box(100, 140, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self._draw(), {}

    def step(self, action):
        self.time, miss = self.time + 1, float(action[0] - 120 - 10 * self.reading[0])
        return self._draw(), -1 - miss**2, False, self.time == 5, {"miss": miss}

    def _draw(self):
        self.reading = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.reading

    def upswing_get_state(self):
        return self.time, self.reading

    def upswing_set_state(self, state):
        self.time, self.reading = state


def perfect(reading):
    return 120 + 10 * reading


def biased(reading):
    return perfect(reading) - 4


class Integrator:
    total = 0.0

    def act(self, reading):
        self.total += float(reading[0])
        return 120 + self.total


def mixed(reading):
    return {"valve": [101.25 + reading[0], 133], "gear": int(reading[0] > 0) - 1}


def untrained(controller, actions, **settings):
    builder = Builder(NetworkSettings(improve=controller, hidden_sizes=(4,), **settings), np.random.default_rng(0))
    return Policy.create(READING, actions, builder)


def test_it_starts_exactly_at_the_controller_and_strays_by_its_noise():
    policy = untrained(mixed, Layout.of(MIXED, "action"), frame_stack=2)
    actor = eqx.tree_at(lambda own: own.correction.noise, policy, np.float32(0.1)).stateful()
    for reading in np.float32([[0.5], [-0.7]]):
        action, wanted = actor.act(reading), mixed(reading)
        assert (action["valve"].tolist(), action["gear"]) == (np.float32(wanted["valve"]).tolist(), wanted["gear"])
    actor.reset()
    drawn = actor.act(np.ones((2000, 1)), sample=True, seed=0)
    assert drawn["valve"][:, 1].std() == pytest.approx(0.1 * 20, rel=0.06)
    assert (drawn["gear"] != 0).mean() == pytest.approx(0.1, abs=0.025)


def test_no_weights_take_the_action_further_than_max_correction():
    policy, rng = untrained(perfect, VALVE, max_correction=0.1, normalise_observations=False), np.random.default_rng(1)
    wild = jax.tree.map(lambda x: 3 * rng.normal(size=x.shape).astype(np.float32), policy.actor)
    readings = rng.uniform(-2, 2, (200, 1)).astype(np.float32)
    actions = eqx.tree_at(lambda own: own.actor, policy, wild).stateful().act(readings, sample=True, seed=0)
    assert np.abs(actions - perfect(readings)).max() == pytest.approx(4, abs=1e-4)
    assert actions.min() >= 100 and actions.max() <= 140


def test_a_choice_is_overruled_only_among_readings_like_those_of_training():
    policy = untrained(lambda reading: 0, Layout.of(spaces.Discrete(2), "action"))
    seen = Moments(np.float32(100), np.float32([1]), np.float32([4]))
    policy = eqx.tree_at(lambda x: (x.encoder.moments, x.actor.output.bias), policy, (seen, np.float32([0, 50])))
    # A gain of a half must not widen the range.
    policy = eqx.tree_at(lambda x: x.encoder.absolute_deviation, policy, np.float32([0.7]))
    assert policy.stateful().act([[-19.5], [-18.5], [20.5], [21.5]]).tolist() == [0, 1, 1, 0]


def closure():
    total = 0.0

    def integrate(reading):
        nonlocal total
        total += reading[0]
        return 120 + total

    return integrate


LOOP = Integrator()


def with_global(reading):
    return LOOP.act(reading)


@pytest.mark.parametrize("code", [Integrator, Integrator(), closure(), with_global])
def test_each_lane_has_its_own_state_which_no_episode_inherits(code):
    copies, readings = ControllerCopies(Controller(code), READING, VALVE, 2), {"observation": np.float32([[1], [2]])}
    copies.act(readings, range(2))
    copies.restart([1])
    assert copies.act(readings, range(2))["action"].tolist() == [[122], [122]]


def test_a_truncated_episode_gets_its_controllers_last_action_and_the_next_a_new_controller():
    player, no = ControllerPlayer(Controller(Integrator), AgentSpec(READING, VALVE, READING)), np.zeros(2, bool)
    player.advise_first({"observation": np.float32([[1], [1]])})
    following, final = ({"observation": np.float32(x)} for x in ([[5], [2]], [[3], [2]]))
    advised = player.advise(Transition(following, final, np.zeros(2), no, np.array([True, False]), ~no))
    assert advised.final_observation["controller_action"].tolist() == [[124], [123]]
    assert advised.observation["controller_action"].tolist() == [[125], [123]]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda reading: np.nan, "gave nan for 'action'"),
        (lambda reading: [1, 2], r"gave \[1, 2\], but the env takes"),
        (lambda reading: None, "gave None"),
        (lambda reading: reading["level"], "failed with IndexError"),
        (Offset, "Offset is not a controller"),
    ],
)
def test_a_bad_controller_is_named(code, message):
    with pytest.raises(upswing.UpswingError, match=message):
        ControllerCopies(Controller(code), READING, VALVE, 1).act({"observation": np.zeros((1, 1))}, [0])


def evaluation(returns):
    return Evaluation(list(returns), [10] * len(returns), 0)


def test_the_noise_is_the_most_that_costs_under_fifteen_percent():
    assert noisiest_affordable([1, 2, 3, 4, 8], lambda noise, sample: evaluation([-100 - sample * noise**2])) == 3


@pytest.mark.parametrize(
    ("gains", "objection"),
    [([1, 2], None), ([-1, 0.5], "against the controller's"), ([-300, 301], "does not rule out that it is worse")],
)
def test_a_policy_replaces_the_controller_only_if_a_loss_is_ruled_out(gains, objection):
    trial = ControllerTrial(lambda gain, count: evaluation(np.resize(gain, count) - 100), [0], RunSettings())
    found = trial.objection(gains)
    assert found is None if objection is None else objection in found


@pytest.mark.parametrize("algo", ["vpg", "trpo", "ppo", "penalty-ppo", "penalty-ppo-replay"])
def test_every_algorithm_removes_most_of_a_controllers_bias(algo):
    own = {"update_ratio": 16, "critic_sizes": (16,), "learning_rate": 3e-3} if "replay" in algo else {}
    result = upswing.train(Offset, algo, 8000, improve=biased, score_episodes=10, **SMALL, **own).evaluation
    assert result.against.mean_return == pytest.approx(5 * (-1 - 4**2))
    assert result.mean_return > 5 * (-1 - 2**2)


def test_a_controller_that_cannot_be_beaten_is_delivered_as_it_is(tmp_path):
    upswing.train(Offset, "ppo", 256, out=tmp_path, improve=perfect, score_episodes=4, **SMALL | {"report": True})
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["delivered"]["policy"] == "controller"
    assert summary["difference"] == {"mean": 0, "ci_low": 0, "ci_high": 0}
    assert summary["against"]["mean_return"] == pytest.approx(-5)
    assert "the controller, with no correction" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "comparison.html").exists()
    assert upswing.load_policy(tmp_path, controller=perfect).stateful().act([0.5]).tolist() == [125]
    assert upswing.evaluate(tmp_path, episodes=2, controller=biased).mean_return == pytest.approx(-85)
    with pytest.raises(upswing.UpswingError, match=r"load_policy\(path, controller=perfect\)"):
        upswing.load_policy(tmp_path).stateful()


def test_a_run_resumes_to_the_bit_with_its_controllers_state(tmp_path):
    settings = {"improve": Integrator, "score_episodes": 0, **SMALL}
    whole = upswing.train(Offset, "ppo", 384, **settings)
    upswing.train(Offset, "ppo", 384, out=tmp_path, callback=lambda update: update.stop(), **settings)
    resumed = upswing.resume(tmp_path, progress=False)
    for ours, theirs in zip(*(jax.tree.leaves(run.last_policy) for run in (whole, resumed)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_one_env_a_small_limit_and_uniform_weights_start_at_the_controller_and_learn_inside_the_limit():
    settings = SMALL | {"num_envs": 1, "rollout_steps": 128, "weight_init": "uniform", "max_correction": 0.05}
    run = upswing.train(Offset, "ppo", 8000, improve=lambda x: perfect(x) - 0.5, score_episodes=0, **settings)
    assert run.last_policy.stateful().act([0.0]) == pytest.approx(120, abs=0.2)
    assert run.value([0.0]) < 0


def test_twins_cancel_what_the_env_drew_and_nothing_else():
    algorithm, rng = PPO(num_envs=4, rollout_steps=200, gamma=0.0, normalise_advantages=False), np.random.default_rng(0)
    settings, spec = NetworkSettings(improve=perfect, hidden_sizes=(4,)), AgentSpec(READING, VALVE, READING)
    agent = LearnerState.create(algorithm, settings, spec, np.zeros(2, np.uint32)).agent
    view, yes = agent.policy.encoder.layout.zeros(200, 4), np.ones((200, 4), bool)
    old = jax.tree.map(lambda x: x.reshape(200, 4, 1), agent.policy.distribution(view))
    own, luck = rng.normal(size=(200, 4)), 100 * rng.normal(size=(200, 2)).repeat(2, axis=1)

    def advantages(reward):
        rollout = Rollout(view, old.mode(), old, np.float32(reward), yes, ~yes, view, yes)
        return make_batch(algorithm, agent, rollout, jax.random.key(0)).advantage

    assert np.std(advantages(own + luck)) == pytest.approx(2**0.5, rel=0.1)
    assert np.corrcoef(advantages(own), own.ravel())[0, 1] > 0.99


def test_a_python_controller_is_improved_on_a_jax_env():
    class Target:
        observation_space, action_space = Offset.observation_space, Offset.action_space

        def reset(self, key):
            reading = jax.random.uniform(key, (1,), minval=-1)
            return reading, reading

        def step(self, key, reading, action):
            return reading, reading, -((action - perfect(reading))[0] ** 2), True, False, {}

    result = upswing.train(Target, "ppo", 8000, improve=lambda x: 116 + 10 * float(x[0]), score_episodes=4, **SMALL)
    assert result.evaluation.against.mean_return == pytest.approx(-16, abs=1e-3)
    assert result.score > -4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distribution": "beta"}, "leave distribution"),
        ({"improve": "random"}, "random cannot be corrected"),
        ({"critic_keys": "a"}, "would hide"),
    ],
)
def test_what_cannot_be_improved_is_refused(settings, message):
    with pytest.raises(upswing.UpswingError, match=message):
        upswing.train(Offset, **{"improve": perfect} | settings)
