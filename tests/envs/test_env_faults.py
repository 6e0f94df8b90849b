import contextlib
import subprocess
import sys
import time

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from fake_envs import TINY, Faulty, counter_policy, make_copies, source_of
from fake_jax_envs import JaxCounter
from gymnasium.vector import SyncVectorEnv

import upswing
from upswing.core.errors import EnvError
from upswing.jobs.job import Job
from upswing.jobs.local import LocalExecutor
from upswing.storage.checkpoint import Checkpoint
from upswing.storage.config_file import write_config
from upswing.storage.run_folder import CHECKPOINT, CONFIG
from upswing.training.config import resolve_config


def assert_saved_before_step_100(folder):
    """Eight rollouts of 12 steps in 2 envs are whole."""
    assert Checkpoint.read(folder / CHECKPOINT).header["step"] == 192
    assert np.isfinite(upswing.load_policy(folder).act([1.0])).all()


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ("nan reward", "'reward' is nan"),
        ("nan observation", "'observation' holds nan"),
        ("infinite observation", "'observation' holds inf"),
        ("shape", r"'observation' has shape \(2,\), but its space has shape \(1,\)"),
        ("old api", "4 values.*old Gym API"),
        ("two rewards", "'reward' must be one number"),
        ("no info", "info is a NoneType"),
        ("raise", r"RuntimeError: the solver gave up \(.*fake_envs.py, line"),
    ],
)
def test_a_host_fault_names_the_env_step_and_field(fault, problem, tmp_path):
    with pytest.raises(EnvError, match=rf"Faulty \(copy 0\) failed at step 199 \(step 100 of that copy\): .*{problem}"):
        upswing.train(Faulty, steps=1000, out=tmp_path, env_kwargs={"fault": fault}, **TINY)
    assert_saved_before_step_100(tmp_path)


@pytest.mark.parametrize("field", ["reward", "observation"])
def test_a_compiled_fault_names_the_env_step_and_field(field, tmp_path):
    env = JaxCounter(length=-1, spoil=field)
    with pytest.raises(EnvError, match=rf"JaxCounter \(copy 0\) .* 199 \(step 100 of that copy\): '{field}' .* nan"):
        upswing.train(env, steps=1000, out=tmp_path, **TINY)
    assert_saved_before_step_100(tmp_path)


def test_a_fault_in_a_vector_env_names_the_copy():
    env = SyncVectorEnv([lambda: Faulty("nan reward", at=-1), lambda: Faulty("nan reward")])
    with pytest.raises(EnvError, match=r"\(copy 1\) failed at step 200 .*'reward' is nan"):
        upswing.train(env, steps=1000, **TINY)


@pytest.mark.parametrize(
    ("env", "field"),
    [
        (Faulty("nan reward"), "reward"),
        (Faulty("nan observation"), "observation"),
        (JaxCounter(length=-1, spoil="reward"), "reward"),
        (JaxCounter(length=-1, spoil="observation"), "observation"),
    ],
)
def test_a_fault_in_an_evaluation_names_the_step_and_field(env, field):
    with pytest.raises(EnvError, match=rf"failed at step 100 of an evaluation episode: '{field}' .* nan"):
        upswing.evaluate(counter_policy(), env, episodes=1, max_steps=200)


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (lambda state: (state, jnp.zeros(2), 0, False, False), r"'observation' has shape \(2,\)"),
        (lambda state: (state, jnp.zeros(1), jnp.zeros(3), False, False), r"'reward' has shape \(3,\)"),
        (lambda state: (state, jnp.zeros(1), 0, False), r"must be \(state, observation, reward, terminated, truncated"),
        (lambda state: (jnp.zeros(2), jnp.zeros(1), 0, False, False), "states of different forms"),
        (lambda state: (state, jnp.zeros(1), 1 if state > 0 else 0, False, False), "TracerBoolConversionError"),
    ],
)
def test_a_jax_env_of_the_wrong_form_is_refused_before_any_write(step, problem, tmp_path):
    class Wrong(JaxCounter):
        def step(self, key, state, action):
            return step(state)

    with pytest.raises(EnvError, match=f"Wrong failed while being traced: .*{problem}"):
        upswing.train(Wrong, steps=24, out=tmp_path / "run", **TINY)
    assert not (tmp_path / "run").exists()


def workers_in(folder):
    return [int(path.name) for path in folder.iterdir()]


@pytest.mark.parametrize(
    ("fault", "problem"),
    [("raise", "the solver gave up"), ("exit", "exited with code 7"), ("stall", "stalled.*worker_timeout")],
)
def test_a_failing_worker_gives_its_cause_and_leaves_no_process(fault, problem, tmp_path):
    pids = tmp_path / "pids"
    pids.mkdir()
    settings = TINY | {"workers": 2, "worker_timeout": 3.0, "env_kwargs": {"fault": fault, "pids": str(pids)}}
    with pytest.raises(EnvError, match=f"Faulty.* failed at step 199 .*{problem}"):
        upswing.train(Faulty, steps=1000, out=tmp_path / "run", **settings)
    workers = set(workers_in(pids)) - {psutil.Process().pid}
    assert len(workers) == 2
    assert not any(map(psutil.pid_exists, workers))
    assert_saved_before_step_100(tmp_path / "run")


PARENT = """
import sys
import numpy as np
from fake_envs import Faulty, make_copies, source_of

pool = make_copies(source_of(Faulty, workers=2, env_kwargs={"fault": "freeze", "at": 2, "pids": sys.argv[1]}), 2)
pool.reset([0, 1])
actions = {"all": {"action": np.zeros((2, 1), np.float32)}}
pool.step(actions)
pool.step(actions, np.array([True, False]))
"""


def test_busy_and_idle_workers_and_their_solvers_end_when_their_parent_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path], stdout=subprocess.PIPE, text=True) as parent:
        workers = []
        try:
            assert parent.stdout.readline() == "stalling\n"
            workers = [psutil.Process(pid) for pid in workers_in(tmp_path)]
            assert len(workers) == 4
            parent.kill()
            # The workers hold the pipe too, so it closes only when they have gone.
            assert parent.communicate(timeout=60)[0] == ""
        finally:
            for process in (parent, *workers):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        for _ in range(600):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        process.kill()
        return False
    return True


def test_a_stalled_workers_solvers_end_with_it(tmp_path):
    arguments = {"fault": "freeze", "at": 1, "pids": str(tmp_path)}
    source = source_of(Faulty, workers=1, worker_timeout=2.0, env_kwargs=arguments)
    with contextlib.closing(make_copies(source, 1)) as pool:
        pool.reset([0])
        with pytest.raises(EnvError, match="stalled"):
            pool.step({"all": {"action": np.zeros((1, 1), np.float32)}})
    assert [has_ended(pid) for pid in workers_in(tmp_path)] == [True] * 3


def test_a_run_whose_own_process_hangs_or_crashes_ends_and_names_the_env(tmp_path):
    with contextlib.closing(LocalExecutor(2)) as pool:
        for fault in ("stall", "exit"):
            settings = TINY | {"env": "fake_envs:Faulty", "env_kwargs": {"fault": fault, "at": 2}, "worker_timeout": 1}
            del settings["progress"]
            write_config(tmp_path / fault / CONFIG, resolve_config(settings).stored())
            pool.submit(Job(tmp_path / fault))
        errors = sorted(pool.collect(lambda runs: None).error for _ in range(2))
    assert errors[0].startswith("Faulty stalled: no answer in 1 s.")
    assert errors[1] == "Its process exited with code 7 inside Faulty."


CRASH = """
import os, sys
from upswing.core.watchdog import SimulatorCall

with SimulatorCall("Boiler", 1):
    if sys.argv[1] == "inside":
        os._exit(3)
os._exit(3)
"""


def test_a_process_that_dies_inside_an_env_has_it_named():
    inside, outside = (
        subprocess.run([sys.executable, "-c", CRASH, where], capture_output=True, text=True).stderr
        for where in ("inside", "outside")
    )
    assert inside.startswith("upswing: the process died inside Boiler.")
    assert outside == ""


def test_an_env_that_cannot_be_sent_to_a_worker_is_explained(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.raises(EnvError, match=r"cannot be sent.*workers=0"):
        make_copies(source_of(Faulty, workers=2, env_kwargs={"fault": log}), 2)
