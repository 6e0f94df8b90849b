import numpy as np
import pytest
from fake_copies import GlobalDice
from fake_envs import TINY, Counter

import upswing
from upswing.envs.host import saved_state
from upswing.envs.host.global_streams import GlobalStreams


class Saving(Counter):
    def upswing_get_state(self):
        return self.count

    def upswing_set_state(self, state):
        self.count = state


class OldNames(Counter):
    get_state, set_state = Saving.upswing_get_state, Saving.upswing_set_state


def test_a_mujoco_env_saves_its_state_through_its_own_set_state():
    pytest.importorskip("mujoco")
    from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv

    class Pole(InvertedPendulumEnv):
        def get_state(self):
            return self.data.qpos.copy(), self.data.qvel.copy()

        upswing_get_state = get_state

        def upswing_set_state(self, state):
            self.set_state(*state)

    env = Pole()
    env.reset(seed=0)
    state, expected = saved_state.save_state(env, GlobalStreams()), env.step(np.ones(1))[0]
    env.reset(seed=1)
    saved_state.restore_state(env, state, GlobalStreams())
    np.testing.assert_allclose(env.step(np.ones(1))[0], expected)


def test_a_resumed_env_goes_on_with_its_global_streams(tmp_path):
    class Dice(GlobalDice, Saving):
        pass

    upswing.train(Dice, steps=24, out=tmp_path, **TINY)
    resumed = upswing.resume(tmp_path, 48, env=Dice, progress=False).policy
    unbroken = upswing.train(Dice, steps=48, **TINY).policy
    np.testing.assert_array_equal(resumed.encoder.moments.mean, unbroken.encoder.moments.mean)


def test_a_saved_state_resumes_once_the_env_has_the_two_methods(tmp_path):
    upswing.train(lambda: Saving(20), steps=24, out=tmp_path, **TINY)
    with pytest.raises(upswing.UpswingError, match=r"does not fit. Give upswing_get_state\(\)"):
        upswing.resume(tmp_path, 48, env=lambda: OldNames(20), progress=False)
    run = upswing.resume(tmp_path, 48, env=lambda: Saving(20), progress=False)
    assert run.metrics["episode_return"][1] == 210


def test_a_state_that_version_0_1_saved_is_restored():
    env = Saving()
    text = '["dict", ["layers", ["list", 2]], ["elapsed", ["list"]], ["random", null]]'
    saved_state.restore_state(env, text, GlobalStreams())
    assert env.count == 2
