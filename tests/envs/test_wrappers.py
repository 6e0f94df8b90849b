import contextlib

import gymnasium
import pytest
from fake_envs import TINY, Counter, counter_policy
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import upswing
from upswing.core.errors import EnvError


def standardised():
    return wrappers.ClipAction(wrappers.NormalizeObservation(Counter()))


def scaled():
    return wrappers.NormalizeReward(Counter())


class HomeMade(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.ret_rms = None


@pytest.mark.parametrize(
    ("env", "name"),
    [
        (standardised, "NormalizeObservation"),
        (scaled(), "NormalizeReward"),
        (lambda: wrappers.ClipReward(Counter(), 0, 1), "ClipReward"),
        (lambda: HomeMade(Counter()), "HomeMade"),
        (SyncVectorEnv([scaled] * 2), "NormalizeReward"),
        (wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter] * 2)), "NormalizeObservation"),
        (wrappers.vector.ClipReward(SyncVectorEnv([Counter] * 2), 0, 1), "ClipReward"),
    ],
)
def test_a_wrapper_that_rescales_is_refused_by_name(env, name):
    with pytest.raises(EnvError, match=f"wrapped in {name}, .* Take that off"):
        upswing.train(env, steps=24, **TINY)
    errors = [message for level, message in upswing.check(env, steps=5).findings if level == "error"]
    assert [name in message for message in errors] == [True]
    assert "seed" not in str(upswing.check(env, steps=5).findings)


def test_one_is_found_in_other_processes_and_in_an_env_that_only_scores():
    async_env = contextlib.closing(AsyncVectorEnv([scaled], context="spawn"))
    with async_env as env, pytest.raises(EnvError, match="NormalizeReward"):
        upswing.evaluate(counter_policy(), env)
    with pytest.raises(EnvError, match="NormalizeReward"):
        upswing.train(Counter, steps=24, eval_env=scaled, **TINY)


def test_a_run_that_was_trained_through_one_keeps_it(tmp_path, monkeypatch, caplog):
    def clipped():
        return wrappers.ClipReward(Counter(), 0, 1)

    with monkeypatch.context() as as_released:
        as_released.setattr("upswing.envs.wrappers._find", lambda env: ())
        upswing.train(clipped, steps=24, out=tmp_path, **TINY)
    assert upswing.resume(tmp_path, 48, env=clipped, progress=False).metrics["episode_return"].tolist() == [3, 3]
    assert upswing.evaluate(tmp_path, clipped, episodes=1).returns == [3]
    assert caplog.text.count("wrapped in ClipReward") == 2
