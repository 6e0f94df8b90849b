import shutil
import subprocess
import sys

import numpy as np
import pytest
from fake_jax_envs import JaxCounter
from fake_results import read_table
from small_studies import FIXTURES, SETTINGS, in_process, results, wait_for, write_project

import upswing
from upswing.cli import main as cli
from upswing.studies.recipe import Recipe
from upswing.training.config import resolve_config

pytestmark = pytest.mark.usefixtures("without_figures")


def study(file, out, **options):
    return upswing.study(file, out, **{"workers": 1, "progress": False} | options)


def modified(root):
    return {path: path.stat().st_mtime_ns for path in root.glob("*/*/seed-*/summary.json")}


def test_cells_are_ordinary_runs_and_only_new_or_changed_ones_are_run(tmp_path, caplog, no_workers):
    file, out = write_project(tmp_path), tmp_path / "out"
    first, before = study(file, out), modified(out)
    env = f"{tmp_path / 'slide.py'}:Slide"
    alone = [upswing.train(env, seed=seed, learning_rate=0.1, progress=False, **SETTINGS).score for seed in (0, 1)]
    assert (first.rows[1]["variant"], first.rows[1]["mean"]) == ("quick", pytest.approx(np.mean(alone)))

    variants = {"slow": {"learning_rate": 1e-3}, "quick": {"learning_rate": 0.2}}
    changed = study(write_project(tmp_path, variants=variants, seeds=3), out)
    assert "quick on slide.py:Slide has changed (learning_rate)" in caplog.text
    assert modified(out).items() > before.items() and len(modified(out)) == 4 + 1 + 3
    assert [row["seeds"] for row in changed.rows] == [3, 3]

    after = modified(out)
    assert study(write_project(tmp_path), out).rows[1]["mean"] == first.rows[1]["mean"]
    assert modified(out) == after

    upswing.resume(cell := next(out.glob("*/slow/seed-0")), 192, progress=False)
    altered = study(file, out)
    assert altered.rows[0]["seeds"] == 1 and "altered after the study made it (steps)" in altered.failures[cell]
    for command in (upswing.resume, upswing.load_policy, lambda out: upswing.train(env, out=out, overwrite=True)):
        with pytest.raises(upswing.UpswingError, match="is not one run"):
            command(out)


def test_a_compiled_envs_run_is_not_altered_by_dropping_its_eval_budget(tmp_path):
    settings = {name: value for name, value in SETTINGS.items() if name != "eval_every"}
    with in_process():
        report = study({"envs": [JaxCounter], "seeds": 1, **settings}, tmp_path)
    assert upswing.load_run(next(tmp_path.glob("*/*/seed-0"))).settings["eval_budget"] in (None, "none")
    assert not report.failures and report.rows[0]["seeds"] == 1


@pytest.mark.parametrize(("name", "text"), [("physics.py", "DRAG = 0.75\n"), ("goal.txt", "2")])
def test_a_changed_file_is_never_mixed_with_old_results(tmp_path, caplog, name, text):
    file = write_project(tmp_path, seeds=1, variants={})
    with in_process():
        old = study(file, tmp_path / "out").rows[0]
    (tmp_path / name).write_text(text)
    new = study(file, tmp_path / "out").rows[0]
    assert "has changed (code)" in caplog.text
    assert new["seeds"] == 1 and new["mean"] != old["mean"]


def test_two_versions_of_a_simulator_each_import_their_own_neighbours(tmp_path):
    for version, drag in (("a", 0.5), ("b", 0.0), ("c", 0.5)):
        write_project(tmp_path / version)
        (tmp_path / version / "physics.py").write_text(f"DRAG = {drag}")
    envs = [f"{tmp_path / version / 'slide.py'}:Slide" for version in "abc"]
    a, b, c = (row["mean"] for row in study({"envs": envs, "seeds": 1, **SETTINGS}, tmp_path / "out").rows)
    assert a == c != b


def test_a_failed_run_is_reported_and_tried_again(tmp_path, capsys, no_workers):
    name = "../../=<i>é"
    file = write_project(tmp_path, seeds=1, variants={name: {}, "fine": {"env_kwargs": {"signals": ""}}})
    out = tmp_path / "a" / "b" / "out"
    words = ["study", str(file), "--out", str(out), "--workers", "1", "--quiet"]
    (tmp_path / "fail").touch()
    assert cli.run(words) == 1
    assert "no licence" in capsys.readouterr().out and "no licence" in (out / "report.html").read_text()
    assert [(row["seeds"], row["failed"]) for row in read_table(out / "summary.csv")] == [("0", "1"), ("1", "0")]
    (tmp_path / "fail").unlink()
    assert cli.run(words) == 0
    assert [(row["variant"], row["seeds"]) for row in read_table(out / "summary.csv")] == [(name, "1"), ("fine", "1")]
    assert [out in path.parents for path in tmp_path.rglob("policy.safetensors")] == [True, True]


def test_a_killed_and_damaged_study_resumes_to_the_same_summary(tmp_path):
    file, out = write_project(tmp_path), tmp_path / "killed"
    with in_process():
        study(file, tmp_path / "unbroken")
        study(file, out, seeds=1)
    (tmp_path / "hang").touch()
    with subprocess.Popen([sys.executable, "-m", "upswing", "study", file, "--out", out, "--workers", "1"]) as process:
        try:
            wait_for((tmp_path / "hanging").exists)
            with pytest.raises(upswing.UpswingError, match="Another process"):
                study(file, out)
        finally:
            process.kill()
    assert list(out.glob("*/slow/seed-1/checkpoint.safetensors"))
    assert [row["unfinished"] for row in upswing.report(out).rows] == [1, 1]
    for name in ("slow/seed-0/config.toml", "quick/seed-0/policy.safetensors", "quick/seed-0/code.json"):
        next(out.glob(f"*/{name}")).write_bytes(bytes(9))
    study(file, out)
    assert results(out) == results(tmp_path / "unbroken")


def test_another_kind_of_folder_is_left_alone(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(upswing.UpswingError, match="already holds other results"):
        study(write_project(tmp_path), tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_a_version_1_study_opens_and_has_nothing_left_to_run(tmp_path):
    root = shutil.copytree(FIXTURES / "v1-study", tmp_path / "study")
    before, table = modified(root), read_table(root / "summary.csv")
    study(root / "study.toml", root)
    assert modified(root) == before and len(before) == 4
    for old, new in zip(table, read_table(root / "summary.csv"), strict=True):
        assert new.items() >= old.items()


@pytest.mark.parametrize(
    ("then", "given", "changed"),
    [
        (0.95, {}, []),
        (0.95, {"gae_lambda": 0.95}, []),
        (0.95, {"gae_lambda": 0.9}, ["gae_lambda"]),
        (0.8, {}, ["gae_lambda"]),
    ],
)
def test_a_default_that_has_changed_since_version_1_is_no_change_by_the_user(then, given, changed):
    recipe = Recipe(resolve_config({"env": "CartPole-v1"} | given), ())
    stored = {name: value for name, value in recipe.identity.items() if name != "deliver"} | {"gae_lambda": then}
    continued = recipe.continuing(stored)
    assert continued.differences(stored) == changed
    if not changed:
        # The study now stores the new identity, and is run once more.
        assert recipe.continuing(continued.identity).config.stored()["gae_lambda"] == then


def test_a_version_1_study_of_replay_keeps_the_schedules_that_it_began_with():
    then = {"gamma": "linear:0.992:0.997", "target_entropy": "exponential:1.0:0.2", "focus": False}
    recipe = Recipe(resolve_config({"env": "CartPole-v1", "algo": "penalty-ppo-replay"}), ())
    stored = {name: value for name, value in recipe.identity.items() if name != "deliver"} | then
    continued = recipe.continuing(stored)
    assert recipe.differences(stored) == sorted(then)
    assert continued.differences(stored) == []
    assert {name: continued.identity[name] for name in then} == then
