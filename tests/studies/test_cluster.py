import concurrent.futures
import contextlib
import json
import signal
import subprocess
import sys

import psutil
import pytest
from small_studies import SETTINGS, results, wait_for, write_project

import upswing

distributed = pytest.importorskip("distributed")
LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler's address, and its two workers by process id. They start in a folder without the user's files."""
    folder = tmp_path_factory.mktemp("cluster")
    with contextlib.ExitStack() as running:

        def start(*words):
            command = [sys.executable, "-m", "dask", *words, *LOCAL]
            process = running.enter_context(subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL))
            running.callback(process.kill)
            return process

        start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        text = wait_for(lambda: "".join(file.read_text() for file in folder.glob("scheduler.json")))
        address = json.loads(text)["address"]
        workers = [start("worker", address, "--nthreads", "1", "--no-nanny") for _ in range(2)]
        yield address, {worker.pid: worker for worker in workers}


def test_a_cluster_that_loses_a_worker_gives_the_local_results(tmp_path, cluster):
    (address, workers), project = cluster, tmp_path / "project"
    file = write_project(project)
    upswing.study(file, tmp_path / "local", workers=1, progress=False)
    (project / "hang").touch()

    def kill_the_worker_in_mid_run():
        (mark,) = wait_for(lambda: list(project.glob("parent-*")))
        workers[int(mark.name.removeprefix("parent-"))].kill()
        # What is run from here on can only come from the copies that were shipped.
        for name in ("slide.py", "physics.py", "goal.txt"):
            (project / name).unlink()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        killed = threads.submit(kill_the_worker_in_mid_run)
        report = upswing.study(file, tmp_path / "remote", scheduler=address, progress=False)
        killed.result()
    assert report.failures == {}
    assert results(tmp_path / "remote") == results(tmp_path / "local")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_the_runs_stop_with_their_study(tmp_path, cluster, how):
    (address, workers), out = cluster, tmp_path / "out"
    file = write_project(tmp_path, seeds=1, variants={})
    (tmp_path / "hang").touch()
    with subprocess.Popen(
        [sys.executable, "-m", "upswing", "study", file, "--out", out, "--scheduler", address]
    ) as study:
        try:
            wait_for((tmp_path / "hanging").exists)
            study.send_signal(how)
            assert study.wait(100) == (130 if how == signal.SIGINT else -how)
        finally:
            study.kill()
    # The simulator would sleep for longer than this waits.
    wait_for(lambda: not any(psutil.Process(worker).children() for worker in workers))
    saved = [json.loads(file.read_text()) for file in out.glob("*/*/seed-0/summary.json")]
    assert [(run["outcome"], run["steps"]) for run in saved] == [("interrupted", 48)] * (how == signal.SIGINT)


def test_tuning_takes_a_client_and_a_class_with_no_file(tmp_path, cluster):
    from fake_envs import Counter

    pytest.importorskip("optuna")

    class Paid(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, 2.0, *rest

    sizes = {"trials": 1, "seeds": 1, "fresh_seeds": 1, "space": {"gamma": [0.5]}}
    with distributed.Client(cluster[0], set_as_default=False) as client:
        tuning = upswing.tune(Paid, out=tmp_path, scheduler=client, progress=False, **sizes, **SETTINGS)
        assert client.status == "running"
    assert [row["mean"] for row in tuning.report.rows] == [6, 6]
