import contextlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from fake_envs import TINY
from PIL import Image, ImageSequence
from small_runs import SMALL_FLAGS, THERMOSTAT, python, train_small

import upswing
from upswing.cli import main as cli
from upswing.core import references
from upswing.core.seeding import Stream, env_seeds, stream_key
from upswing.storage.config_file import read_config


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        code = cli.run([str(word) for word in words])
        return code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return train_small(out=tmp_path_factory.mktemp("commands")).folder


def test_train_puts_results_on_stdout_and_plain_progress_on_stderr(command, tmp_path):
    flags = [*SMALL_FLAGS, "--steps", "1e3", "--gae_lambda=0.8", "--target-return", "-1e-3", "--no-tensorboard"]
    code, out, err = command("train", "--seed", 3, "Pendulum-v1", *flags)
    assert code == 0
    assert "policy  the last policy\nsteps   1,024 (finished)" in out
    assert "step 1,024/1,000" in err and "steps/s" in err and "\x1b" not in err
    stored = read_config(tmp_path / "runs" / "Pendulum-v1-penalty-ppo-3" / "config.toml")
    assert (stored["gae_lambda"], stored["target_return"], stored["tensorboard"]) == (0.8, -1e-3, False)
    assert "runs/Pendulum-v1-penalty-ppo-3-2" in command("train", "--seed", 3, "Pendulum-v1", *flags)[1]
    assert "1,536" in command("resume", "runs/Pendulum-v1-penalty-ppo-3", "--steps", "1_500")[1]


MOVES = """
import os
import gymnasium

def make():
    os.chdir(os.path.dirname(__file__))
    return gymnasium.make("Pendulum-v1", max_episode_steps=10)

def still(observation):
    return [0.0]

make()
"""


def test_files_go_where_they_were_asked_for_though_the_env_changes_directory(command, tmp_path, monkeypatch):
    (simulator := tmp_path / "simulator").mkdir()
    (simulator / "moves.py").write_text(MOVES)
    train = "train", "simulator/moves.py:make", *SMALL_FLAGS, "--steps", 256
    rivalry = "--env", "simulator/moves.py:make", "--against", "mine", "--episodes", 2
    for words, written in [
        (train, "runs/make-penalty-ppo-0/policy.safetensors"),
        ((*train, "--out", "mine"), "mine/policy.safetensors"),
        (("resume", "mine", "--steps", 512), "mine/summary.json"),
        (("evaluate", "mine", "--episodes", 2, "--record", "steps.csv"), "steps.csv"),
        (("evaluate", "simulator/moves.py:still", *rivalry, "--record", "both.csv"), "both.csv"),
        (("check", "simulator/moves.py:make", "--steps", 20), "simulator"),
    ]:
        os.chdir(tmp_path)
        monkeypatch.setattr(references, "_imported", {})
        assert command(*words)[0] == 0
        assert Path.cwd() == simulator and (tmp_path / written).exists()
    assert upswing.load_run(tmp_path / "mine").steps == 512
    assert {path.name for path in simulator.iterdir()} <= {"moves.py", "__pycache__"}


def test_a_terminal_gets_a_live_bar(tmp_path):
    ours, theirs = pty.openpty()
    words = [
        sys.executable,
        "-m",
        "upswing",
        "train",
        "Pendulum-v1",
        "--steps",
        "1024",
        "--out",
        tmp_path,
        *SMALL_FLAGS,
    ]
    subprocess.run(words, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}, check=True)
    shown = os.read(ours, 2**16).decode()
    assert all(part in shown for part in ("━", "steps/s", "left", "\x1b["))


def test_evaluate_scores_on_the_real_env(command, folder):
    code, out, _ = command("evaluate", folder, "--episodes", 3, "--json")
    policy, env, expected = upswing.load_policy(folder), gymnasium.make("Pendulum-v1"), []
    for seed in env_seeds(stream_key(0, Stream.SCORE), 3):
        observation, total = env.reset(seed=seed)[0], 0.0
        for _ in range(200):
            observation, reward, *_ = env.step(policy.act(observation))
            total += reward
        expected.append(total)
    assert code == 0
    assert json.loads(out)["returns"] == pytest.approx(expected, rel=1e-4)
    assert json.loads(out)["mean_return"] == pytest.approx(np.mean(expected), rel=1e-4)


def test_play_records_and_shows_the_episode(command, folder):
    assert command("play", folder, "--video", "out/é.gif", "--max-steps", 12)[0] == 0
    # Equal frames are merged, so the 13 are counted by their time: 30 ms each, as a GIF counts in hundredths.
    with Image.open("out/é.gif") as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 13 * 30
        assert gif.size == (500, 500) and gif.n_frames > 1
    assert upswing.play(folder, max_steps=3).lengths == [3]
    imageio_ffmpeg = pytest.importorskip("imageio_ffmpeg")
    assert command("play", folder, "--video", "a.mp4", "--max-steps", 12)[0] == 0
    assert imageio_ffmpeg.count_frames_and_secs("a.mp4")[0] == 13


def test_a_road_is_drawn_with_no_display(monkeypatch, tmp_path):
    pytest.importorskip("highway_env")
    for name in ("SDL_VIDEODRIVER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    policy = upswing.train("highway-fast-v0", steps=4, **TINY | {"num_envs": 1, "rollout_steps": 4}).policy
    upswing.play(policy, "highway-fast-v0", video=tmp_path / "road.gif", max_steps=1)
    with Image.open(tmp_path / "road.gif") as gif:
        assert np.asarray(gif.convert("L")).mean() > 50


def test_seeds_print_each_score_and_an_interval(command, no_workers):
    code, out, _ = command("train", "Pendulum-v1", *SMALL_FLAGS, "--seeds", 2, "--steps", 1, "--score-episodes", 2)
    first, second, mean, _ = (line.split() for line in out.splitlines())
    assert code == 0
    assert float(mean[1]) == pytest.approx((float(first[2]) + float(second[2])) / 2, abs=0.02)
    assert "95% interval" in out and "(0% terminated)" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian Pendulum-v1", "Did you mean 'train'"),
        ("train", "Name an env"),
        ("train Pendulum-v1 --gama 0.9", "Did you mean 'gamma'"),
        ("train Pendulum-v1 --overwite", "Did you mean '--overwrite'"),
        ("train Pendulum-v1 --steps many", "steps cannot be 'many'"),
        ("train Pendulum-v1 --seeds 0", "at least 1"),
        ("train Pendulum-v1 --scheduler nowhere", "Add --seeds N"),
        ("train Pendulum-v1 --seeds 2 --vmap --scheduler nowhere", "vmap or scheduler, not both"),
        ("resume RUN --scheduler nowhere", "--seeds N"),
        ("train Pendulum-v1 --config absent.toml", "absent.toml"),
        ("train Pendulum-v1 --env-kwargs gravity=3", "gravity"),
        ("train sim.py", "sim.py:Name"),
        ("train Pendulum-v1 --eval-env CartPole-v1", "does not fit"),
        ("resume nowhere", "not a run folder"),
        ("evaluate nowhere", "no run folder"),
        ("evaluate RUN --episode 3", "Did you mean '--episodes'"),
        ("evaluate RUN --episodes 0", "episodes cannot be"),
        ("evaluate RUN --env CartPole-v1", "does not fit"),
        ("play RUN --video a.avi", ".gif or .mp4"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(words, message, command, folder, tmp_path):
    code, out, err = command(*(folder if word == "RUN" else word for word in words.split()))
    assert code != 0
    assert message in err
    assert (out, err.count("\n")) == ("", 1)
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(command, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio", None)
    assert "'video' extra" in command("play", folder, "--video", "a.mp4")[2]
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    assert "'onnx' extra" in command("export", folder, "--onnx", "a.onnx")[2]
    code = "import sys, upswing.cli.main as c; sys.modules['mujoco'] = None; c.run(['train', 'Hopper-v5'])"
    assert "'mujoco' extra" in python(code).stderr


def test_an_env_that_cannot_be_drawn_is_named_and_leaves_no_file(command, tmp_path):
    train_small(THERMOSTAT, rollouts=1, out="run", workers=0)
    assert "render() must return" in command("play", "run", "--video", "a.gif")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_help_imports_no_jax():
    code = """
import contextlib, sys, upswing.cli.main as cli
for words in [["--help"], *([name, "--help"] for name in cli.commands())]:
    with contextlib.suppress(SystemExit):
        cli.run(words)
print(sorted({"jax", "numpy", "gymnasium"} & set(sys.modules)))
"""
    out = python(code, check=True).stdout
    assert "--gae-lambda" in out and "--no-preset" in out
    assert out.endswith("[]\n")


def test_importing_changes_no_global_state():
    code = """
import logging, os, signal, sys, jax
import gymnasium  # Sets a variable of its own, to quieten pygame.
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(jax.config.values), dict(os.environ), list(sys.path), handlers, list(logging.root.handlers)
before = state()
from upswing import *
import upswing.extend
print(state() == before)
"""
    assert python(code, check=True).stdout == "True\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a device that is always full.")
def test_a_full_disk_under_the_output_is_one_message(command):
    with Path("/dev/full").open("w") as full, contextlib.redirect_stdout(full):
        code, _, err = command("--version")
    assert (code, err) == (1, "upswing: Cannot write to /dev/full: No space left on device.\n")
