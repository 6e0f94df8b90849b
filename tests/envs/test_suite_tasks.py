import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import upswing
from upswing.core.spaces import MASK, Layout
from upswing.envs.random_actions import zero_actions
from upswing.envs.tasks.clutter import Alarm, Compressor, DriftingClutter, NoisyClutter, SparseClutter


def observations(env, steps=1000):
    env.reset(seed=0)
    return np.array([env.step(np.zeros(env.action_space.shape, np.float32))[0] for _ in range(steps)])


@pytest.mark.parametrize(
    ("task", "present", "correlation"), [(SparseClutter, 0.03, 0), (NoisyClutter, 1, 0), (DriftingClutter, 1, 0.95)]
)
def test_clutter_is_added_to_an_unchanged_pendulum(task, present, correlation):
    seen = observations(task())
    assert np.array_equal(seen[:, :3], observations(gymnasium.make("Pendulum-v1")))
    assert np.mean(seen[:, 3:] != 0) == pytest.approx(present, abs=0.005)
    assert np.corrcoef(seen[1:, 3:13].ravel(), seen[:-1, 3:13].ravel())[0, 1] == pytest.approx(correlation, abs=0.03)
    assert np.array_equal(seen, observations(task()))


def test_answering_the_alarm_saves_about_forty_an_episode():
    comparison = upswing.evaluate(lambda seen: [0, seen[2]], Alarm, 100, against="zero")
    assert comparison.mean_return - comparison.against.mean_return == pytest.approx(200 * 0.01 * 19.9, rel=0.2)


def test_heeding_the_compressors_notice_leaves_only_the_cost_of_its_noise():
    def heeding(seen, heeds=True):
        return np.clip(0.05 * seen["pascals"] / 7e5 + (7e5 - seen["pascals"]) / 1e6 + heeds * seen["blast"], 0, 0.2)

    comparison = upswing.evaluate(heeding, Compressor, 100, against=lambda seen: heeding(seen, False))
    assert comparison.mean_return == pytest.approx(-100 * (2 / 20) ** 2, rel=0.1)
    assert comparison.against.mean_return == pytest.approx(-1 - 100 * 0.02 * (110**2 + 60**2 / 12) / 20**2, rel=0.2)


def test_zero_takes_the_legal_action_nearest_to_nothing():
    space = spaces.Dict(
        flow=spaces.Box(np.float32([-1, 2, -5]), np.float32([3, 4, -1])), move=spaces.Discrete(5, start=-2)
    )
    layout, lanes = Layout.of(space, "action"), {"observation": np.zeros(2)}
    actions = zero_actions(layout, lanes)
    assert (actions["flow"].tolist(), actions["move"].tolist()) == (2 * [[0, 2, -1]], [0, 0])
    mask = np.array([[1, 0, 0, 1, 1], [1, 0, 0, 0, 0]], bool)
    assert zero_actions(layout, lanes | {MASK: mask})["move"].tolist() == [1, -2]


def test_a_run_folder_named_like_a_built_in_controller_is_still_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = upswing.train("CartPole-v1", steps=1, out="zero", score_episodes=0, report=False, progress=False)
    assert upswing.evaluate("zero", episodes=2).returns == upswing.evaluate(run.policy, "CartPole-v1", 2).returns
