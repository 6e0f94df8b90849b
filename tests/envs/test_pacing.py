import os
import subprocess
import sys
import threading

import psutil
import pytest

from upswing.envs.host import pacing
from upswing.envs.host.pacing import Pacer, swap_cores

needs_two_cores = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="It needs Linux and two cores."
)


def race(monkeypatch, core_speeds, env_speeds, steps=3000):
    """Simulate a task in ticks of a millisecond. Gives its ticks and its swaps."""
    cores, reached, swaps = dict(enumerate(core_speeds, 1)), dict.fromkeys(range(1, len(core_speeds) + 1), 0), []

    def swap(one, other):
        cores[one], cores[other] = cores[other], cores[one]
        swaps.append((one, other))

    monkeypatch.setattr(pacing, "swap_cores", swap)
    pacer, ticks = Pacer({process: lambda process=process: reached[process] for process in reached}), 0
    while min(reached.values()) < steps:
        ticks += 1
        for process, speed in enumerate(env_speeds, 1):
            reached[process] = min(steps, reached[process] + cores[process] * speed)
        pacer.look(ticks / 1000)
    return ticks, len(swaps)


@pytest.mark.parametrize("speeds", [(4, 2), (2, 4), (4, 4, 2), (2, 4, 2, 4)])
def test_a_task_goes_at_the_mean_speed_of_its_cores(monkeypatch, speeds):
    # Left alone, it would take 3000 / 2 ticks.
    ticks, _ = race(monkeypatch, speeds, [1] * len(speeds))
    assert ticks == pytest.approx(3000 * len(speeds) / sum(speeds), rel=0.02)


def test_processes_that_keep_pace_stay_where_they_are(monkeypatch):
    assert race(monkeypatch, (3, 3), (1, 1)) == (1000, 0)


def test_a_process_with_slower_envs_is_seldom_moved(monkeypatch):
    # The leader takes 500 ms, and waits that double from 5 ms fit into that about seven times.
    ticks, swaps = race(monkeypatch, (3, 3), (2, 1))
    assert ticks == 1000
    assert 1 <= swaps <= 8


@pytest.fixture
def sleeper():
    with subprocess.Popen([sys.executable, "-c", "print(flush=True); input()"], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process
        process.kill()


@needs_two_cores
def test_a_swap_moves_both_and_binds_neither(sleeper, monkeypatch):
    own, allowed, calls = threading.get_native_id(), os.sched_getaffinity(0), []
    first, second = sorted(allowed)[:2]
    real = os.sched_setaffinity
    monkeypatch.setattr(psutil.Process, "cpu_num", lambda process: first if process.pid == own else second)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *call: (calls.append(call), real(*call)))
    swap_cores(own, sleeper.pid)
    assert calls == [(sleeper.pid, {first}), (sleeper.pid, allowed), (own, {second}), (own, allowed)]
    assert os.sched_getaffinity(0) == os.sched_getaffinity(sleeper.pid) == allowed


@needs_two_cores
def test_a_process_that_is_bound_to_a_core_or_has_ended_is_left_alone(sleeper, monkeypatch):
    own, (first, second), calls = threading.get_native_id(), sorted(os.sched_getaffinity(0))[:2], []
    os.sched_setaffinity(sleeper.pid, {second})
    monkeypatch.setattr(psutil.Process, "cpu_num", lambda process: first if process.pid == own else second)
    monkeypatch.setattr(os, "sched_setaffinity", lambda *call: calls.append(call))
    swap_cores(own, sleeper.pid)
    sleeper.kill()
    sleeper.wait()
    swap_cores(own, sleeper.pid)
    assert not calls
