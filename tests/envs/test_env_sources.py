import functools
import subprocess
import sys

import gymnasium
import jax
import numpy as np
import pytest
from fake_envs import TINY, Counter, make_copies, make_counter, source_of
from fake_jax_envs import GymnaxParams, JaxCounter, NewGymnax, OldGymnax
from gymnasium.envs.registration import EnvSpec

import upswing
from upswing.core.errors import EnvError, SettingError
from upswing.envs.adapters.gymnasium import GymnasiumAdapter
from upswing.envs.compiled.tracing import TracedEnv

FILE = """
import gymnasium
from fake_envs import Counter
from neighbour_of_room import SIZE

class Room(Counter):
    size = SIZE

def build(**arguments):
    return Room(**arguments)
"""
REGISTERED = "gymnasium.register('FileRoom-v0', entry_point=f'{__name__}:Room')\n"


@pytest.fixture
def user_code(tmp_path, monkeypatch):
    (tmp_path / "room.py").write_text(FILE)
    (tmp_path / "registering.py").write_text(FILE + REGISTERED)
    (tmp_path / "neighbour_of_room.py").write_text("SIZE = 1")
    (tmp_path / "broken.py").write_text("\n1 / 0")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(gymnasium.registry, "Counter-v0", EnvSpec("Counter-v0", Counter, kwargs={"pay": 5.0}))
    yield
    gymnasium.registry.pop("FileRoom-v0", None)


def first_steps(source, count, lanes=2):
    pool = make_copies(source, lanes)
    try:
        pool.reset(list(range(pool.num_envs)))
        return [
            pool.step({"all": {"action": np.zeros((pool.num_envs, 1), np.float32)}}).groups["all"] for _ in range(count)
        ]
    finally:
        pool.close()


@pytest.mark.parametrize(
    ("env", "name", "workers"),
    [
        ("Counter-v0", "Counter-v0", 0),
        ("fake_envs:Counter-v0", "Counter-v0", 0),
        ("registering.py:FileRoom-v0", "FileRoom-v0", 1),
        ("room.py:Room", "Room", 1),
        ("room.py:build", "build", 0),
        ("fake_envs:Counter", "Counter", 0),
        (Counter, "Counter", 0),
        (make_counter, "make_counter", 0),
        (functools.partial(Counter, truncate=False), "Counter", 0),
        (lambda **arguments: gymnasium.Wrapper(Counter(**arguments)), "Counter", 0),
    ],
)
def test_each_recipe_gets_its_arguments_and_the_time_limit(env, name, workers, user_code):
    source = source_of(env, env_kwargs={"pay": 10.0, "length": 9}, max_episode_steps=2, workers=workers)
    steps = first_steps(source, 3)
    assert (source.name, type(source)) == (name, GymnasiumAdapter)
    assert [step.reward.tolist() for step in steps] == [[10, 10], [20, 20], [10, 10]]
    assert [step.truncated.tolist() for step in steps] == [[False, False], [True, True], [False, False]]


def test_an_id_keeps_its_registered_arguments(user_code):
    assert first_steps(source_of("Counter-v0"), 1)[0].reward.tolist() == [5, 5]
    assert source_of(gymnasium.make("Counter-v0")).name == "Counter-v0"


@pytest.mark.parametrize(
    ("settings", "compiled"), [({}, True), ({"backend": "gymnasium"}, False), ({"env_kwargs": {"g": 1.6}}, False)]
)
def test_a_built_in_id_is_compiled_only_when_that_changes_nothing(settings, compiled):
    source = source_of("Pendulum-v1", **settings)
    assert (source.is_compiled, source.time_limit) == (compiled, 200)


def test_an_env_needs_no_base_class():
    class Plain:
        observation_space, action_space = Counter.observation_space, Counter.action_space

        def reset(self, seed=None):
            return [0], {}

        def step(self, action, *more, **options):
            return 1, np.array([2.0]), 0, 0, {}

    class Inheriting(JaxCounter, gymnasium.Env):
        pass

    (step,) = first_steps(source_of(Plain), 1)
    assert (step.observation["observation"].tolist(), step.reward.tolist()) == ([[1], [1]], [2, 2])
    assert source_of(Inheriting).is_compiled


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v9", {}, "Did you mean 'Pendulum-v1'"),
        ("room.py", {}, "room.py:Name"),
        ("room.py:Rom", {}, "Did you mean 'Room'"),
        ("missing.py:Room", {}, "There is no file"),
        ("broken.py:Room", {}, r"ZeroDivisionError.*broken.py, line 2"),
        ("no_such_package:Room", {}, "No module named 'no_such_package'"),
        (Counter, {"env_kwargs": {"size": 1}}, "'size'.*env_kwargs"),
        (Counter(), {"env_kwargs": {"length": 1}}, "Counter is already made"),
        (lambda: None, {}, "not an env"),
        (gymnasium.Env, {}, "no observation_space"),
    ],
)
def test_an_env_that_cannot_be_opened_is_explained(env, settings, message, user_code):
    with pytest.raises(upswing.UpswingError, match=message):
        _ = source_of(env, **settings).spec


def test_a_factory_that_returns_one_instance_is_refused():
    shared = Counter()
    with pytest.raises(EnvError, match="same env twice"):
        upswing.train(lambda: gymnasium.Wrapper(shared), steps=24, **TINY)


def test_an_instance_is_evaluated_on_eval_env_and_left_open(caplog):
    env, other, settings = Counter(), Counter(pay=10.0), TINY | {"num_envs": 1, "eval_every": 12, "eval_episodes": 2}
    run = upswing.train(env, steps=24, eval_env=other, **settings)
    assert (run.metrics["episode_return"].tolist(), run.metrics["eval_return"].tolist()) == ([6, 6], [60, 60])
    assert not (env.closed or other.closed)
    assert np.isnan(upswing.train(env, steps=24, **settings).metrics["eval_return"]).all()
    assert "needs eval_env=" in caplog.text
    with pytest.raises(SettingError, match="training env itself"):
        upswing.train(env, steps=24, eval_env=env, **settings)
    with pytest.raises(SettingError, match="already made and holds 1"):
        upswing.train(env, steps=24, **TINY)


def test_every_env_that_a_run_makes_is_closed():
    made = []

    def factory():
        made.append(Counter())
        return made[-1]

    upswing.train(factory, steps=24, **TINY | {"score_episodes": 3})
    assert len(made) >= 5
    assert all(env.closed for env in made)


def test_gymnax_before_1_0_is_refused():
    with pytest.raises(EnvError, match=r"OldGymnax is from a gymnax before 1\.0.*Upgrade"):
        source_of(OldGymnax)


@pytest.mark.parametrize(
    ("params", "length", "flags"),
    [(None, 3, (True, False)), (GymnaxParams(2, 9), 2, (False, True)), (GymnaxParams(2, 2), 2, (True, True))],
)
def test_gymnax_gives_the_final_observation_and_tells_the_two_ends_apart(params, length, flags):
    source = source_of((NewGymnax(), params) if params else NewGymnax)
    assert (source.name, source.space("action")) == ("NewGymnax", gymnasium.spaces.Discrete(2))
    compiled, key, ends = TracedEnv(source).current(), jax.random.key(0), []
    state = compiled.reset(key)
    for _ in range(length):
        state, outcome = compiled.step(key, state, {"action": np.int32(0)})
        ends.append((bool(outcome.terminated), bool(outcome.truncated)))
    assert ends == [(False, False)] * (length - 1) + [flags]
    assert state.observation["observation"].tolist() == [length]


SCRIPT = """
import os
import gymnasium
import upswing
from fake_envs import TINY, Counter

print("script ran")
PARENT = os.getpid()

class Local(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"in_worker": os.getpid() != PARENT}

gymnasium.register("Local-v0", entry_point="__main__:Local")
for env in (Local, "Local-v0"):
    run = upswing.train(env, steps=24, env_kwargs={"pay": 2.0}, **TINY | {"workers": 2})
    print(run.metrics["episode_return"][0], run.metrics["info/in_worker"][0])
"""


def test_a_script_with_no_main_guard_can_use_workers(tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text(SCRIPT)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert result.stdout.splitlines() == ["script ran", "12.0 1.0", "12.0 1.0"], result.stderr
