import re

import jax.numpy as jnp
import numpy as np
import pytest
from fake_envs import OPEN_ACTION, TINY, Counter, FakeEnvPool, Faulty, InPlace, Noisy, Strict, assert_legal
from fake_jax_envs import JaxCounter, RandomGoal
from gymnasium.spaces import Box, Discrete, Text, Tuple
from gymnasium.vector import SyncVectorEnv

import upswing
from upswing.cli.main import run
from upswing.core.errors import EnvError

NO_STATE = "With no upswing_get_state() and upswing_set_state(state), a resumed run restarts its episodes."
SHARED = Counter()


class Clean(Noisy):
    def upswing_get_state(self):
        return {"count": self.count}

    def upswing_set_state(self, state):
        self.count = state["count"]


class Forgetful(Clean):
    def upswing_set_state(self, state):
        pass


class Opaque(Clean):
    def upswing_get_state(self):
        return object()


class Unseeded(Counter):
    def observe(self):
        return np.float32([np.random.default_rng().random()])


class Narrow(Counter):
    observation_space = Box(0, 2, (1,), np.float32)


class Double(Counter):
    def observe(self):
        return np.float64([self.count])


class TooFew(Counter):
    observation_space = Discrete(3)

    def observe(self):
        return self.count


class BareReset(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


class NoSeed(Counter):
    def reset(self):
        return super().reset()


class Wordy(Counter):
    observation_space = Text(5)


class JaxNarrow(JaxCounter):
    observation_space = Box(0, 2, (1,), np.int32)


@pytest.mark.parametrize("env", [Clean, Clean(), RandomGoal, SyncVectorEnv([Noisy] * 2), FakeEnvPool()])
def test_a_clean_env_has_no_findings(env):
    report = upswing.check(env, steps=24)
    assert (report.ok, report.findings, report.steps) == (True, [], 24)
    assert report.episodes in (8, 12)


@pytest.mark.parametrize(
    ("env", "level", "message"),
    [
        (lambda: Faulty("old api", 1), "error", "Faulty failed at step 1 .*old Gym API"),
        (lambda: Faulty("nan reward"), "error", "step 100 .*'reward' is nan"),
        (lambda: Faulty("nan observation"), "error", "step 100 .*'observation' holds nan"),
        (lambda: Faulty("infinite observation"), "error", "step 100 .*'observation' holds inf"),
        (lambda: Faulty("shape"), "error", r"step 100 .*shape \(2,\)"),
        (JaxCounter(-1, spoil="reward"), "error", "step 100 .*'reward' is nan"),
        (BareReset, "error", r"at the start: in reset\(\), the result must be \(observation, info\)"),
        (NoSeed, "error", r"reset\(self, \*, seed=None, options=None\)"),
        (Wordy, "error", "Text, which is not supported"),
        (TooFew, "error", "step 3 .*holds 3, which is outside its discrete space"),
        (lambda: SHARED, "error", "same env twice"),
        (Opaque, "error", "the state holds a object"),
        (Narrow, "warning", r"holds 3, outside its space's \[0, 2\]"),
        (JaxNarrow, "warning", r"holds 3, outside its space's \[0, 2\]"),
        (Unseeded, "warning", "same seed and actions gave different steps"),
        (lambda: Counter(-1), "warning", "No episode ended in 120 steps"),
        (Forgetful, "warning", "After upswing_set_state"),
        (InPlace, "note", "changed in place"),
        (Double, "note", "is float64, but its space says float32"),
    ],
)
def test_each_fault_is_the_one_finding(env, level, message):
    report = upswing.check(env, steps=120)
    (finding,) = [finding for finding in report.findings if finding.message != NO_STATE]
    assert (finding.level, report.ok) == (level, level != "error")
    assert re.search(message, finding.message), finding.message


def test_an_env_with_no_saved_state_gets_a_note():
    assert upswing.check(Strict, steps=30).findings == [("note", NO_STATE)]


def test_a_time_limit_answers_the_lack_of_an_end():
    assert upswing.check(Clean, steps=30, env_kwargs={"length": -1}, max_episode_steps=50).findings == []


@pytest.mark.parametrize(
    "space",
    [OPEN_ACTION, Box(np.finfo(float).min, np.finfo(float).max, (2,), float), Box(-np.inf, np.inf, (2,), np.int64)],
)
def test_an_unbounded_action_is_tried_at_the_size_that_a_new_policy_gives(space):
    class Moderate(Clean):
        action_space = space

        def step(self, action):
            assert_legal(space, action)
            assert np.abs(action).max() <= 500
            return super().step(action)

    assert upswing.check(Moderate, steps=30).findings == []


def test_a_jax_env_can_be_checked_on_part_of_a_tuple():
    class Pair(JaxCounter):
        observation_space = Tuple((Text(3), Counter.observation_space))

        def reset(self, key):
            return 0, (None, jnp.zeros(1))

        def step(self, key, state, action):
            state, observation, *rest = super().step(key, state, action)
            return state, (None, observation), *rest

    assert upswing.check(Pair, steps=6, observation_keys=["1"]).findings == []


def test_the_command_prints_the_findings_and_fails_only_on_an_error(capsys):
    assert run(["check", "fake_envs:Counter", "--steps", "30", "--env-kwargs", "length=5"]) == 0
    note, speed, verdict = capsys.readouterr().out.splitlines()
    assert (note, verdict) == (f"note: {NO_STATE}", "Counter can be trained on.")
    assert re.fullmatch(r"speed: [\d,]+ steps/s \(30 steps, 6 episodes\)", speed)
    assert run(["check", "fake_envs:Faulty", "--env-kwargs", '{"fault": "nan reward"}']) == 1
    assert capsys.readouterr().out.splitlines() == [
        "error: Faulty failed at step 100 of a check: 'reward' is nan",
        "Faulty cannot be trained on yet.",
    ]


def test_training_starts_with_the_cheap_checks(tmp_path, caplog):
    with pytest.raises(EnvError, match="old Gym API"):
        upswing.train(Faulty, steps=24, out=tmp_path / "run", env_kwargs={"fault": "old api", "at": 2}, **TINY)
    assert not (tmp_path / "run").exists()
    assert upswing.train(Unseeded, steps=24, **TINY).steps == 24
    assert "Unseeded: The same seed and actions gave different steps" in caplog.text
