import numpy as np
import pytest
from fake_copies import GlobalDice
from fake_envs import TINY, Counter

import upswing
from upswing.envs import saved_state
from upswing.envs.global_streams import GlobalStreams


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
    assert not saved_state.has_old_names(env)


def test_a_resumed_env_goes_on_with_its_global_streams(tmp_path):
    class Dice(GlobalDice, Saving):
        pass

    upswing.train(Dice, steps=24, out=tmp_path, **TINY)
    resumed = upswing.resume(tmp_path, 48, env=Dice, progress=False).policy
    unbroken = upswing.train(Dice, steps=48, **TINY).policy
    np.testing.assert_array_equal(resumed.encoder.moments.mean, unbroken.encoder.moments.mean)


def test_an_env_with_the_old_names_resumes_its_checkpoint_and_is_told_the_new_ones(tmp_path, caplog):
    upswing.train(lambda: Saving(20), steps=24, out=tmp_path, **TINY)
    run = upswing.resume(tmp_path, 48, env=lambda: OldNames(20), progress=False)
    assert run.metrics["episode_return"][1] == 210
    assert "Rename get_state and set_state to upswing_get_state()" in caplog.text
    assert upswing.check(OldNames, steps=5).findings == [("warning", saved_state.RENAME)]
