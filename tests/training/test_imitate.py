"""Cloning a controller or a log, and the gentle start of RL from the clone."""

import dataclasses
import json
import shutil

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from small_runs import ROLLOUT, ROOT, same_arrays, stop_at, train_small

import upswing
from upswing.algorithms.registry import ALGORITHMS
from upswing.algorithms.replay.algorithm import ReplayState
from upswing.algorithms.replay.buffer import ReplayBuffer
from upswing.core.clock import Clock
from upswing.core.controllers import Controller, ControllerCopies
from upswing.core.errors import SettingError
from upswing.core.rollout import Rollout
from upswing.core.spaces import MASK, Layout
from upswing.envs.spec import AgentSpec
from upswing.learning.cloning import Cloner
from upswing.learning.demonstrations import Demonstrations
from upswing.learning.learner import LearnerState
from upswing.learning.stages.normaliser import keep_outputs
from upswing.maths.statistics import Moments
from upswing.settings.run import NetworkSettings
from upswing.storage.replay_arrays import SavedBuffer
from upswing.storage.step_log import StepLog
from upswing.training import clone_report, imitate
from upswing.training.config import resolve_config
from upswing.training.gentle_start import with_actor_held
from upswing.training.logged_replay import with_replay_filled

SEEN = Layout.of(spaces.Box(-np.inf, np.inf, (1,)), "observation")
VALVE = Layout.of(spaces.Box(0, 100, (1,)), "action")
MIXED = Layout.of(spaces.Dict({"gear": spaces.Discrete(3, start=1), "valve": spaces.Box(0, 100, (1,))}), "action")
KEY = np.array([0, 1], np.uint32)


@pytest.fixture(autouse=True)
def little_effort(monkeypatch):
    monkeypatch.setattr(imitate, "EFFORT", imitate.Effort(1, 100, 400, 10, (0.02, 0.6)))


def untrained(action, algorithm=None, mask=None, **network):
    settings = NetworkSettings(hidden_sizes=(16,), **network)
    return LearnerState.create(algorithm or ALGORITHMS["ppo"](), settings, AgentSpec(SEEN, action, SEEN, mask), KEY)


@pytest.mark.parametrize(
    "network", [{"distribution": "beta", "frame_stack": 2}, {"distribution": "squashed", "memory": "gru"}], ids=str
)
def test_a_clone_with_a_history_acts_as_a_delayed_rule_does(network):
    rng, starts = np.random.default_rng(0), np.arange(1000) % 10 == 0
    reading, mask = rng.uniform(-1, 1, 1000), np.ones((1000, 3), bool)
    mask[:, 2] = rng.random(1000) < 0.5
    valve = 50 + 30 * np.where(starts, reading, np.roll(reading, 1))
    gear = np.where(reading < 0, 1, np.where(mask[:, 2], 3, 2))
    observation = (300 + reading[:, None]).astype(np.float32)
    data = Demonstrations({"observation": observation, MASK: mask}, {"gear": gear, "valve": valve[:, None]}, starts)
    cloner = Cloner(untrained(MIXED, mask="method", **network).agent.policy, data, 8, KEY, Clock())
    cloner.fit(data, 500)
    actor = cloner.policy.stateful()
    acted = [actor.act(observation[step::10], mask[step::10]) for step in range(10)]
    acted = {name: np.stack([one[name] for one in acted], axis=1).ravel() for name in acted[0]}
    assert np.mean(acted["gear"] == gear) > 0.95
    assert np.std(acted["valve"] - valve) < 0.3 * np.std(valve)
    np.testing.assert_allclose(cloner.predict(data)[0]["valve"].ravel(), acted["valve"], atol=0.01)


def test_the_fit_is_r_squared_or_agreement():
    wanted = {"gear": np.array([1, 2, 3, 3]), "valve": np.array([0.0, 2, 4, 6])}
    fit = clone_report.measure_fit(MIXED, {"gear": np.array([1, 2, 3, 1]), "valve": wanted["valve"] + 1}, wanted)
    assert fit == {"action.gear": {"agreement": 0.75}, "action.valve": {"r2": 0.8, "rms_error": 1.0}}


class Integral:
    total = 0.0

    def act(self, observation):
        self.total += observation[0]
        return self.total


@pytest.mark.parametrize(
    ("code", "has_state"),
    [(Integral, True), (lambda x: x, False), (lambda x: np.random.default_rng().uniform(), False)],
    ids=["integral", "proportional", "noisy"],
)
def test_state_is_told_from_noise(code, has_state):
    copies, readings = ControllerCopies(Controller(code), SEEN, VALVE, 2), np.ones((5, 1), np.float32)
    actions = np.array([copies.act({"observation": readings}, [0])["action"][0] for _ in readings])
    data = Demonstrations({"observation": readings}, {"action": actions}, np.arange(5) == 0)
    assert clone_report.has_state(copies, data) == has_state


def test_whole_episodes_are_held_out_or_else_the_end():
    rng = np.random.default_rng(0)
    assert sorted(imitate.hold_out(np.arange(100) % 5 == 0, rng).reshape(20, 5).sum(axis=1)) == [0] * 18 + [5, 5]
    assert np.flatnonzero(imitate.hold_out(np.arange(20) == 0, rng)).tolist() == [18, 19]


def test_new_statistics_leave_a_clone_as_it_was():
    blank, view = untrained(VALVE).agent, {"observation": np.float32([[1], [4], [9]])}
    first, second = (
        dataclasses.replace(
            blank.policy.encoder,
            moments=Moments(*map(np.float32, (9, [mean], [variance]))),
            absolute_deviation=np.float32([2]),
        )
        for mean, variance in ((3, 4), (7, 30))
    )
    before = blank.with_encoders(first)
    after = keep_outputs(before, second)
    assert after.policy.encoder.moments.mean == 7
    np.testing.assert_allclose(after.hidden(after.inputs(view)), before.hidden(before.inputs(view)), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "setting", "half"),
    [("vpg", "policy_learning_rate", 0.5), ("trpo", "max_kl", 0.25), ("penalty-ppo", "learning_rate", 0.5)],
)
def test_the_actor_is_held_and_then_let_go(name, setting, half):
    algorithm = ALGORITHMS[name]().at(0)
    held = [with_actor_held(algorithm, step, 1000) for step in (0, 100, 150, 200, 900)]
    assert [getattr(one, setting) / getattr(algorithm, setting) for one in held] == [0, 0, half, 1, 1]
    assert getattr(held[0], "critic_learning_rate", held[0].learning_rate) == algorithm.learning_rate


def test_a_log_fills_the_buffer_with_true_transitions():
    # Episodes of rows 0-3, which is cut, 4-6, which terminates, and 7-9, which is cut.
    rows = np.arange(10, dtype=np.float32)
    seen, done = {"observation": rows[:, None]}, {"action": 10 * rows[:, None]}
    log = StepLog(seen, done, -rows, np.isin(rows, [0, 4, 7]), rows == 6, {}, [])
    algorithm = ALGORITHMS["penalty-ppo-replay"](num_envs=2, rollout_steps=2, critic_sizes=(4,))
    state, flags, blank = untrained(VALVE, algorithm), np.zeros((2, 2), bool), np.zeros((2, 2, 1), np.float32)
    example = Rollout(
        {"observation": blank}, (blank,), None, blank[..., 0], flags, flags, {"observation": blank}, flags
    )
    buffer = ReplayBuffer.empty(example, 16, state.agent.policy.history)
    state = state._replace(algorithm=ReplayState(None, buffer, None))
    cloner = Cloner(state.agent.policy, Demonstrations(seen, done, log.starts), 1, KEY, Clock())
    state, count = with_replay_filled(state, algorithm, log, cloner)
    saved = SavedBuffer.of(state.algorithm.buffer)
    kept, places = jax.tree.map(lambda array: array.swapaxes(0, 1).ravel(), saved.steps)
    before, after = saved.frames["observation"][places].reshape(-1, 2).T
    assert (count, saved.seen) == (8, 4)
    assert before.tolist() == (-kept.reward).tolist() == [0, 1, 2, 4, 5, 6, 7, 8]
    assert after.tolist() == [1, 2, 3, 5, 6, 6, 8, 9]
    np.testing.assert_allclose(kept.action[0], [-1, -0.8, -0.6, -0.2, 0, 0.2, 0.4, 0.6], atol=1e-6)
    assert np.flatnonzero(kept.terminated).tolist() == [5]
    assert np.flatnonzero(kept.truncated).tolist() == [2, 3, 7]
    assert state.stages["rewards"].limit.usual >= 7


class Follow(gymnasium.Env):
    """Pays for matching a reading. It has Pendulum's spaces, so that runs on it share their compiled programs."""

    action_space, observation_space = spaces.Box(-2, 2, (1,)), spaces.Box(-8, 8, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time, reward = self.time + 1, -abs(action[0] - self.reading[0])
        return self.observe(), float(reward), False, self.time == 8, {}

    def observe(self):
        self.reading = self.np_random.uniform(-1, 1, 3).astype(np.float32)
        return self.reading


def test_a_run_holds_its_clone_resumes_without_the_controller_and_delivers_nothing_worse(tmp_path, caplog):
    (code := tmp_path / "code").mkdir()
    (code / "rule.py").write_text("def rule(observation):\n    return observation[:1]\n")
    settings = {"imitate": f"{code}/rule.py:rule", "score_episodes": 2, "learning_rate": 1.0, "out": tmp_path / "run"}
    held = train_small(Follow, 10, callback=stop_at(2), **settings)
    clone, report = upswing.load_policy(tmp_path / "run" / "clone.safetensors"), held.imitation
    readings = np.random.default_rng(0).uniform(-1, 1, (50, 3))
    np.testing.assert_allclose(held.last_policy.act(readings), clone.act(readings), atol=1e-4)
    assert np.abs(clone.act(readings) - readings[:, :1]).mean() < 0.1
    assert report["fit"]["action"]["r2"] > 0.95
    assert (report["source_return"], report["has_state"], held.warnings) == (0, False, ())
    assert "Cloned rule from" in caplog.text

    shutil.rmtree(code)
    wrecked = upswing.resume(tmp_path / "run", progress=False)
    assert wrecked.steps == 10 * ROLLOUT
    assert "it is the clone" in wrecked.delivery.reason
    assert same_arrays(wrecked.policy, clone)
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["imitation"] == report
    with pytest.raises(SettingError, match="imitate is fixed"):
        upswing.resume(tmp_path / "run", imitate="other.csv")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"improve": abs}, "imitate and improve"),
        ({"warm_start": "run"}, "imitate and warm_start"),
        ({"imitate": "random"}, "cannot be random"),
        ({"env": f"{ROOT}/examples/light_cycles.py:LightCycles"}, "one agent"),
    ],
)
def test_what_cannot_be_imitated_is_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        train_small(**{"env": Follow, "imitate": abs, **settings})


@pytest.mark.parametrize("start", [{"imitate": abs}, {"warm_start": "runs/first"}])
def test_replay_does_not_centre_a_policy_that_starts_out_good(start):
    given = {"env": Follow, "algo": "penalty-ppo-replay"} | start
    assert resolve_config(given).algorithm.centring_weight == 0
    assert resolve_config(given | {"centring_weight": 0.1}).algorithm.centring_weight == 0.1


def test_the_gentle_defaults_yield_to_the_user():
    algorithm = resolve_config({"env": Follow, "imitate": abs, "learning_rate": 0.01}).algorithm
    assert (algorithm.learning_rate, algorithm.shared_trunk) == (0.01, False)
