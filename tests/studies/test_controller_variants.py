"""A controller as a study's variant, and variants that start from one."""

import json

import pytest
from small_studies import SETTINGS, write_project

import upswing
from upswing.analysis import plots
from upswing.analysis.gather import gather
from upswing.analysis.metric_curves import Metrics
from upswing.analysis.summary import Summary
from upswing.studies.definition import read_study

pytestmark = pytest.mark.usefixtures("without_figures")

# On the slide x ← x/2 + a, and each of the 5 steps costs |x − 1|.
CONTROLLERS = "def push(x):\n    return [1.0]\n\n\ndef idle(x):\n    return [0.0]\n"


def project(folder, variants, **changes):
    (folder / "pid.py").write_text(CONTROLLERS)
    return write_project(folder, variants=variants, **changes)


def test_a_controller_is_scored_on_the_episodes_of_the_trained_variants(tmp_path, caplog, no_workers):
    # An untrained policy gives exactly 0, as the controller does, so equal returns mean equal episodes.
    variants = {"idle": {"controller": "pid.py:idle"}, "frozen": {"learning_rate": 1e-30}}
    file, out = project(tmp_path, variants), tmp_path / "out"
    report = upswing.study(file, out, workers=1, progress=False)

    def returns(name):
        return [json.loads(path.read_text())["returns"] for path in sorted(out.glob(f"*/{name}/*/summary.json"))]

    assert returns("idle") == [pytest.approx(one) for one in returns("frozen")] and len(returns("idle")) == 2
    assert returns("idle")[0] != returns("idle")[1]
    assert [(row["seeds"], row["steps"]) for row in report.rows] == [(2, 0), (2, 96)]
    assert report.findings[0].endswith("Use more, such as 10.")

    summary = Summary(*gather([out])[:3])
    level = plots.curves(summary, summary.tasks, Metrics(summary).drawn[0]).axes[0].lines[0]
    assert list(level.get_ydata()) == [report.rows[0]["mean"]] * 2
    assert [arm.variant for arm in gather([next(out.glob("*/idle"))])[1]] == ["idle"]
    for command in (upswing.resume, upswing.report):
        with pytest.raises(upswing.UpswingError, match="study"):
            command(next(out.glob("*/idle/seed-0")))

    written = {path: path.stat().st_mtime_ns for path in out.glob("*/*/*/summary.json")}
    assert upswing.study(file, out, workers=1, progress=False).rows[0]["mean"] == report.rows[0]["mean"]
    assert written == {path: path.stat().st_mtime_ns for path in out.glob("*/*/*/summary.json")}
    assert "damaged" not in caplog.text


def test_a_name_that_sets_nothing_gets_a_warning(tmp_path, caplog, no_workers):
    variants = {"plain": {}, "random": {}, "zero": {"controller": "zero"}}
    upswing.study(project(tmp_path, variants, seeds=1), tmp_path / "out", workers=1, progress=False)
    assert "plain and random have the same settings" in caplog.text
    assert "random trains a policy" in caplog.text and "zero trains" not in caplog.text


def recipes(file, **overrides):
    return {variant: recipe for (_, variant), recipe in read_study(file, overrides).recipes.items()}


def test_only_what_scores_a_controller_can_change_it(tmp_path):
    grid = {"gamma": [0.9, 0.99], "max_episode_steps": [3, 4]}
    file = project(tmp_path, {"pid": {"controller": "pid.py:push"}, "dice": {"controller": "random"}}, grid=grid)
    before = {variant: recipe.identity for variant, recipe in recipes(file).items()}
    assert list(before) == [f"{name} max_episode_steps={limit}" for name in ("pid", "dice") for limit in (3, 4)]

    def differences(**overrides):
        return [recipe.differences(before[name]) for name, recipe in recipes(file, **overrides).items()][::2]

    assert differences(steps=960, algo="trpo") == [[], []]
    assert differences(score_episodes=3) == [["score_episodes"]] * 2
    (tmp_path / "pid.py").write_text(CONTROLLERS.replace("1.0", "0.5"))
    assert differences() == [["code"], []]


def test_an_improved_variant_is_scored_as_the_others_are_and_sends_its_controller(tmp_path):
    file = project(tmp_path, {"plain": {}, "better": {"improve": "pid.py:push"}})
    file.write_text(file.read_text().replace(f"score_episodes = {SETTINGS['score_episodes']}\n", ""))
    plain, better = recipes(file).values()
    assert [(x.identity["score_episodes"], x.identity["backend"]) for x in (plain, better)] == [(20, "auto")] * 2
    assert set(better.files.paths) - set(plain.files.paths) == {tmp_path / "pid.py"}


@pytest.mark.parametrize(
    ("variant", "shared", "message"),
    [
        ({"controller": "pid.py:push", "gamma": 0.9}, {}, "trains nothing, so it takes no gamma"),
        ({"controller": "pid.py:posh"}, {}, "Did you mean 'push'"),
        ({"controller": "zeros"}, {}, "it is random, zero, or file.py:Name"),
        ({"improve": "pid.py:posh"}, {}, "Did you mean 'push'"),
        ({}, {"controller": "random"}, "goes under"),
    ],
)
def test_a_mistake_is_found_before_any_run(tmp_path, variant, shared, message):
    with pytest.raises(upswing.UpswingError, match=message):
        recipes(project(tmp_path, {"pid": variant}, **shared))
