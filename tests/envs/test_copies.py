import collections
import contextlib
import random
import socket

import gymnasium
import jax
import numpy as np
import pytest
from fake_copies import ClassCount, FileCount, GlobalDice, Listener, NumberedFile, Solver
from fake_envs import TINY, Counter, Noisy, counter_policy, make_copies, placement_of, source_of
from fake_teams import Relay
from gymnasium.vector import SyncVectorEnv

import upswing
from upswing.core.errors import EnvError
from upswing.envs.host.lendable_pool import LendablePool
from upswing.envs.random_actions import random_group_actions
from upswing.training.config import resolve_config
from upswing.training.engine import open_engine

EVALUATED = TINY | {"eval_every": 24, "eval_episodes": 2, "score_episodes": 2}
ALONE = {"num_envs": 1}


def learns_the_same(first, second):
    return all(map(np.array_equal, jax.tree.leaves(first.policy), jax.tree.leaves(second.policy)))


def verdict(env):
    source = source_of(env)
    with contextlib.closing(make_copies(source, 2)) as pool:
        return source.compare_copies(pool, 5)


def test_copies_that_share_a_variable_get_a_process_each(caplog):
    run = upswing.train(ClassCount, steps=24, **EVALUATED)
    assert (run.metrics["episode_return"].tolist(), run.evaluation.returns) == ([6], [6, 6])
    assert caplog.text.count("copies disturb each other") == 1


def test_check_finds_them_too():
    findings = upswing.check(ClassCount, steps=10).findings
    assert [level for level, message in findings if "a process of its own" in message] == ["warning"]


def test_copies_that_share_a_file_are_refused_unless_each_has_its_own(tmp_path):
    arguments = {"episodes": 2, "env_kwargs": {"folder": str(tmp_path)}}
    with pytest.raises(EnvError, match=r"FileCount .* copies disturb each other.*num_envs=1.*copy_index"):
        upswing.evaluate(counter_policy(), FileCount, **arguments)
    assert upswing.evaluate(counter_policy(), FileCount, num_envs=1, **arguments).returns == [6, 6]
    assert upswing.evaluate(counter_policy(), NumberedFile, **arguments).returns == [6, 6]


def test_copies_that_race_for_a_file_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr("upswing.envs.host.independence._PASSES", 2)
    source = source_of(Solver, workers=2, env_kwargs={"folder": str(tmp_path)})
    with contextlib.closing(placement_of(source).open_pool(2)) as pool:
        pool.reset([0, 1])
        assert pool.step({"all": {"action": np.float32([[0.25], [0.5]])}}).groups["all"].reward.tolist() == [0.25, 0.5]


def test_a_vector_env_whose_copies_share_a_variable_is_refused():
    class Tank(Counter):
        level = np.zeros(1, np.float32)

        def step(self, action):
            self.level += action
            return super().step(action)

        def observe(self):
            self.level *= self.count > 0
            return self.level.copy()

    with pytest.raises(EnvError, match=r"disturb each other.*Pass its class"):
        upswing.train(SyncVectorEnv([Tank] * 2), steps=24, **TINY)


def test_sharing_is_told_from_chance():
    class SharedGoal(Counter):
        goal = [0.0]

        def observe(self):
            self.goal[0] = self.np_random.random() if self.count == 0 else self.goal[0]
            return np.float32(self.goal)

    class Unseeded(Counter):
        chance = np.random.default_rng(0)

        def reset(self, *, seed=None, options=None):
            self.length, self.count = -1, self.chance.integers(1000)
            return self.observe(), {}

    class UnseededAndShared(Unseeded, ClassCount):
        pass

    class Glitch(Counter):
        steps = 0

        def step(self, action):
            Glitch.steps += 1
            self.pay = 9 if Glitch.steps == 6 else 1
            return super().step(action)

    class Team(Relay):
        clock = [0]
        time = property(lambda self: self.clock[0], lambda self, time: self.clock.__setitem__(0, time))

    assert [verdict(env) for env in (SharedGoal, UnseededAndShared, Team)] == ["disturbed"] * 3
    assert [verdict(env) for env in (Unseeded, Glitch)] == ["unrepeatable"] * 2
    assert [verdict(env) for env in (Noisy, GlobalDice, Relay)] == ["independent"] * 3


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: GlobalDice, {}),
        (lambda: GlobalDice, {"env_kwargs": {"seeds": False}}),
        (lambda: GlobalDice, ALONE),
        (lambda: SyncVectorEnv([GlobalDice] * 2), {"eval_env": SyncVectorEnv([GlobalDice] * 2)}),
    ],
)
def test_evaluation_changes_nothing_that_is_learned_from_the_global_streams(make, settings):
    plain, evaluated = (upswing.train(make(), steps=72, **base | settings) for base in (TINY, EVALUATED))
    assert learns_the_same(plain, evaluated)


def test_each_copy_has_global_streams_of_its_own():
    expected = [GlobalDice().reset(seed=seed)[0] for seed in (3, 4)]
    np.random.seed(5), random.seed(5)
    pool = make_copies(source_of(GlobalDice, env_kwargs={"seeds": False}), 2)
    np.testing.assert_array_equal(pool.reset([3, 4])["all"]["observation"], expected)
    assert (np.random.random(), random.random()) == (np.random.RandomState(5).random(), random.Random(5).random())


def test_an_env_that_can_exist_once_trains_and_is_evaluated_with_one_copy(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        settings = {"env_kwargs": {"port": free.getsockname()[1]}}
    with pytest.raises(EnvError, match=r"already in use.*upswing makes 2 .*num_envs=1.*copy_index"):
        upswing.train(Listener, steps=72, **TINY | settings)
    run = upswing.train(Listener, steps=72, out=tmp_path, **EVALUATED | ALONE | settings)
    assert np.isfinite(run.metrics["eval_return"][1::2]).all()
    assert learns_the_same(run, upswing.train(Listener, steps=72, **TINY | ALONE | settings))
    assert upswing.evaluate(tmp_path, episodes=3).lengths == [5] * 3
    assert upswing.check(Listener, 50, num_envs=1, **settings).ok and not upswing.check(Listener, 50, **settings).ok


@pytest.mark.parametrize("saves", [True, False])
def test_a_team_is_taken_back_as_it_was_lent(saves, monkeypatch):
    if not saves:
        monkeypatch.delattr(Relay, "upswing_get_state")
    source, rng = source_of(Relay), np.random.default_rng(0)
    pool = LendablePool(make_copies(source, 1))
    observation, times = pool.reset([0]), []
    for _ in range(7):
        pool.lend().reset([8])
        observation = pool.step(random_group_actions(source.groups, observation, rng)).observations
        times.append(observation["runner"]["observation"][1, 0])
    assert times == [1, 2, 3, 4, 0, 1, 2]


def test_a_lone_copy_that_cannot_be_put_back_drops_its_episode(caplog):
    class Drifting(Counter):
        calls = 0

        def observe(self):
            self.calls += 1
            return np.float32([self.calls])

    run = upswing.train(Drifting, steps=48, env_kwargs={"length": 5}, **EVALUATED | ALONE)
    # The step after the evaluation at 24 is padding, so the episode that had begun at 20 is in no row.
    assert run.metrics["step"].tolist()[:3] == [12, 24, 35]
    assert set(run.metrics["episode_return"]) == {15}
    assert "each evaluation ends the training episode" in caplog.text


def test_live_copies_never_share_an_index():
    live, most = set(), []

    class Numbered(Counter):
        def __init__(self, copy_index):
            super().__init__()
            assert copy_index not in live
            live.add(copy_index)
            most.append(len(live))
            self.close = lambda: live.remove(copy_index)

    upswing.train(gymnasium.envs.registration.EnvSpec("Numbered-v0", Numbered), steps=24, **EVALUATED)
    assert (max(most), live) == (4, set())


@pytest.mark.parametrize(
    ("made", "settings", "calls"),
    [(True, {}, (1, 1, 1)), (False, ALONE, (1, 1, 1)), (False, {"num_envs": 8}, (11, 7, 18))],
)
def test_the_start_of_a_run_makes_resets_and_steps_no_more_than_it_must(made, settings, calls):
    counts = collections.Counter()

    class Rig(Counter):
        def __init__(self):
            counts["made"] += 1
            super().__init__(length=-1)

        def observe(self):
            counts["step" if self.count else "reset"] += 1
            return super().observe()

    with contextlib.ExitStack() as resources:
        config = resolve_config({"env": Rig() if made else Rig, "workers": 0, **settings})
        open_engine(config, resources, resuming=False)
    assert (counts["made"], counts["reset"], counts["step"]) == calls
