import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_envs import TINY, source_of
from fake_jax_envs import JaxCounter

import upswing
from upswing.core.errors import EnvError
from upswing.envs.compiled.tracing import TracedEnv
from upswing.envs.tasks.classic import Pendulum

COURSE = {"level": 1.0}


def test_a_callback_changes_training_and_evaluation(monkeypatch):
    class Jitted(JaxCounter):
        @functools.partial(jax.jit, static_argnums=0)
        def step(self, key, state, action):
            return *super().step(key, state, action)[:5], {}

    # Clearing every cache would slow the tests that follow.
    monkeypatch.setattr(jax, "clear_caches", Jitted.step.clear_cache)
    env = Jitted()
    settings = TINY | {"eval_every": 24, "eval_episodes": 1}
    run = upswing.train(env, steps=72, callback=lambda update: setattr(env, "pay", 10.0), **settings)
    assert run.metrics["episode_return"].tolist() == run.metrics["eval_return"].tolist() == [6, 60, 60]


def test_whatever_a_step_reads_counts_and_nothing_else(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)

    class Course(JaxCounter):
        slope, traces = 1.0, 0

        def step(self, key, state, action):
            self.traces += 1
            reward = self.slope * self.table[0] * self.gains[0] * self.weather.wind * COURSE["level"]
            return state + self.lanes, jnp.zeros(1), reward, False, False

        def reset(self, key):
            return self.lanes, jnp.zeros(1)

    env = Course(pay=np.nan)
    env.table, env.gains, env.weather, env.lanes = np.ones(1), jnp.ones(1), SimpleNamespace(wind=1.0), np.zeros(1)
    source = source_of(env)
    changes = [
        lambda: setattr(Course, "slope", 2.0),
        lambda: env.table.fill(2),
        lambda: setattr(env, "gains", 2 * env.gains),
        lambda: setattr(env.weather, "wind", 2.0),
        lambda: monkeypatch.setitem(COURSE, "level", 2.0),
    ]
    traced = TracedEnv(source)
    for change in changes:
        before = traced.current()
        assert traced.current() is before
        change()
        assert traced.current() is not before
    env.lanes = np.zeros(2)
    with pytest.raises(EnvError, match="after a change to its attributes: its state has other shapes"):
        _ = traced.current()


def test_a_changed_built_in_task_is_not_taken_from_the_cache():
    plain, changed = TracedEnv(source_of(Pendulum())).current(), Pendulum()
    changed.reset = lambda key: jax.tree.map(jnp.zeros_like, Pendulum().reset(key))
    assert TracedEnv(source_of(Pendulum())).current() is plain
    assert not TracedEnv(source_of(changed)).current().reset(jax.random.key(0)).observation["observation"].any()
