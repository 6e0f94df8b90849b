"""The choice of device. Most of these tests let the CPU pose as a GPU, and the last few need a real one."""

import contextlib
import multiprocessing
import os
import sys
from types import SimpleNamespace
from unittest import mock

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from small_runs import ROLLOUT, ROOT, SMALL, THERMOSTAT, python, same_arrays, stop_at, train_small

import upswing
from upswing.collect.collector import Collected
from upswing.core import devices
from upswing.core.child import Child
from upswing.core.clock import Clock
from upswing.core.rollout import Rollout
from upswing.core.spaces import Layout
from upswing.envs.open import open_env
from upswing.jobs import local
from upswing.jobs.job import Job, SeedResult
from upswing.jobs.seed_slices import Fetcher, SeedSlice
from upswing.learning.learner import Learned, LearnerState
from upswing.maths.kernels import affine, convolve, normalised_relu, tanh, tile_rows
from upswing.storage.config_file import read_config, write_config
from upswing.training.config import resolve_config
from upswing.training.footprint import suits_a_gpu

needs_gpu = pytest.mark.skipif("not devices.gpus()", reason="JAX finds no GPU.")
needs_no_gpu = pytest.mark.skipif("devices.gpus()", reason="JAX finds a GPU.")


class Pictures(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros((16, 16, 3), np.uint8), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


@needs_no_gpu
def test_asking_for_a_missing_gpu_is_one_error_and_writes_nothing(tmp_path):
    message = "device is gpu, but JAX finds no GPU.*set device to cpu"
    with pytest.raises(upswing.UpswingError, match=message):
        train_small(device="gpu", out=tmp_path / "run")
    with pytest.raises(upswing.UpswingError, match=message):
        upswing.train_seeds("Pendulum-v1", seeds=2, device="gpu", out=tmp_path / "seeds")
    assert not any(tmp_path.iterdir())
    with pytest.raises(upswing.UpswingError, match=message):
        upswing.study({"envs": ["Pendulum-v1"], "variants": {"ppo": {"algo": "ppo"}}}, tmp_path, device="gpu")


@needs_no_gpu
def test_a_run_from_a_gpu_resumes_without_one(tmp_path, caplog):
    train_small(rollouts=2, out=tmp_path, callback=stop_at(1))
    write_config(tmp_path / "config.toml", read_config(tmp_path / "config.toml") | {"device": "gpu"})
    with pytest.raises(upswing.UpswingError, match="finds no GPU"):
        upswing.resume(tmp_path, device="gpu")
    resumed = upswing.resume(tmp_path, progress=False)
    assert "goes on on the CPU" in caplog.text and not resumed.warnings
    assert same_arrays(resumed.policy, train_small(rollouts=2).policy)


@pytest.mark.parametrize(
    ("settings", "suits"),
    [
        ({}, False),
        ({"algo": "penalty-ppo-replay"}, False),
        ({"num_envs": 128}, True),
        ({"num_envs": 128, "backend": "gymnasium"}, False),
        ({"hidden_sizes": (256, 256), "minibatch_size": 256}, True),
        ({"env": Pictures}, True),
        ({"env": Pictures, "convolve": False}, False),
    ],
)
def test_auto_takes_a_gpu_only_for_large_operations(settings, suits):
    config = resolve_config({"env": "Pendulum-v1"} | settings)
    with contextlib.closing(open_env(config.env, config.env_settings)) as env:
        assert suits_a_gpu(config, env) == suits


def test_a_gpu_gets_plain_operations_with_the_same_values(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape).astype("f") / 4 for shape in ((2, 11, 10, 3), (48, 12), 12, (12, 2), 2)]

    def network(x, kernel, first_bias, weight, bias):
        hidden = tanh(convolve(x, kernel, first_bias, 4, 2)).reshape(-1, 12)
        return (affine(normalised_relu(tile_rows(hidden, 2)), weight, bias) ** 2).mean()

    gradient = jax.jit(jax.grad(network, range(5)))
    on_cpu = gradient(*arrays)
    monkeypatch.setattr(devices, "_is_gpu", lambda device: True)
    with devices.computing_on(devices.find_gpu("gpu")):
        text, on_gpu = gradient.lower(*arrays).as_text(), gradient(*arrays)
    assert all(word in text for word in ("convolution", "stablehlo.tanh", "HIGHEST")) and "barrier" not in text
    for ours, theirs in zip(on_gpu, on_cpu, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_child_has_the_users_jax_settings_and_no_gpu(tmp_path, monkeypatch):
    (tmp_path / "settings_child.py").write_text(
        "def serve(connection):\n    import jax\n    connection.send(jax.config.values)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("warn"):
        child = Child("settings_child")
    with contextlib.ExitStack() as resources:
        resources.callback(child.stop, 0)
        values = child.connection.recv()
    names = "enable_x64", "default_matmul_precision", "numpy_rank_promotion", "debug_nans", "platforms"
    assert [values[f"jax_{name}"] for name in names] == [True, "highest", "warn", False, "cpu"]


def test_each_gpu_gets_one_process_and_other_jobs_get_none(tmp_path, monkeypatch):
    launched = []

    class Process:
        def __init__(self, module, **variables):
            self.card, self.jobs = variables.get("CUDA_VISIBLE_DEVICES"), []
            launched.append(self)

        def send(self, message):
            self.jobs.append(message[0].name)

    cards = [SimpleNamespace(local_hardware_id=index) for index in range(2)]
    monkeypatch.setattr(local, "gpus", lambda: cards)
    monkeypatch.setattr(local, "find_gpu", lambda device: cards[0])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    executor = local.LocalExecutor(8, Process)
    for name, device in zip("abcde", ("auto", "cpu", "gpu", "gpu", "gpu"), strict=True):
        write_config(tmp_path / name / "config.toml", {"device": device})
        executor.submit(Job(tmp_path / name))
    assert [(x.card, x.jobs) for x in launched] == [(None, ["a"]), (None, ["b"]), ("5", ["c"]), ("3", ["d"])]
    del executor._busy[launched[0]], executor._busy[launched[3]]
    executor._dispatch()
    assert [x.jobs for x in launched] == [["a"], ["b"], ["c"], ["d", "e"]]


def test_a_worker_is_replaced_once_it_has_grown(tmp_path, monkeypatch):
    launched, gigabytes = [], iter([1.0, 1.2, 1.4, 2.0, 2.2])

    class Process:
        def __init__(self, module, **variables):
            (self.connection, self.inside), self.jobs, self.stop = multiprocessing.Pipe(), [], mock.Mock()
            launched.append(self)

        def send(self, message):
            self.jobs.append(message[0].name)
            self.inside.send(SeedResult(message[0]))

    monkeypatch.setattr(local, "_resident_bytes", lambda child: next(gigabytes) * 1e9)
    executor = local.LocalExecutor(1, Process)
    for name in "abcde":
        executor.submit(Job(tmp_path / name, {"device": "cpu"}))
    assert [executor.collect(None).folder.name for _ in range(5)] == list("abcde")
    assert [(x.jobs, x.stop.called) for x in launched] == [(["a", "b", "c"], True), (["d", "e"], False)]


def test_vmapped_seeds_fetch_observations_only_to_name_a_fault():
    layout = Layout.of(spaces.Dict(x=spaces.Box(-9, 9, (2,)), k=spaces.Discrete(3)), "observation")
    view = {"x": np.zeros((4, 5, 3, 2), "f"), "k": np.zeros((4, 5, 3), "i")}
    final = {name: array.copy() for name, array in view.items()}
    view["x"][1, 4, 2, 0], final["x"][2, 0, 1, 1], final["k"][3, 2, 0] = np.nan, -np.inf, 3
    rollout = Rollout(view, (), None, None, None, None, final, None)
    learned = Learned(LearnerState(None, np.arange(4.0, dtype="f"), {}), {}, None, np.ones(4, bool))
    fetcher = Fetcher(layout, False, Clock())
    fetched = fetcher.fetch(*jax.device_put((Collected(None, {"all": rollout}, {}), {"all": learned})))
    faults = []
    for seed in range(4):
        scanned, updates = fetcher.of_seed(fetched, seed)
        own, optimiser = scanned.rollouts["all"], updates["all"].state.algorithm
        assert isinstance(optimiser, SeedSlice) and np.asarray(optimiser) == seed
        assert isinstance(own.observation["x"], SeedSlice) == (seed > 0)
        faults.append(layout.find_fault(own.observation) or layout.find_fault(own.final_observation))
    assert [fault and fault[0] for fault in faults] == [None, (4, 2), (0, 1), (2, 0)]


POSING = """
import sys, jax, upswing
from small_runs import ROLLOUT, SMALL
from upswing.core import devices, programs

devices._is_gpu = lambda device: device.id == 1
call, placed = programs.Program.__call__, {}

def noting(program, *arguments):
    result = call(program, *arguments)
    placed[program.jitted.__name__] = {device.id for x in jax.tree.leaves(result) for device in x.devices()}
    return result

programs.Program.__call__ = noting
plain = {"focus": False, "scale_rewards": False, "normalise_observations": False, "score_episodes": 1}
settings = SMALL | plain | {"hidden_sizes": (4,), "seeds": 2, "out": sys.argv[1], "progress": False}
results = upswing.train_seeds("Pendulum-v1", "ppo", 2 * ROLLOUT, **settings)
assert not any(result.error for result in results), results
assert (placed["_iterate"], placed["_play_episodes"]) == ({1}, {0}), placed
"""


@needs_no_gpu
def test_seeds_are_vmapped_on_a_second_device_and_evaluated_on_the_cpu(tmp_path):
    variables = {"JAX_NUM_CPU_DEVICES": "2", "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), *sys.path])}
    ended = python(POSING, tmp_path, env=os.environ | variables)
    assert ended.returncode == 0, ended.stderr


@needs_gpu
def test_a_gpu_matches_the_cpu_up_to_rounding():
    on_gpu, on_cpu = (jax.tree.leaves(train_small(rollouts=1, device=x).policy) for x in ("gpu", "cpu"))
    assert {device for x in on_gpu for device in x.devices()} <= set(devices.gpus())
    for ours, theirs in zip(on_gpu, on_cpu, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("env", ["Pendulum-v1", THERMOSTAT])
def test_a_gpu_resumes_bit_for_bit_in_another_process(env, tmp_path):
    train_small(env, device="gpu", out=tmp_path, callback=stop_at(2))
    ended = python("import sys, upswing; upswing.resume(sys.argv[1], compilation_cache=False)", tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert same_arrays(upswing.load_policy(tmp_path), train_small(env, device="gpu").policy)


@needs_gpu
@pytest.mark.parametrize("vmap", [True, False])
def test_seeds_on_a_gpu_match_single_runs(vmap, tmp_path):
    settings = SMALL | {"device": "gpu", "vmap": vmap, "progress": False}
    for result in upswing.train_seeds("Pendulum-v1", steps=ROLLOUT, seeds=2, out=tmp_path, **settings):
        policies = upswing.load_policy(result.folder), train_small(rollouts=1, seed=result.seed, device="gpu").policy
        for ours, theirs in zip(*map(jax.tree.leaves, policies), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
