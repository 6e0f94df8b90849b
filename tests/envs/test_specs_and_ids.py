import contextlib
import sys
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from fake_envs import Counter, counter_policy, make_copies, source_of
from gymnasium.envs.registration import EnvSpec

import upswing
from upswing.core.errors import EnvError
from upswing.envs.registry import find_spec


@pytest.mark.parametrize(("name", "package"), [("Pong-v4", "ale_py"), ("lane-keeping-v0", "highway_env")])
def test_an_id_is_looked_for_in_the_installed_extras(name, package, monkeypatch):
    def import_module(module):
        if module != package:
            raise ImportError(module)
        registry[name] = EnvSpec(name, Counter)

    registry = {}
    monkeypatch.setattr(gymnasium, "registry", registry)
    monkeypatch.setattr("upswing.envs.registry.importlib", SimpleNamespace(import_module=import_module))
    assert find_spec(name).entry_point is Counter
    with pytest.raises(EnvError, match=r"no env 'Zebra-v4'\. An env from.*not installed: .*minatar"):
        find_spec("Zebra-v4")


def test_the_old_gym_is_named_as_the_cause(monkeypatch):
    class OldSpace:
        __module__ = "gym.spaces.box"

    class OldEnv(Counter):
        observation_space = OldSpace()

    with pytest.raises(EnvError, match=r"from the old gym package.*Did you mean 'Pendulum-v1'"):
        find_spec("Pendulum-v0")
    with pytest.raises(EnvError, match="OldEnv is written for the old gym"):
        upswing.evaluate(counter_policy(), OldEnv)
    monkeypatch.setattr("upswing.envs.registry._PACKAGES", ())
    monkeypatch.setitem(sys.modules, "gym", SimpleNamespace(spec={"Boiler-v0": None}.__getitem__))
    with pytest.raises(EnvError, match="registered with the old gym"):
        find_spec("Boiler-v0")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_spec_keeps_its_arguments_and_wrappers(workers, monkeypatch):
    class Bonus(gymnasium.RewardWrapper, gymnasium.utils.RecordConstructorArgs):
        __module__ = "__main__"

        def __init__(self, env, bonus):
            gymnasium.utils.RecordConstructorArgs.__init__(self, bonus=bonus)
            super().__init__(env)
            self.bonus = bonus

        def reward(self, reward):
            return reward + self.bonus

    monkeypatch.setattr(sys.modules["__main__"], "Bonus", Bonus, raising=False)
    spec = EnvSpec("Paid-v0", lambda **arguments: Bonus(Counter(**arguments), 0.5))
    spec = Bonus(gymnasium.make(spec, pay=10.0), 100).spec
    with contextlib.closing(make_copies(source_of(spec, workers=workers), 1)) as pool:
        pool.reset([0])
        assert pool.step({"all": {"action": np.zeros((1, 1), np.float32)}}).groups["all"].reward.tolist() == [110.5]


def test_a_built_in_task_does_not_stand_in_for_a_spec_that_differs():
    moon = source_of(gymnasium.make("Pendulum-v1", g=1.6).spec)
    assert (moon.is_compiled, moon.instance.unwrapped.g) == (False, 1.6)
    timed = source_of(gymnasium.wrappers.TimeAwareObservation(gymnasium.make("Pendulum-v1")).spec)
    assert timed.space("observation").shape == (4,)
    assert source_of(gymnasium.make("Pendulum-v1").spec).is_compiled


def test_a_policy_is_played_on_the_env_that_its_run_was_scored_on(tmp_path):
    upswing.save_policy(counter_policy(), tmp_path / "policy.safetensors")
    run = 'env = "fake_envs:Counter"\nenv_kwargs = { pay = 10 }\nmax_episode_steps = 2\n'
    (tmp_path / "config.toml").write_text(f'{run}eval_env = "fake_envs:make_counter"')
    assert upswing.evaluate(tmp_path, episodes=1).returns == [3]
    assert upswing.evaluate(tmp_path, Counter, episodes=1).returns == [30]
