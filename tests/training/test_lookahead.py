"""Training goes on while workers evaluate. Here each evaluation seems to last for three iterations."""

import contextlib
import signal
import time

import pytest
from fake_envs import TINY, Noisy
from small_runs import assert_same_run

import upswing
from upswing.envs.host.placement import Placement
from upswing.envs.host.split_pool import SplitPool
from upswing.training import lookahead

STEPS, ROLLOUT = 168, 24
SETTINGS = TINY | {"eval_every": 2 * ROLLOUT, "eval_episodes": 1, "score_episodes": 4}


@pytest.fixture
def events(monkeypatch):
    """The steps from which iterations start, with an "end" for each evaluation that was begun ahead."""
    events, advance, is_busy = [], lookahead.advance, SplitPool.is_busy

    def noted(engine, state):
        events.append(state.step)
        return advance(engine, state)

    def busy_for_three_iterations(pool):
        pool.looks = getattr(pool, "looks", 0) + 1
        if pool.looks % 4:
            return True
        while is_busy(pool):
            time.sleep(0.001)
        events.append("end")
        return False

    monkeypatch.setattr(lookahead, "advance", noted)
    monkeypatch.setattr(SplitPool, "is_busy", busy_for_three_iterations)
    return events


@pytest.mark.parametrize(
    ("arrangement", "settings"),
    [((1, True), {"max_episode_steps": 9}), ((2, False), {"eval_episodes": 3})],
    ids=["a lone episode", "no time limit"],
)
def test_training_during_an_evaluation_changes_nothing(arrangement, settings, events, monkeypatch):
    alone = upswing.train(Noisy, steps=STEPS, **SETTINGS | settings)
    assert events == list(range(0, STEPS, ROLLOUT))
    events.clear()
    monkeypatch.setattr(Placement, "_choose_workers", lambda *_: arrangement)
    ahead = upswing.train(Noisy, steps=STEPS, **SETTINGS | settings)
    assert events == [0, 24, 48, 72, 96, "end", 120, 144]
    assert_same_run(alone, ahead)


def test_an_error_in_an_early_iteration_comes_after_those_before_it(events, monkeypatch, tmp_path):
    def failing(engine, state, advance=lookahead.advance):
        return advance(engine, state) if state.step < 96 else 1 / 0

    monkeypatch.setattr(lookahead, "advance", failing)
    with pytest.raises(ZeroDivisionError):
        upswing.train(Noisy, steps=STEPS, out=tmp_path, **SETTINGS | {"workers": 2})
    run = upswing.load_run(tmp_path)
    assert run.steps == 96 and (run.metrics["eval_return"] > -100).tolist() == [False, True, False, True]


def test_a_swallowed_interrupt_stops_the_iterations_that_run_early(events, monkeypatch, tmp_path):
    def swallowing(engine, state, advance=lookahead.advance):
        with contextlib.suppress(KeyboardInterrupt):
            if state.step == 48:
                signal.raise_signal(signal.SIGINT)
        return advance(engine, state)

    monkeypatch.setattr(lookahead, "advance", swallowing)
    with pytest.raises(KeyboardInterrupt):
        upswing.train(Noisy, steps=STEPS, out=tmp_path, **SETTINGS | {"workers": 2})
    assert events == [0, 24, 48] and upswing.load_run(tmp_path).steps == 24


@pytest.mark.parametrize("settings", [{"workers": 1}, {"target_return": 99}, {"callback": lambda update: None}])
def test_training_waits_if_copies_may_have_to_take_turns_or_an_evaluation_matters(settings, monkeypatch):
    monkeypatch.setattr(SplitPool, "is_busy", lambda pool: pytest.fail("An evaluation was begun ahead."))
    assert upswing.train(Noisy, steps=72, **SETTINGS | {"workers": 2, "score_episodes": 0} | settings).steps == 72
