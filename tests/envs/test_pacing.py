import contextlib
import os
from types import SimpleNamespace

import psutil
import pytest

from upswing.core import watchdog
from upswing.envs.host import pacing
from upswing.envs.host.pacing import Pacer, Stepper, move_to, swap_cores

needs_linux = pytest.mark.skipif(not pacing.CAN_MOVE, reason="Only Linux has CPU affinity.")


def race(monkeypatch, core_speeds, env_speeds, steps=3000):
    """Simulate a task in ticks of a millisecond. Gives its ticks and its swaps."""
    cores, reached, swaps = list(core_speeds), [0] * len(core_speeds), []

    def swap(one, other):
        cores[one.thread], cores[other.thread] = cores[other.thread], cores[one.thread]
        swaps.append((one, other))

    monkeypatch.setattr(pacing, "swap_cores", swap)
    pacer, ticks = Pacer([Stepper(x, lambda x=x: reached[x], None) for x in range(len(cores))]), 0
    while min(reached) < steps:
        ticks += 1
        reached[:] = [min(steps, x + core * env) for x, core, env in zip(reached, cores, env_speeds, strict=True)]
        if reached[-1] < steps:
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


@needs_linux
def test_a_thread_moves_and_is_left_unbound(monkeypatch):
    allowed, real, seen = os.sched_getaffinity(0), os.sched_setaffinity, []
    monkeypatch.setattr(os, "sched_setaffinity", lambda *call: (real(*call), seen.append(psutil.Process().cpu_num())))
    for core in sorted(allowed)[:2]:
        move_to(core)
        assert seen[-2] == core
        assert os.sched_getaffinity(0) == allowed
    move_to(max(allowed) + 1)
    assert os.sched_getaffinity(0) == allowed


@needs_linux
@pytest.mark.parametrize(("allowed", "expected"), [({3, 5}, [(1, 5), (2, 3)]), ({5, 6}, [])])
def test_two_swap_only_if_both_may_use_both_cores(monkeypatch, allowed, expected):
    moves = []
    monkeypatch.setattr(psutil, "Process", lambda thread: SimpleNamespace(cpu_num=lambda: {1: 3, 2: 5}[thread]))
    monkeypatch.setattr(os, "sched_getaffinity", {1: {3, 5}, 2: allowed}.get)
    swap_cores(*(Stepper(x, None, lambda core, x=x: moves.append((x, core))) for x in (1, 2)))
    assert moves == expected


def test_a_worker_takes_each_request_to_move_once(monkeypatch):
    with contextlib.closing(watchdog.CallStatus()) as status:
        monkeypatch.setattr(watchdog, "_status", status)
        call = watchdog.SimulatorCall("x" * 300, 1)
        status.ask_to_move(0)
        with call:
            call.next_step(0.0)
        assert (call.take_move(), call.take_move(), status.last_step()) == (0, None, 1)
