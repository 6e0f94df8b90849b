"""The tables and figures of the mujoco study, with two more seeds at 250,000 steps, and SAC at equal CPU time.

    python benchmarks/replay_claims.py STUDY_FOLDER

The study may be of the first three tasks, of the other four, or of all. The figures go beside its own.
 Run again, it continues where it stopped.
"""

import itertools
import sys
import tomllib
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from sac import run_sac

import upswing
from upswing.analysis.gather import gather
from upswing.analysis.records import SMOOTHED_EPISODES, Record, trailing_mean
from upswing.analysis.statistics import Estimate, difference, interquartile_mean, mean_of_means
from upswing.studies.definition import PUBLISHED

STUDY = tomllib.loads((PUBLISHED / "mujoco.toml").read_text(encoding="utf-8"))
MAIN_TASKS, RANDOM = STUDY["envs"][:3], STUDY["analysis"]["random_returns"]
REPLAY, SHORT_PPO = "replay-250k", "ppo-250k"
COLOURS = {
    "vpg": "#e69f00",
    "trpo": "#009e73",
    "ppo": "#0072b2",
    "penalty-ppo": "#cc79a7",
    SHORT_PPO: "#56b4e9",
    REPLAY: "#d55e00",
    "SAC": "#000000",
}
STEPS, RETURN, CPU = 0, 2, 4
AXES = {STEPS: "env steps", CPU: "CPU seconds"}

Runs = dict[tuple[str, str], list[Record]]


def gather_runs(root: Path) -> Runs:
    return {(arm.env, arm.variant): arm.records for arm in gather([root])[1]}


def add_seeds_and_sac(runs: Runs, folder: Path) -> None:
    variants = {name: STUDY["variants"][name] for name in (SHORT_PPO, REPLAY)}
    upswing.study(STUDY | {"variants": variants}, folder, envs=MAIN_TASKS, seeds=[3, 4])
    for cell, records in gather_runs(folder).items():
        runs[cell] += records
    for env in MAIN_TASKS:
        budget = round(cpu_seconds(runs[env, REPLAY]))
        runs[env, "SAC"] = [sac_record(env, seed, budget) for seed in range(STUDY["seeds"])]


def sac_record(env: str, seed: int, budget: int) -> Record:
    result = run_sac(env, seed, budget)
    step, seconds, returns = np.array(result["episodes"]).T
    smooth = trailing_mean(returns, np.ones(len(returns)), SMOOTHED_EPISODES)
    curve = np.stack([step, seconds, smooth, smooth, seconds])
    return Record(Path(), seed, "finished", "", result["score"], returns[-100:].mean(), result["steps"], budget, curve)


def cpu_seconds(records: list[Record]) -> float:
    return float(np.median([record.curve[CPU, -1] for record in records]))


def scores(records: list[Record], kind: str = "final") -> np.ndarray:
    return np.array([getattr(record, kind) for record in records])


def shown(estimate: Estimate, digits: int) -> str:
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(*estimate, d=digits).replace("-", "−")


def print_table(title: str, runs: Runs, envs: list[str], kind: str) -> None:
    print(f"\n| {title} | {' | '.join(envs)} |\n|" + " --- |" * (1 + len(envs)))
    for variant in (name for name in COLOURS if (envs[0], name) in runs):
        means = [mean_of_means([scores(runs[env, variant], kind)]) for env in envs]
        print(f"| `{variant}` | " + " | ".join(shown(mean, int(abs(mean.value) < 100)) for mean in means) + " |")


def print_claims(runs: Runs) -> None:
    print()
    for variant in (name for name in COLOURS if (MAIN_TASKS[0], name) in runs):
        costs = [(cpu_seconds(runs[env, variant]), scores(runs[env, variant], "steps").mean()) for env in MAIN_TASKS]
        print(variant, *(f"{seconds:.0f} CPU seconds for {steps:,.0f} steps;" for seconds, steps in costs))
    for variant in (REPLAY, SHORT_PPO):
        scaled = [scores(runs[env, variant]) / scores(runs[env, "ppo"]).mean() for env in MAIN_TASKS]
        print(f"{variant}'s interquartile mean, in units of ppo's return: {shown(interquartile_mean(scaled), 2)}")
    for env in MAIN_TASKS:
        for other in ("ppo", "SAC"):
            found = difference([scores(runs[env, REPLAY])], [scores(runs[env, other])])[0]
            print(f"{env}: replay − {other} is {shown(found, 0)}")


def print_gains(runs: Runs, envs: list[str]) -> None:
    for env, other in itertools.product(envs, (SHORT_PPO, "ppo")):
        if (env, other) in runs:
            ours, theirs = (scores(runs[env, name]).mean() - RANDOM[env] for name in (REPLAY, other))
            print(f"{env}: replay's gain over a random policy is {ours / theirs:.2f} of {other}'s")


def draw(runs: Runs, envs: list[str]) -> Figure:
    figure = Figure(figsize=(11, 5.6), dpi=120, layout="constrained")
    for row, (along, label) in zip(figure.subplots(2, len(envs), sharey="col"), AXES.items(), strict=True):
        for env, axes in zip(envs, row, strict=True):
            for variant in (name for name in COLOURS if (env, name) in runs):
                draw_variant(axes, [record.curve for record in runs[env, variant]], along, variant)
            axes.set_title(env if along == STEPS else "", fontsize=10)
            axes.set_xlabel(label, fontsize=9)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.supylabel("training return: the seeds' mean and range", fontsize=10)
    return figure


def draw_variant(axes: Axes, curves: list[np.ndarray], along: int, variant: str) -> None:
    grid = np.linspace(max(c[along, 0] for c in curves), np.median([c[along, -1] for c in curves]), 80)
    returns, colour = np.array([np.interp(grid, curve[along], curve[RETURN]) for curve in curves]), COLOURS[variant]
    axes.plot(grid, returns.mean(axis=0), color=colour, label=variant, linewidth=1.3)
    axes.fill_between(grid, returns.min(axis=0), returns.max(axis=0), color=colour, alpha=0.12, linewidth=0)


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    runs = gather_runs(root)
    if (MAIN_TASKS[0], REPLAY) in runs:
        add_seeds_and_sac(runs, root.with_name(f"{root.name}-more-seeds"))
        print_claims(runs)
    for name, envs in {"main": MAIN_TASKS, "other": STUDY["envs"][3:]}.items():
        if all((env, REPLAY) in runs for env in envs):
            print_table("final policy", runs, envs, "final")
            print_table("last 100 training episodes", runs, envs, "training")
            print_gains(runs, envs)
            draw(runs, envs).savefig(root / "figures" / f"mujoco-{name}.png")
