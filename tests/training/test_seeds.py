import os
import sys

import gymnasium
import jax
import numpy as np
import pytest
from fake_envs import TINY, Counter
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from small_runs import ROLLOUT, SMALL, same_arrays, train_small
from thermostat import Thermostat

import upswing
from upswing.core.seeding import Stream, env_seeds, stream_key
from upswing.jobs.job import SeedResult
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.config_file import read_config
from upswing.storage.metrics import read_metrics
from upswing.storage.tensors import write_tensors


def train_seeds(env="Pendulum-v1", rollouts=2, **settings):
    return upswing.train_seeds(env, steps=rollouts * ROLLOUT, **{**SMALL, "progress": False, **settings})


def test_each_seed_is_the_run_that_it_would_be_alone(tmp_path):
    results = train_seeds(seeds=3, seed=4, out=tmp_path, score_episodes=2)
    assert [result.folder for result in results] == [tmp_path / f"seed-{seed}" for seed in (4, 5, 6)]
    for result in results:
        alone = train_small(rollouts=2, seed=result.seed, score_episodes=2)
        assert same_arrays(upswing.load_policy(result.folder), alone.policy)
        assert result.score == alone.score
    with pytest.raises(upswing.UpswingError, match="already holds"):
        train_seeds(seeds=2, seed=3, out=tmp_path)
    assert not (tmp_path / "seed-3").exists()


def test_vmapped_seeds_match_single_runs_and_one_diverging_stops_no_other(tmp_path):
    for result in train_seeds(rollouts=1, seeds=3, out=tmp_path, vmap=True):
        alone = train_small(rollouts=1, seed=result.seed).policy
        for ours, theirs in zip(*map(jax.tree.leaves, (upswing.load_policy(result.folder), alone)), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
    path, header, tensors = Checkpoint.read(tmp_path / "seed-1" / "checkpoint.safetensors")
    tensors["learner.all.algorithm.optimisers.main.mean"] *= np.nan
    write_tensors(path, "checkpoint", 1, header, tensors)
    results = upswing.resume_seeds(tmp_path, 3 * ROLLOUT, vmap=True, progress=False)
    assert [bool(result.error) for result in results] == [False, True, False]
    assert "diverged" in results[1].error
    steps = [Checkpoint.read(result.folder / "checkpoint.safetensors").header["step"] for result in results]
    assert steps == [3 * ROLLOUT, ROLLOUT, 3 * ROLLOUT]


def test_a_seed_that_raises_or_crashes_stops_no_other(tmp_path):
    raising, crashing = (env_seeds(stream_key(seed, Stream.RESET), 1)[0] for seed in (0, 1))

    class Fragile(Thermostat):
        def reset(self, *, seed=None, options=None):
            if seed == raising:
                raise ValueError("no licence")
            if seed == crashing:
                os._exit(7)
            return super().reset(seed=seed)

    results = train_seeds(Fragile, seeds=3, out=tmp_path)
    assert "no licence" in results[0].error
    assert "exited with code 7" in results[1].error
    assert results[2].error is None
    assert (results[2].folder / "policy.safetensors").exists()


def test_seeds_cannot_share_an_instance(tmp_path):
    with pytest.raises(upswing.UpswingError, match="Each seed needs its own"):
        upswing.train_seeds(Thermostat(), seeds=2, out=tmp_path)


def test_workers_get_an_id_that_the_script_registered_and_the_code_of_the_launch(tmp_path, monkeypatch):
    class Doubled(gymnasium.RewardWrapper):
        def reward(self, reward):
            return 2 * reward

    class Mine(Counter):
        pass

    for kind in (Mine, Doubled):
        monkeypatch.setattr(sys.modules["__main__"], kind.__name__, kind, raising=False)
    wrappers = (WrapperSpec("Doubled", "__main__:Doubled", {}),)
    spec = EnvSpec("Mine-v0", "__main__:Mine", kwargs={"pay": 5}, additional_wrappers=wrappers)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    # Importing this file changes it, before any seed's process has started.
    (exam := tmp_path / "exam.py").write_text(
        "import pathlib, fake_envs\n"
        "def make():\n"
        "    return fake_envs.Counter(pay=3)\n"
        "pathlib.Path(__file__).write_text('raise ValueError')"
    )
    settings = TINY | {"steps": 24, "score_episodes": 1, "eval_env": f"{exam}:make"}
    (result,) = upswing.train_seeds(spec.id, seeds=1, out=tmp_path / "out", **settings)
    assert (result.error, result.score) == (None, 3 * 6)
    assert read_metrics(result.folder).arrays()["episode_return"].tolist() == [2 * 5 * 6]
    assert read_config(result.folder / "config.toml")["env"] == "Mine-v0"
    with pytest.raises(upswing.UpswingError, match=r"exam\.py changed"):
        upswing.resume_seeds(tmp_path / "out", 48)


def test_a_seed_that_found_its_port_taken_runs_again_alone(tmp_path, monkeypatch, caplog):
    class OnePort:
        """An executor in which only the first of the runs under way can make its env."""

        def __init__(self, slots):
            self.slots, self.results = 2, []

        def submit(self, job):
            folder = job.folder
            taken = SeedResult(folder, error="Making Port failed with OSError: Address already in use.")
            self.results.append(taken if self.results else SeedResult(folder, 1.0))

        def collect(self, on_progress):
            return self.results.pop()

        def close(self):
            pass

    monkeypatch.setattr("upswing.jobs.runner.LocalExecutor", OnePort)
    assert [result.score for result in train_seeds(seeds=3, out=tmp_path, vmap=False)] == [1, 1, 1]
    assert "side by side" in caplog.text and "copy_index" in caplog.text
