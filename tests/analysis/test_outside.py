"""Other libraries' logs as variants. Stable-Baselines3 and PyTorch wrote the fixtures, beside what their runs saw."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fake_results import write_run, write_study
from scipy import stats
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter

import upswing
from upswing.analysis.gather import gather
from upswing.analysis.outside.caveats import of_summary
from upswing.analysis.outside.events import read_events
from upswing.analysis.outside.monitor import read_monitors
from upswing.analysis.summary import Summary
from upswing.analysis.verdicts import compare
from upswing.cli import main as cli
from upswing.core.errors import StorageError
from upswing.settings.analysis import AnalysisSettings
from upswing.storage.metrics import MetricsTable, MetricsWriter

LOGS = Path(__file__).parents[1] / "fixtures" / "outside"
TRUTH = json.loads((LOGS / "truth.json").read_text())
MONITOR = LOGS / "sb3" / "seed-0" / "0.monitor.csv"
EVENTS = next((LOGS / "cleanrl").glob("*__1__*/events*"))


def episodes(name):
    """The steps, returns and lengths of a run's episodes."""
    return np.array(TRUTH[name]).T


def score(name):
    return episodes(name)[1][-100:].mean()


def copy(name, target):
    return Path(shutil.copytree(LOGS / name, target))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def monitor(path, returns=(1, 2, 3), env="Pendulum-v1", length=100, start=1000):
    rows = "".join(f"{value},{length},{row + 1}\r\n" for row, value in enumerate(returns))
    return write(path, f'#{{"t_start": {start}, "env_id": "{env}"}}\nr,l,t\r\n{rows}')


def record_in(folder):
    (arm,) = gather([folder]).arms
    (record,) = arm.records
    return record


def said(*folders, **analysis):
    """A report's verdicts and caveats, without its figures."""
    title, arms, settings, left_out = gather(folders)
    summary = Summary(title, arms, AnalysisSettings(**vars(settings) | analysis))
    verdicts = [sentence for one in compare(summary) for sentence in (one.sentence, *one.caveats)]
    return " ".join([*verdicts, *of_summary(summary), *left_out])


def test_sb3_joins_a_study_on_training_returns(tmp_path):
    study = write_study(tmp_path / "study", {("Pendulum-v1", "ppo"): [-1000, -1200, -1100]})
    logs = copy("sb3", tmp_path / "sb3")
    write(logs / "prices.csv", "day,price\n1,2\n")
    report = upswing.report(study, logs, out=tmp_path / "out")
    ours, theirs = report.rows
    # The fake runs climb to their score in four equal rows.
    expected = np.array([-1000, -1200, -1100]) * 2.5 / 4, [score(f"sb3/seed-{seed}") for seed in range(3)]
    assert [(row["env"], row["variant"], row["seeds"]) for row in report.rows] == [
        ("Pendulum-v1", "ppo", 3),
        ("Pendulum-v1", "sb3", 3),
    ]
    assert [ours["mean"], theirs["mean"]] == pytest.approx(np.mean(expected, axis=1))
    assert theirs["steps"] == 2000
    # Seed 0 of one library has nothing in common with seed 0 of another, so the test is not paired.
    assert theirs["p_value"] == pytest.approx(max(stats.ttest_ind(*expected, equal_var=False).pvalue, 2 / 2**6))
    page = report.page.read_text(encoding="utf-8")
    for words in ("exploration noise", "2,000 for sb3 and 400 for ppo", "prices.csv is left out"):
        assert words in page and words in " ".join(report.findings)
    assert "env_kwargs" not in page and "deliver:" not in page


def test_every_episode_of_several_envs_is_at_the_step_that_sb3_counted():
    log = read_monitors(sorted((LOGS / "everything" / "seed-0").glob("?.monitor.csv")), [])
    step, returns, lengths = episodes("everything")
    assert log.env == "CartPole-v1"
    assert np.array_equal(log.metrics["episode_return"], [step, returns])
    assert np.array_equal(log.metrics["episode_length"].value, lengths)
    assert np.array_equal(log.metrics["final_info/is_success"].value, log.metrics["final_info/x"].value > 0)
    assert "final_info/cause" not in log.metrics and not log.notes


def test_a_seeds_monitors_events_and_evaluations_are_one_run(tmp_path):
    steps, results = TRUTH["evaluations"]
    record = record_in(folder := copy("everything", tmp_path / "ppo"))
    assert (record.training, record.final) == pytest.approx((score("everything"), np.mean(results[-1])))
    assert np.allclose(record.metrics["eval_return"], [steps, np.mean(results, axis=1)])
    assert record.metrics["learning_rate"].value == pytest.approx(3e-4)
    assert "train/approx_kl" in record.metrics and not record.notes
    # The evaluation env's Monitor alone has them at the last training episode before each.
    shutil.rmtree(folder / "seed-0" / "PPO_1")
    (folder / "seed-0" / "evaluations.npz").unlink()
    ends = episodes("everything")[0]
    expected = [[ends[ends <= step][-1] for step in steps], np.mean(results, axis=1)]
    assert np.allclose(record_in(folder).metrics["eval_return"], expected)
    (folder / "seed-0" / "eval").mkdir()
    moved = (folder / "seed-0" / "eval.monitor.csv").rename(folder / "seed-0" / "eval" / "monitor.csv")
    assert np.allclose(record_in(folder).metrics["eval_return"], expected)
    moved.rename(folder / "seed-0" / "monitor.csv")
    assert record_in(folder).training == pytest.approx(score("everything"))
    assert "seed-0/monitor.csv is left out" in said(folder)


def test_a_vec_monitor_and_a_progress_file(tmp_path):
    folder = copy("vec-monitor", tmp_path / "CartPole-v1" / "sb3")
    (arm,) = gather([folder]).arms
    assert (arm.env, arm.variant, arm.records[0].steps) == ("CartPole-v1", "sb3", episodes("vec-monitor")[2].sum())
    assert arm.records[0].training == pytest.approx(score("vec-monitor"))
    (folder / "seed-0" / "monitor.csv").unlink()
    record = record_in(folder)
    assert record.training == pytest.approx(score("vec-monitor"))
    assert list(record.curve.step) == [256, 512, 768, 1024] and "lags" in record.notes[0]


def test_appended_files_go_on_from_where_they_were(tmp_path):
    (arm,) = gather([folder := copy("appended", tmp_path / "sb3")]).arms
    for seed, record in enumerate(arm.records):
        assert record.training == pytest.approx(score(f"appended/seed-{seed}"))
        assert record.steps == episodes(f"appended/seed-{seed}")[2].sum()
        assert (np.diff(record.curve.seconds_without_compiling) >= 0).all() and "resumed" in record.notes[0]
    log = read_events(list(folder.glob("*/PPO_1/*")))
    assert list(log.metrics["episode_return"].step) == list(range(128, 769, 128))


def test_cleanrls_events():
    (arm,) = gather([LOGS / "cleanrl"]).arms
    assert (arm.env, arm.variant, arm.settings["ent_coef"]) == ("CartPole-v1", "cleanrl/ppo", "0.01")
    assert [record.seed for record in arm.records] == [1, 2]
    for record in arm.records:
        assert np.array_equal(record.metrics["episode_return"], episodes(f"cleanrl/{record.seed}")[:2])
        assert record.final == record.training == pytest.approx(score(f"cleanrl/{record.seed}"))
        assert np.allclose(record.metrics["explained_variance"], [[128, 256, 384, 512], [1 / 8, 2 / 8, 3 / 8, 4 / 8]])
        assert record.metrics["losses/value_loss"].value == pytest.approx([8, 4, 8 / 3, 2])
        assert "eval/episodic_return" not in record.metrics


def test_a_cleanrl_run_that_was_killed_or_repeated_is_named(tmp_path):
    folder = copy("cleanrl", tmp_path / "runs")
    write(folder / "CartPole-v1__ppo__1__1700000009" / EVENTS.name, EVENTS.read_bytes())
    killed = next(folder.glob("*__2__*/*"))
    killed.write_bytes(killed.read_bytes()[:1501])
    assert [record.state for record in gather([folder]).arms[0].records] == ["finished", "unfinished"]
    assert all(words in said(folder) for words in ("repeats seed 1", "of its 512 steps", "is incomplete"))


def events(folder, rows):
    folder.mkdir(parents=True, exist_ok=True)
    writer = MetricsWriter(folder, table := MetricsTable(), tensorboard=True)
    for row in rows:
        table.append(row)
        writer.write_last_row()
    (folder / "metrics.csv").unlink()


def test_events_that_go_back_replace_the_earlier_ones(tmp_path):
    events(tmp_path, [{"step": step, "episode_return": 1} for step in (10, 20, 30, 40)])
    events(tmp_path, [{"step": step, "episode_return": 2} for step in (25, 35)])
    record = record_in(tmp_path)
    assert np.array_equal(record.metrics["episode_return"], [[10, 20, 25, 35], [1, 1, 2, 2]])
    assert "replace 2 earlier" in record.notes[0]


def test_events_of_every_shape_are_read_as_they_were_written(tmp_path):
    random, expected = np.random.default_rng(0), {"episode_return": [], "x" * 200: [], "é": []}
    writer = RecordWriter(str(path := tmp_path / "events.out.tfevents.1"))
    for step in [0, 0, 127, 128, 128, 128, *sorted((2 ** random.uniform(8, 60, 300)).astype(int).tolist())]:
        values = []
        for tag in random.choice(list(expected), random.choice([1, 1, 1, 2])).tolist():
            expected[tag].append((step, number := float(np.float32(random.normal() * random.integers(2)))))
            forms = {"simple_value": number}, {"tensor": {"dtype": 1, "float_val": [number]}}
            values.append({"tag": tag, **forms[int(random.random() < 0.2)]})
        writer.write(Event(wall_time=random.integers(5), step=step, summary={"value": values}).SerializeToString())
    writer.close()
    metrics = read_events([path]).metrics
    for tag, rows in expected.items():
        assert np.array_equal(metrics[tag], np.array(rows, float).T)


def test_a_damaged_event_file_is_never_misread(tmp_path):
    whole, random, path = EVENTS.read_bytes(), np.random.default_rng(0), tmp_path / EVENTS.name
    for place in random.integers(len(whole), size=40):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << random.integers(8)]) + whole[place + 1 :])
        with pytest.raises(StorageError, match="is damaged at byte"):
            read_events([path])
    for size in random.integers(600, len(whole), size=20):
        path.write_bytes(whole[:size])
        found = np.array(read_events([path]).metrics["episode_return"])
        assert np.array_equal(found, episodes("cleanrl/1")[:2, : found.shape[1]])
    path.write_bytes(whole + bytes(100))
    assert "incomplete" in read_events([path]).notes[0]


def test_a_monitor_file_that_is_cut_anywhere_gives_only_true_episodes(tmp_path):
    whole, path = MONITOR.read_bytes(), tmp_path / "monitor.csv"
    truth = episodes("sb3/seed-0")[1][::2]
    for size in range(whole.index(b"\n", whole.index(b"r,l,t") + 8) + 1, len(whole)):
        log = read_monitors([write(path, whole[:size])], [])
        returns = log.metrics["episode_return"].value
        assert np.array_equal(returns, truth[: len(returns)]) and log.steps == 200 * len(returns)
        assert len(returns) >= whole[:size].count(b"\n") - 2
        assert bool(log.notes) == (whole[size - 1] not in b"\r\n") and "resumed" not in str(log.notes)


@pytest.mark.parametrize(("delimiter", "decimal"), [(",", "."), (";", ","), ("\t", ".")])
def test_a_monitor_file_that_a_spreadsheet_saved(delimiter, decimal, tmp_path):
    first, *rows = csv.reader(MONITOR.read_text().splitlines())
    text = io.StringIO()
    rows = [[cell.replace(".", decimal) for cell in row] for row in rows]
    csv.writer(text, delimiter=delimiter).writerows([[*first, ""], *rows, ["", "", ""]])
    log = read_monitors([write(tmp_path / "monitor.csv", text.getvalue().encode("utf-8-sig"))], [])
    assert log.env == "Pendulum-v1" and not log.notes
    assert np.array_equal(log.metrics["episode_return"].value, episodes("sb3/seed-0")[1][::2])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("monitor.csv", "", "is not a Monitor file"),
        ("monitor.csv", "day,price\n1,2\n", "is not a Monitor file"),
        ("monitor.csv", "r,l,t\n", "No episode has ended"),
        ("monitor.csv", "r,l,t\n1,2,3\n".encode("utf-16"), "not UTF-8"),
        ("monitor.csv", "r,l,t\n1,2,3\n-1,2-1,2,3\n4,5,6\n", "Line 3 of"),
        ("monitor.csv", "r,l,t\n1,2,3\nnan,2,4\n", "Line 3 of"),
        ("monitor.csv", "r,l,t\n1,2,3\n#NUM!,2,4\n", "'#NUM!'"),
        ("log.csv", "Step\tEpisode Return\n1\t1,234\n", "'1,234'"),
        ("log.csv", "step,episode_return,episodes\n1,nan,2\n", "as episodes ended"),
        ("monitor.csv", "r,l,t\n1,-2,3\n", "a whole number"),
        ("monitor.csv", "r;l;t\n-1.234.567;200;3\n", "'-1.234.567' as r"),
        ("monitor.csv", "r;l;t\n1,5;1.000;3\n", "'1.000' as l"),
        ("monitor.csv", "r,l,t\n1,2,9\n2,2,8\n3,2,7\n4,2,6\n5,2,5\n", "Sort them by t"),
        ("monitor.csv", '#{"env_id": "A-v0"}\nr,l,t\n1,2,3\n#{"env_id": "B-v0"}\nr,l,t\n1,2,3\n', "A-v0 and B-v0"),
        ("eval.monitor.csv", "r,l,t\n1,2,3\n", "no training log"),
        ("events.out.tfevents.1", "Some text that is long enough.", "not a TensorBoard event file"),
        ("events.out.tfevents.1", "", "has no returns"),
        ("evaluations.npz", "text", "not an EvalCallback's"),
        ("log.csv", "step,episode_return\n2,1\n1,1\n", "goes back at line 3"),
        ("log.csv", "step,episode_return\n1,1\n2,oops\n", "'oops'"),
        ("log.csv", "step,episode_return\n1,inf\n", "not finite"),
        ("log.csv", "step,episode_return\n1,1,5\n", "has 3 cells"),
        ("log.csv", "step,episode_return\n1.000,1\n", "thousands"),
    ],
)
def test_a_damaged_log_is_a_failed_seed_beside_the_others(name, content, words, tmp_path):
    write((folder := copy("sb3", tmp_path / "sb3")) / "seed-3" / name, content)
    (arm,) = gather([folder]).arms
    assert [record.state for record in arm.records] == 3 * ["finished"] + ["failed"]
    assert words in arm.records[3].error and f"seed-3/{name}" in arm.records[3].error


def test_a_log_that_cannot_be_read_is_a_finding_and_takes_no_verdict_away(tmp_path, without_figures):
    study = write_study(tmp_path / "study", {("Pendulum-v1", name): [-1000, -1200, -1100] for name in "ab"})
    foreign = write(tmp_path / "ray" / "seed-0" / "progress.csv", "episode_reward_mean,timesteps_total\n1,2\n")
    findings = " ".join(upswing.report(study, LOGS / "sb3", tmp_path / "ray", out=tmp_path / "out").findings)
    assert f"A run of ray is left out. {foreign}" in findings and "compare sb3 and b" in findings


def test_foreign_logs_are_named(tmp_path, capsys):
    events(tmp_path / "classifier", [{"step": 1, "accuracy": 0.5}])
    write(tmp_path / "prices.csv", "day,price\n1,2\n")
    cli.run(["report", str(tmp_path)])
    printed = "".join(capsys.readouterr())
    assert "It holds accuracy" in printed and "prices.csv is left out" in printed


@pytest.mark.parametrize("other", [{"start": 2000}, {"returns": [1]}, {"env": "CartPole-v1"}])
def test_files_that_are_not_of_one_vector_env_are_not_merged(other, tmp_path):
    monitor(tmp_path / "0.monitor.csv", range(20))
    monitor(tmp_path / "1.monitor.csv", **{"returns": range(20)} | other)
    assert "was not written in step with" in record_in(tmp_path).error


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("sb3/", {"sb3": [0]}),
        ("sb3/3/ sb3/10/", {"sb3": [3, 10]}),
        ("sb3/seed1. sb3/seed2.", {"sb3": [1, 2]}),
        ("sb3/first/ sb3/second/", {"sb3": [0, 1]}),
        ("sb3/PPO_1/ sb3/PPO_2/ sb3/A2C_1/", {"sb3/PPO": [1, 2], "sb3/A2C": [1]}),
        ("sb3/lr0.1_seed1/ sb3/lr0.01_seed1/ sb3/seed2_lr0.1/", {"sb3/lr0.1": [1, 2], "sb3/lr0.01": [1]}),
        ("zoo/sac/Pendulum-v1_1/0. zoo/sac/Pendulum-v1_2/0.", {"sac": [1, 2]}),
        ("zoo/ppo/Pendulum-v1_1/0.", {"zoo/ppo": [1]}),
        ("sb3/pendulum/seed-4/ sb3/pendulum/seed-5/", {"sb3": [4, 5]}),
        ("all/a/Pendulum-v1/ all/b/Pendulum-v1/", {"a": [0], "b": [0]}),
        ("all/a/sb3/0/ all/b/sb3/0/", {"a/sb3": [0], "b/sb3": [0]}),
        ("sb3/train/seed-1/ sb3/eval/seed-1/ sb3/seed-2/train/ sb3/seed-2_eval/", {"sb3": [1, 2]}),
        ("all/seed-1/a/ all/seed-2/a/ all/seed-1/b/", {"all/a": [1, 2], "all/b": [1]}),
    ],
)
def test_folders_name_the_variants_and_the_seeds(files, expected, tmp_path):
    write_run(tmp_path / "ours" / "seed-0", 1.0)
    for start in files.split():
        monitor(tmp_path / f"{start}monitor.csv")
    ours, *arms = gather([tmp_path / "ours", tmp_path / files.partition("/")[0]]).arms
    assert {arm.variant: [record.seed for record in arm.records] for arm in arms} == expected
    assert {arm.env for arm in arms} == {ours.env} and {x.steps for arm in arms for x in arm.records} == {300}


def test_seed_folders_that_a_shell_listed_are_one_variant():
    (arm,) = gather(sorted((LOGS / "sb3").iterdir())).arms
    assert (arm.variant, len(arm.records)) == ("sb3", 3)


def test_logs_where_the_search_does_not_go_are_named(tmp_path, caplog):
    study = write_study(tmp_path / "study", {("Pendulum-v1", "ppo"): [1]})
    inside = copy("sb3", study / "sb3")
    assert f"{inside} is left out" in said(study) and not gather([study, inside]).left_out
    (tmp_path / "linked").symlink_to(LOGS / "sb3")
    assert len(gather([tmp_path]).arms) == 1 and "linked is a link" in caplog.text


def test_runs_land_on_the_right_env(tmp_path):
    study = write_study(tmp_path / "study", {("Pendulum-v1", "ppo"): [1], ("tank.py:Tank", "ppo"): [1]})
    logs = tmp_path / "logs"
    monitor(logs / "old" / "monitor.csv", env="Pendulum-v0")
    monitor(logs / "registered" / "0" / "monitor.csv", env="Tank-v0")
    monitor(logs / "by-folder" / "Tank" / "0" / "monitor.csv", env="None")
    monitor(logs / "lost" / "0" / "monitor.csv", env="None")
    placed = {arm.variant: arm.env for arm in gather([study, logs]).arms if arm.is_outside}
    assert placed == {"old": "Pendulum-v0", "registered": "tank.py:Tank", "by-folder": "tank.py:Tank"}
    for words in ("Pendulum-v1 is another version", "Tank-v0, which is taken to be", "lost/0 is left out"):
        assert words in said(study, logs)


def test_what_is_not_comparable_is_said(tmp_path):
    sb3, normalised = LOGS / "sb3", LOGS / "normalised"
    assert "normalised or clipped rewards" in said(sb3, normalised)
    assert "taken to be Pendulum-v1" in said(sb3, normalised)
    twin = copy("sb3", tmp_path / "twin")
    assert "far apart" not in said(sb3, twin) and "numbers of steps" not in said(sb3, twin)
    monitor(twin / "seed-3" / "monitor.csv")
    assert "seed-3 ends at step 300, and another seed at 2,000" in said(twin)
    write_run(ours := tmp_path / "seed-0", -900.0, env_kwargs={"g": 5})
    assert "ppo was given env_kwargs" in said(ours, sb3)
    assert "not comparable with a deterministic score" in said(ours, sb3, score="final")
    assert "numbers of steps on CartPole-v1" in said(ours, LOGS / "cleanrl", LOGS / "everything", LOGS / "appended")
    assert "no cpu time" in said(sb3, time="cpu") and " time " not in said(sb3)
    assert "its last logged evaluation" in said(LOGS / "everything", score="final")


def test_a_plain_file_holds_any_number_of_runs(tmp_path):
    rows = [
        f"{env},{variant},{seed},{step},{seed + step},{count},{'' if step == 10 else 7},{step / 100},text"
        for step, count in ((10, 150), (20, 25))
        for env in ("A-v0", "B-v0")
        for variant in ("sac", "=td3")
        for seed in (3, 4)
    ]
    file = write(
        tmp_path / "all.csv", "\n".join(["env,variant,seed,Step,episode_return,episodes,eval_return,q,by", *rows, ""])
    )
    arms = gather([file]).arms
    assert {(arm.env, arm.variant) for arm in arms} == {(env, x) for env in ("A-v0", "B-v0") for x in ("sac", "=td3")}
    for arm in arms:
        # The last 100 episodes are 25 from the second row and 75 from the first.
        assert [(x.seed, x.training, x.final, x.notes) for x in arm.records] == [(3, 15.5, 7, ()), (4, 16.5, 7, ())]
        assert np.array_equal(arm.records[0].metrics["q"], [[10, 20], [0.1, 0.2]])


def test_plain_files_are_named_after_their_folder_or_themselves(tmp_path):
    for name in ("mine/seed-1.csv", "mine/seed-2.csv", "yours/0/log.csv", "yours/1/log.csv", "sac.csv", "td3.csv"):
        write(tmp_path / name, "step,eval_return\n10,1\n20,2\n")
    found = gather([tmp_path])
    assert {arm.variant: len(arm.records) for arm in found.arms} == {"mine": 2, "yours": 2, "sac": 1, "td3": 1}
    assert found.settings.score == "final" and found.arms[0].records[0].final == 2
