import contextlib
import enum
import functools
import importlib
import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from fake_envs import TINY, Counter, Noisy, collector_for, counter_policy, placement_of, source_of
from fake_teams import Relay
from small_runs import assert_same_run

import upswing
from upswing.collect.acting import RandomPlayer
from upswing.collect.host import _places
from upswing.collect.runner import play_rounds
from upswing.core.pinned_files import pinned
from upswing.envs.adapters.gymnasium import GymnasiumPool
from upswing.envs.host import placement, spare_workers, workload
from upswing.envs.host.workload import StepTime, Workload, best_shard_count


@pytest.mark.parametrize(
    ("env", "settings", "arrangement"),
    [(Noisy, {}, (1, True)), (Noisy, {"env_restarts": 1}, (2, False)), (Relay, {}, (1, True))],
    ids=["one shard here", "driven from here", "several agents"],
)
def test_workers_change_nothing_in_a_run(env, settings, arrangement, monkeypatch):
    settings = TINY | {"eval_every": 24, "eval_episodes": 3, "score_episodes": 5} | settings
    alone = upswing.train(env, steps=72, **settings)
    monkeypatch.setattr(placement.Placement, "_choose_workers", lambda *_: arrangement)
    assert_same_run(alone, upswing.train(env, steps=72, **settings))


def test_the_shortcut_of_quiet_steps_changes_nothing_in_a_run(monkeypatch):
    settings = TINY | {"eval_every": 24, "eval_episodes": 3, "score_episodes": 5, "env_kwargs": {"length": 7}}
    step, strides = GymnasiumPool.step, []

    def counted(self, actions, active=None, reflex=None):
        result = step(self, actions, active, reflex)
        strides.append((active is None, result.taken / self.num_envs))
        return result

    class Paid(Counter):
        def step(self, action):
            observation, _, ended, _, _ = super().step(action)
            pay = float(action[0] + self.np_random.normal())
            return observation + action, pay, ended, False, {"pay": pay}

    monkeypatch.setattr(GymnasiumPool, "step", counted)
    quick = upswing.train(Paid, steps=72, **settings)
    assert {is_training for is_training, stride in strides if stride > 1} == {True, False}
    monkeypatch.setattr(GymnasiumPool, "step", lambda self, actions, active=None, _=None: step(self, actions, active))
    slow = upswing.train(Paid, steps=72, **settings)
    assert_same_run(quick, slow)
    assert quick.evaluation.lengths == [7] * 5


def test_a_spare_worker_takes_on_what_changed_after_it_started(tmp_path, monkeypatch):
    class Placed(Counter):
        def observe(self):
            is_placed = os.environ["PLANT"] == str(Path.cwd()) == sys.path[0]
            return np.float32([os.getpid() * is_placed * importlib.import_module("spare_gain").GAIN])

    monkeypatch.setattr(spare_workers, "available_cores", lambda: 2)
    with spare_workers.spare_workers("plant.py:Plant") as start:
        start()
        start()
        taken, unused = (child.process for child in spare_workers._spares)
        monkeypatch.setenv("PLANT", str(tmp_path))
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        (file := tmp_path / "spare_gain.py").write_text("GAIN = 1")
        with pinned([file]):
            file.write_text("GAIN = 0")
            with contextlib.closing(placement_of(source_of(Placed, workers=1)).make_copies(1)) as pool:
                assert pool.reset([0])["all"]["observation"].item() == taken.pid
        monkeypatch.setenv("OMP_NUM_THREADS", "37")
        assert spare_workers.take_spare() is None
    assert unused.poll() is not None


@pytest.mark.parametrize(("env", "cores"), [("Pendulum-v1", 2), ("HalfCheetah-v5", 1)])
def test_no_spare_starts_for_a_compiled_task_or_on_one_core(env, cores, monkeypatch):
    monkeypatch.setattr(spare_workers, "available_cores", lambda: cores)
    with spare_workers.spare_workers(env) as start:
        start()
        assert spare_workers.take_spare() is None


@pytest.mark.parametrize("env_restarts", [0, 1])
def test_no_copy_waits_for_another_within_a_rollout(env_restarts, tmp_path):
    class Waiting(Counter):
        """The copy that first makes a step holds its second until the other has taken all twelve."""

        def step(self, action):
            if self.count == 0 and (tmp_path / "armed").exists():
                with contextlib.suppress(FileExistsError):
                    (tmp_path / "first").mkdir()
                    self.waits = True
            while self.count == 1 and hasattr(self, "waits") and not (tmp_path / "done").exists():
                time.sleep(0.01)
            if self.count == 11:
                (tmp_path / "done").touch()
            return super().step(action)

    source = source_of(Waiting, workers=2, env_restarts=env_restarts, env_kwargs={"length": -1}, worker_timeout=30)
    policies, key = {"all": counter_policy()}, np.uint32([0, 1])
    with contextlib.closing(collector_for(source, policies, 2, 12)) as collector:
        state = collector.start(key)
        (tmp_path / "armed").touch()
        assert collector.collect(policies, state, key, 0).rollouts["all"].valid.all()


@pytest.mark.parametrize(
    ("step", "work", "cores", "shards"),
    [
        (StepTime(45e-6), Workload(100_000, 256), 2, 2),
        (StepTime(45e-6), Workload(100_000, 256), 1, 1),
        (StepTime(45e-6), Workload(100_000, 256), 64, 16),
        (StepTime(45e-6), Workload(10_000, 256), 2, 1),
        (StepTime(30e-6), Workload(10**7, 1), 2, 1),
        (StepTime(5e-6), Workload(100_000, 256), 2, 1),
        (StepTime(1e-2), Workload(100_000, 1), 2, 2),
        (StepTime(1e-2, cores=0.01), Workload(100_000, 256), 1, 16),
    ],
)
def test_a_worker_is_started_only_where_it_pays(step, work, cores, shards, monkeypatch):
    monkeypatch.setattr(workload, "available_cores", lambda: cores)
    monkeypatch.setattr(workload, "available_memory", lambda: 10**11)
    assert best_shard_count(step, work, 16) == shards


@pytest.mark.parametrize(("least_seconds", "in_workers"), [(0, [0, 0, 1, 1]), (6e-4, [0] * 4)])
def test_this_process_steps_its_share_of_quick_copies(least_seconds, in_workers, monkeypatch):
    parent = os.getpid()

    class Placed(Counter):
        def observe(self):
            return np.float32([os.getpid() != parent])

    monkeypatch.setattr(workload, "available_cores", lambda: 2)
    monkeypatch.setattr(placement, "time_steps", lambda *_: StepTime(1e-4))
    placed = placement_of(source_of(Placed, workers=None), least_seconds=least_seconds)
    with contextlib.closing(placed.make_copies(4, Workload(100_000, 256))) as pool:
        assert pool.reset([0] * 4)["all"]["observation"][:, 0].tolist() == in_workers


def test_a_simulator_that_waits_is_seen_to():
    class Sleepy(Counter):
        def step(self, action):
            time.sleep(0.03)
            return super().step(action)

    assert placement_of(source_of(Sleepy, workers=None))._choose_workers(16, Workload(100_000, 256)) == (16, False)


def test_a_few_episodes_are_spread_over_the_copies():
    assert _places(12, 10, spread=True)[9:] == [(0, 9), (1, 4), (1, 9)]
    assert _places(2, 10, spread=False) == [(0, 0), (0, 1)]


def test_a_worker_leaves_its_task_and_closes_its_envs_when_the_pool_is_closed(tmp_path):
    parent = os.getpid()

    class Interrupted(Counter):
        def step(self, action):
            if os.getpid() == parent:
                raise KeyboardInterrupt
            return super().step(action)

        def close(self):
            (tmp_path / str(os.getpid() == parent)).touch()

    placed = placement_of(source_of(Interrupted, env_kwargs={"length": -1}))
    placed._choose_workers = lambda *_: (1, True)
    players = {"all": RandomPlayer(placed.env.spec.action)}
    with pytest.raises(KeyboardInterrupt), contextlib.closing(placed.make_copies(2)) as pool:
        pool._shards[1].close = functools.partial(pool._shards[1].close, patience=60)
        pool.run(lambda envs: functools.partial(play_rounds, placed.env.groups, players, [[0]], 10**9, None))
    assert (tmp_path / "False").exists()


@pytest.mark.parametrize("is_patched", [False, True])
def test_workers_are_given_up_if_they_miss_a_change_to_the_envs_class(is_patched, monkeypatch, caplog):
    if is_patched:
        monkeypatch.setattr(Noisy, "step", lambda self, action: (np.float32([7]), 1.0, False, False, {}))
    monkeypatch.setattr(workload, "available_cores", lambda: 2)
    monkeypatch.setattr(placement, "time_steps", lambda *_: StepTime(1e-4))
    placed = placement_of(source_of(Noisy, workers=None))
    with contextlib.closing(placed.open_pool(4, Workload(100_000, 256))) as pool:
        assert (pool.has_workers, "no workers are used" in caplog.text) == (not is_patched, is_patched)


def test_a_worker_plays_agents_whose_ids_are_of_a_scripts_own_class():
    class Side(enum.Enum):
        NORTH = 0

    class Solo(Relay):
        possible_agents = [Side.NORTH]

        def reset(self, seed=None, options=None):
            self.time, self.agents = 0, [Side.NORTH]
            return self.observe(self.agents), {}

        def step(self, actions):
            self.agents = []
            return self.observe(actions), {Side.NORTH: 4.0}, {Side.NORTH: True}, {}, {}

    placed = placement_of(source_of(Solo, workers=1))
    groups = placed.env.groups
    players = {name: RandomPlayer(group.spec.action) for name, group in groups.by_name.items()}
    with contextlib.closing(placed.make_copies(1)) as pool:
        played = pool.run(lambda envs: functools.partial(play_rounds, groups, players, [[0]], 5, None))
    assert played[0][0][0][0] == 4


def test_a_worker_gets_the_constants_that_a_script_has_changed(tmp_path, monkeypatch):
    (tmp_path / "late_gains.py").write_text("import os\nGAINS, PROCESS = {'late': 1}, 0\nPROCESS += os.getpid()\n")
    (tmp_path / "late_plant.py").write_text(
        "import os, gymnasium, numpy as np, late_gains\n"
        "class Plant(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(2)\n"
        "    length: int = 8\n"
        "    def reset(self, seed=None, options=None):\n"
        "        self.time = 0\n"
        "        return 0, {}\n"
        "    def step(self, action):\n"
        "        assert late_gains.PROCESS == os.getpid()\n"
        "        self.time += 1\n"
        "        return 0, late_gains.GAINS['late'] * (self.time > 6), False, self.time == self.length, {}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    plant = importlib.import_module("late_plant")
    plant.Plant.length, plant.late_gains.GAINS["late"] = np.int64(10), 3
    assert upswing.evaluate("random", plant.Plant, 2, workers=1).returns == [12, 12]
