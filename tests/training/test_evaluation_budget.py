import json

import numpy as np
import pytest
from fake_envs import TINY, Counter

import upswing
from upswing.core.evaluation import Evaluation
from upswing.settings.run import RunSettings
from upswing.storage.config_file import write_config
from upswing.storage.metrics import MetricsTable
from upswing.training.changes import resumed_config
from upswing.training.config import resolve_config
from upswing.training.evaluation_budget import EvaluationBudget


def schedule(steps, length_at, rollout=2048, longest=np.inf, **settings):
    """The episodes of each evaluation by its step, the steps that they took, and the budget."""
    run, table, played, spent = resolve_config({"env": Counter, "steps": steps, **settings}).run, MetricsTable(), {}, 0
    budget = EvaluationBudget(run, table, longest)
    for step in range(rollout, steps + rollout, rollout):
        row = {"step": step, "episode_length": length_at(step) if longest == np.inf else np.nan}
        if budget.is_due(step - rollout, step):
            played[step] = count = budget.episodes(step)
            row |= budget.columns(Evaluation([0] * count, [length_at(step)] * count, 0))
            spent += count * length_at(step)
        table.append(row)
    assert {step: budget.episodes(step) for step in played} == played
    return played, spent, budget


def test_a_default_run_with_long_episodes_fits_in_135_000_steps():
    played, spent, budget = schedule(100_000, lambda _: 1000)
    assert played == {30_720: 1, 51_200: 1, 81_920: 1, 100_352: 1}
    assert 100_352 + spent + 1000 * (2 * budget.episodes_in_a_test(20) + RunSettings.score_episodes) == 134_352


def test_an_env_whose_episodes_end_only_at_the_evaluations_cap_is_evaluated_along_the_way():
    assert list(schedule(100_000, lambda _: 20, longest=20)[0].values()) == [10] * 10


def test_a_choice_that_overspends_leaves_a_low_score_without_sampled_episodes(tmp_path):
    class Fading(Counter):
        """Each evaluation pays less than the one before, and the episodes of the choice and the score pay 0."""

        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            self.pay = -len(seeds) * (seed == seeds[0])
            return super().reset(seed=seed)

    seeds = []
    settings = TINY | {"eval_every": 240, "eval_episodes": 5, "eval_budget": 0.1, "score_episodes": 6}
    settings |= {"num_envs": 1, "rollout_steps": 24, "eval_env": Fading}
    run = upswing.train(Counter, steps=480, out=tmp_path, **settings)
    assert "not clearly better" in run.delivery.reason
    assert len(seeds) == np.nansum(run.metrics["eval_episodes"]) + 2 * 5 + 6
    assert (run.gap.training_return, run.gap.sampled_return) == (6, None) and "--sample" in run.gap.message
    assert upswing.load_run(tmp_path).gap == run.gap


def test_short_episodes_need_no_cut():
    played, _, budget = schedule(100_000, lambda _: 20)
    assert (list(played.values()), budget.episodes_in_a_test(20)) == ([10] * 10, 20)


def test_evaluations_keep_to_their_half_as_episodes_grow():
    rng = np.random.default_rng(0)
    for steps, first, last in rng.integers([5000, 1, 1], [300_000, 300, 3000], (20, 3)).tolist():
        played, spent, _ = schedule(steps, lambda step: first + last * step // steps)  # noqa: B023
        assert max(played) >= steps and spent <= 0.06 * steps + 2 * (first + last)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"eval_episodes": 3}, [3] * 10), ({"eval_every": 50_000}, [10] * 2), ({"target_return": 1}, [10] * 10)],
)
def test_the_users_own_settings_are_honoured_also_on_resuming(settings, expected, tmp_path):
    assert list(schedule(100_000, lambda _: 1000, **settings)[0].values()) == expected
    write_config(file := tmp_path / "config.toml", resolve_config({"env": "fake_envs:Counter"}).stored())
    assert [resumed_config(file, changes).run.eval_budget for changes in ({}, settings)] == [0.1, None]


@pytest.mark.parametrize("num_envs", [1, 2])
def test_the_summary_counts_every_step_that_was_taken(num_envs, tmp_path):
    taken = []

    class Metered(Counter):
        def step(self, action):
            taken.append(1)
            return super().step(action)

    settings = {name: value for name, value in TINY.items() if name != "eval_every"}
    settings |= {"score_episodes": 3, "num_envs": num_envs, "env_kwargs": {"length": 5}}
    run = upswing.train(Metered, steps=240, out=tmp_path, **settings)
    assert (run.metrics["eval_episodes"][-1], run.metrics["eval_length"][-1]) == (2, 5)
    assert json.loads((tmp_path / "summary.json").read_text())["simulator_steps"] == len(taken) >= 240 + 25
    assert upswing.load_run(tmp_path).simulator_steps == len(taken)
