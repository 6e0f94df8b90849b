import contextlib

import numpy as np
import pytest
from fake_copies import BreaksOnce
from fake_envs import TINY, Faulty, collector_for, counter_policy, make_copies, source_of
from fake_teams import Relay

import upswing
from upswing.collect.collector import Episodes, follow_episodes
from upswing.core.errors import EnvError, SettingError
from upswing.core.seeding import Stream, stream_key
from upswing.envs.random_actions import random_group_actions


@pytest.mark.parametrize(
    ("fault", "workers", "cause"),
    [("raise", 0, "licence server"), ("crash", None, "killed by signal 9"), ("hang", None, "stalled")],
)
def test_a_restart_drops_one_episode_and_is_counted(fault, workers, cause, tmp_path):
    arguments = {"fuse": str(tmp_path / "fuse"), "fault": fault, "at": 15, "length": 20}
    source = source_of(BreaksOnce, env_restarts=1, workers=workers, worker_timeout=2.0, env_kwargs=arguments)
    policy, key = counter_policy(), stream_key(0, Stream.COLLECT)
    with contextlib.closing(collector_for(source, {"all": policy}, 2, 12)) as collector:
        state, running, results, returns = collector.start(key), Episodes.begin(2), [], []
        (tmp_path / "fuse").touch()
        for index in range(3):
            results.append(collector.collect({"all": policy}, state, key, 24 * index))
            state, (finished, running) = results[-1].state, follow_episodes(running, results[-1].rollouts["all"])
            returns.append(finished.returns.tolist())
    assert sorted(results[1].rollouts["all"].valid.T.tolist()) == [[False] * 3 + [True] * 9, [True] * 12]
    assert returns == [[], [210], [210]]
    assert [result.info["env_restarts"] for result in results] == [0, 1, 0]
    (line,) = results[1].warnings
    assert line.startswith("BreaksOnce (copy") and "after step 24" in line and cause in line


def test_an_evaluation_plays_another_episode_and_the_run_counts_it(tmp_path, caplog):
    def arm(update):
        if update.step == 24:
            (tmp_path / "fuse").touch()

    class OnlyScoring(BreaksOnce):
        def __init__(self):
            super().__init__(tmp_path / "fuse")

    settings = TINY | {"eval_every": 24, "eval_episodes": 3, "env_restarts": 1, "callback": arm}
    run = upswing.train("fake_envs:Counter", steps=72, eval_env=OnlyScoring, **settings)
    assert (run.metrics["eval_return"].tolist(), run.metrics["env_restarts"].tolist()) == ([6] * 3, [0, 0, 1])
    assert caplog.text.count("failed in an evaluation") == 1


def test_a_score_says_that_an_episode_was_replaced(tmp_path, caplog):
    (tmp_path / "fuse").touch()
    arguments = {"fuse": str(tmp_path / "fuse"), "at": 8, "length": 9}
    result = upswing.evaluate(counter_policy(), BreaksOnce, 3, env_restarts=1, workers=0, env_kwargs=arguments)
    assert (result.returns, result.restarts) == ([45] * 3, 1)
    assert "1 replaced after a restart" in str(result) and "restart 1 of 1" in caplog.text


def test_a_rollout_that_is_all_dropped_teaches_nothing_and_restarts_run_out():
    settings = TINY | {"num_envs": 1, "env_restarts": 2, "env_kwargs": {"fault": "raise", "at": 12}}
    steps = []
    with pytest.raises(EnvError, match=r"the solver gave up.*env_restarts \(2\) are used up"):
        upswing.train(Faulty, steps=24, callback=lambda update: steps.append(update.step), **settings)
    assert steps == [0, 0]


def test_a_broken_contract_is_no_ground_for_a_restart():
    with pytest.raises(EnvError, match="'observation' has shape"):
        upswing.train(Faulty, steps=24, env_restarts=9, env_kwargs={"fault": "shape", "at": 9}, **TINY)
    with pytest.raises(SettingError, match="env_restarts needs"):
        upswing.train(Faulty("raise"), steps=24, **TINY | {"num_envs": 1, "env_restarts": 1})


def test_every_agent_of_a_broken_env_drops_its_episode():
    class Stumbling(Relay):
        def step(self, actions):
            raise OSError

    source = source_of(Stumbling, env_restarts=1)
    pool = make_copies(source, 1)
    step = pool.step(random_group_actions(source.groups, pool.reset([0]), np.random.default_rng(0)))
    runners = step.groups["runner"]
    assert (step.dropped.tolist(), (runners.truncated & ~runners.valid).tolist()) == ([True], [True, True])


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_simulator_that_raises_is_told_of_restarts(lanes):
    with pytest.raises(EnvError, match=r"the solver gave up.*--env-restarts"):
        upswing.train(Faulty, steps=48, env_kwargs={"fault": "raise", "at": 12}, **TINY | {"num_envs": lanes})
