import contextlib

import numpy as np
import pytest
from fake_envs import TINY, Counter, FakeEnvPool, InPlace, Noisy, counter_policy, make_copies, source_of
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import upswing
from upswing.core.errors import EnvError

ZEROS = {"all": {"action": np.zeros((2, 1), np.float32)}}
MAKERS = {
    **{
        mode.name: lambda mode=mode: SyncVectorEnv([Counter] * 2, copy=False, autoreset_mode=mode)
        for mode in AutoresetMode
    },
    "envpool": FakeEnvPool,
}
each_kind = pytest.mark.parametrize("kind", MAKERS)


def real_transitions(env, count):
    pool = make_copies(source_of(env), 2)
    observation, lanes = pool.reset([0, 1])["all"], ([], [])
    steps = [pool.step(ZEROS).groups["all"] for _ in range(2 * count)]
    for step in steps:
        for lane in np.flatnonzero(step.valid):
            before, after = (arrays["observation"][lane, 0] for arrays in (observation, step.final_observation))
            lanes[lane].append((before, step.reward[lane], after, step.terminated[lane], step.truncated[lane]))
        observation = step.observation
    return [lane[:count] for lane in lanes]


THREE_STEPS = [(0, 1, 1, False, False), (1, 2, 2, False, False), (2, 3, 3, True, False)]


@each_kind
def test_every_mode_gives_the_same_real_transitions(kind):
    assert real_transitions(MAKERS[kind](), 6) == [THREE_STEPS * 2] * 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_lanes_may_end_at_different_steps(mode):
    env = SyncVectorEnv([Counter, lambda: Counter(2, truncate=True)], autoreset_mode=mode)
    assert real_transitions(env, 6) == [THREE_STEPS * 2, [(0, 1, 1, False, False), (1, 2, 2, False, True)] * 3]


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_an_array_changed_in_place_is_copied(mode):
    env = SyncVectorEnv([InPlace] * 2, copy=False, autoreset_mode=mode)
    assert real_transitions(env, 6) == [THREE_STEPS * 2] * 2


def test_a_final_observation_that_gymnasium_has_already_lost_is_refused():
    with pytest.raises(EnvError, match="changed in place, so same-step autoreset loses"):
        real_transitions(SyncVectorEnv([InPlace] * 2, autoreset_mode=AutoresetMode.SAME_STEP), 6)


def test_one_that_was_lost_in_another_process_is_refused_too():
    env = AsyncVectorEnv([InPlace] * 2, context="spawn", autoreset_mode=AutoresetMode.SAME_STEP)
    with contextlib.closing(env), pytest.raises(EnvError, match="changed in place, so same-step autoreset loses"):
        real_transitions(env, 6)


def test_one_array_that_never_changes_is_accepted():
    class Constant(InPlace):
        def observe(self):
            return self.buffer

    lanes = real_transitions(SyncVectorEnv([Constant] * 2, autoreset_mode=AutoresetMode.SAME_STEP), 6)
    assert lanes == [[(0, reward, 0, *flags) for _, reward, _, *flags in THREE_STEPS * 2]] * 2


def test_an_asynchronous_vector_env_gives_them_too():
    with contextlib.closing(AsyncVectorEnv([Counter] * 2, context="spawn")) as env:
        assert real_transitions(env, 6) == [THREE_STEPS * 2] * 2


@each_kind
def test_padding_rows_enter_no_statistic_or_step_count(kind):
    run = upswing.train(MAKERS[kind](), steps=72, **TINY | {"score_episodes": 5, "gamma": 0.5})
    real = 18 if kind in ("NEXT_STEP", "envpool") else 24
    assert run.metrics["step"].tolist() == list(range(real, 73, real))
    expected = {
        "episodes": real / 3,
        "episode_return": 6,
        "episode_length": 3,
        "info/count": 2,
        "final_info/count": 3,
        "reward_scale": np.std([1, 0.5 + 2, 1.25 + 3]),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(run.metrics[name], value, rtol=1e-5, err_msg=name)
    assert "info/env_id" not in run.metrics
    np.testing.assert_allclose(np.hstack(run.policy.encoder.moments), [72, 1, 2 / 3], rtol=1e-5)
    assert (run.evaluation.returns, run.evaluation.lengths) == ([6] * 5, [3] * 5)


def test_a_vector_env_is_seeded_lane_by_lane():
    observation = make_copies(source_of(SyncVectorEnv([Noisy] * 2)), 2).reset([40, 7])["all"]["observation"]
    np.testing.assert_array_equal(observation, [Noisy().reset(seed=seed)[0] for seed in (40, 7)])


def test_each_lane_of_a_vector_env_plays_the_same_number_of_episodes():
    env = SyncVectorEnv([lambda: Counter(1), lambda: Counter(100)])
    assert upswing.evaluate(counter_policy(), env, episodes=6).lengths == [1, 100] * 3


def test_what_a_vector_env_cannot_do_is_explained():
    with pytest.raises(EnvError, match="batch_size equal to num_envs"):
        upswing.train(FakeEnvPool(4, batch_size=2), steps=24, **TINY)
    with pytest.raises(upswing.UpswingError, match="TimeLimit"):
        upswing.train(FakeEnvPool(), steps=24, max_episode_steps=2, **TINY)
