"""Run the commands of docs/gallery.md, score their policies, and draw that page's curves and animations.

    python benchmarks/gallery.py [NAME ...]

Run it from the repository's root. Run again, it continues where it stopped.
"""

import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jax
import references
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from PIL import Image, ImageSequence

import upswing
from upswing.analysis.records import read_record
from upswing.cli import main as cli

RUNS, IMAGES = Path("benchmarks/.runs/gallery"), Path("docs/images/gallery")
SCORING_SEED, LONGEST_SIDE, MOST_FRAMES = 1000, 200, 90
# These change what is measured and drawn along the way, and nothing that is learned.
LEAN = ["--score-episodes", "0", "--no-report", "--no-tensorboard", "--quiet", "--workers", "0"]
PPO = {"ppo": "--algo ppo"}


class Task(NamedTuple):
    words: str
    """What follows `upswing train`."""
    rivals: dict[str, str] = PPO
    """Other runs to compare with, as the flags that they add."""
    seeds: int = 3
    episodes: int = 100


TASKS = {
    "cue": Task("examples/cue.py:Cue --memory gru", PPO | {"no memory": "--memory none"}, episodes=1000),
    "masked-cue": Task("examples/cue.py:MaskedCue --memory gru", PPO | {"no memory": "--memory none"}, episodes=1000),
    "mountain-car": Task("MountainCar-v0"),
    "mountain-car-continuous": Task("MountainCarContinuous-v0"),
    "maze": Task(
        "examples/maze.py:Maze --steps 300_000 --novelty-weight linear:1:0", PPO | {"no bonus": "--novelty-weight none"}
    ),
    "spread": Task("mpe2.simple_spread_v4:parallel_env --gamma 0.95 --rollout-steps 100 --minibatch-size 256"),
    "light-cycles": Task("examples/light_cycles.py:LightCycles --self-play", episodes=500),
    "drone": Task("upswing/Drone-v0", episodes=200),
    "breakout": Task("MinAtar/Breakout-v1 --target-return 12 --eval-every 100_000 --eval-episodes 30", {}, seeds=1),
    "pong": Task("ALE/Pong-v5 --steps 20_000", {}, seeds=1, episodes=2),
    "walker": Task("BipedalWalker-v3", {}, seeds=1, episodes=50),
    "pusher": Task("Pusher-v5", {}, seeds=1),
    "highway": Task("highway-fast-v0", {}, seeds=1, episodes=50),
    "highway-replay": Task("highway-fast-v0 --algo penalty-ppo-replay", {}, seeds=1, episodes=50),
}


def remembered(file: Path, measure: Callable[[], Any]) -> Any:
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def train_and_score(name: str, flags: str, seed: int, folder: Path) -> dict[str, float]:
    task = TASKS[name]
    words = ["train", *shlex.split(f"{task.words} {flags}"), "--seed", str(seed), "--out", str(folder), *LEAN]
    words += [] if "--target-return" in words else ["--eval-every", "0"]
    if cli.run(["resume", str(folder), "--quiet"] if (folder / "config.toml").exists() else words):
        sys.exit(1)

    def score(**settings: Any) -> float:
        return upswing.evaluate(folder, episodes=task.episodes, seed=SCORING_SEED, workers=0, **settings).mean_return

    figures = {"return": score(), "steps": read_record(folder, seed).steps}
    if name == "light-cycles":
        figures["against snapshot 1"] = score(opponent=str(folder / "snapshot-1.safetensors"))
    if name == "drone":
        figures["arrivals"] = references.arrivals(upswing.load_policy(folder).act)
    return figures


def reference_figures(name: str) -> dict[str, float]:
    env, episodes = TASKS[name].words.split()[0], TASKS[name].episodes
    figures = {"random": references.random_return(env, episodes)}
    if name == "drone":
        straight = jax.jit(jax.vmap(references.fly_straight))
        figures |= {"straight": references.arrivals(straight), "with no obstacles": references.arrivals(straight, 0)}
    if name == "highway":
        figures |= {f"always {action}": references.constant_return(env, action, episodes) for action in range(5)}
    return figures


def draw_curves(folders: dict[str, list[Path]], path: Path) -> None:
    figure = Figure(figsize=(3.6, 2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (label, runs), colour in zip(folders.items(), ("#d55e00", "#0072b2", "#888888"), strict=False):
        for seed, folder in enumerate(runs):
            step, smooth, *_ = read_record(folder, seed).curve
            axes.plot(step, smooth, color=colour, linewidth=0.8, label=None if seed else label)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(labelsize=7)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, fontsize=7, frameon=False)
    figure.savefig(path)


def record(folder: Path, path: Path) -> None:
    """Whichever episodes come first, made small."""
    lengths = upswing.evaluate(folder, episodes=1, max_steps=400, workers=0).lengths
    upswing.play(folder, video=path, episodes=min(1 + 100 // lengths[0], 4), max_steps=400)
    with Image.open(path) as video:
        stride = -(-video.n_frames // MOST_FRAMES)
        frames = [(frame.convert("RGB"), frame.info["duration"]) for frame in ImageSequence.Iterator(video)][::stride]
    for frame, _ in frames:
        frame.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    first, *rest = (frame.quantize(32) for frame, _ in frames)
    first.save(path, save_all=True, append_images=rest, duration=[stride * time for _, time in frames], loop=0)


def run_task(name: str) -> None:
    task, folders = TASKS[name], {}
    algo = task.words.partition("--algo ")[2] or "penalty-ppo"
    for label, flags in ({algo: ""} | task.rivals).items():
        folders[label] = [RUNS / name / label / f"seed-{seed}" for seed in range(task.seeds)]
        results = [
            remembered(run.with_suffix(".json"), lambda: train_and_score(name, flags, seed, run))  # noqa: B023
            for seed, run in enumerate(folders[label])
        ]
        for figure in results[0]:
            values = [result[figure] for result in results]
            print(f"{name}, {label}, {figure}: {median(values):.4g} ({min(values):.4g} to {max(values):.4g})")
    print(name, remembered(RUNS / name / "references.json", lambda: reference_figures(name)), flush=True)
    IMAGES.mkdir(parents=True, exist_ok=True)
    draw_curves(folders, IMAGES / f"{name}.png")
    record(folders[algo][0], IMAGES / f"{name}.gif")


if __name__ == "__main__":
    for name in sys.argv[1:] or TASKS:
        run_task(name)
