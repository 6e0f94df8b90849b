"""The tables and figures of the mujoco study, with SAC at equal CPU time.

    python benchmarks/replay_claims.py [--sac] [STUDY_FOLDER ...]

The folders' runs replace their namesakes in results/mujoco.json, from which all is computed and drawn.
A run marked "slower_cpu" there was timed on another machine, and is dotted against CPU time.
"""

import argparse
import itertools
import json
import operator
import sys
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from processes import HERE
from sac import run_sac

from upswing.analysis.gather import gather
from upswing.analysis.records import SMOOTHED_EPISODES, trailing_mean
from upswing.analysis.statistics import Estimate, difference, interquartile_mean, mean_of_means
from upswing.studies.definition import PUBLISHED

STUDY, FRESH = (tomllib.loads((PUBLISHED / f"{name}.toml").read_text("utf-8")) for name in ("mujoco", "mujoco-replay"))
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
AXES = {"step": "env steps", "cpu_seconds": "CPU seconds"}
RESULTS, IMAGES, POINTS = HERE / "results" / "mujoco.json", HERE.parent / "docs" / "images", 50

Run = dict[str, Any]
Runs = dict[tuple[str, str], list[Run]]


def as_stored(cell: tuple[str, str, int], final: float, training: float, curve: Any) -> Run:
    """`curve` has rows of steps, CPU seconds and the smoothed training return."""
    steps, seconds, returns = np.array(curve)[:, np.linspace(0, len(curve[0]) - 1, POINTS).astype(int)]
    run = dict(zip(("env", "variant", "seed"), cell, strict=True))
    run |= {"final": round(final, 2), "training": round(training, 2), "step": steps.astype(int).tolist()}
    return run | {"cpu_seconds": seconds.round(1).tolist(), "return": returns.round(1).tolist()}


def study_runs(folder: Path) -> list[Run]:
    records = {(arm.env, arm.variant, run.seed): run for arm in gather([folder])[1] for run in arm.records}
    if unfinished := [cell for cell, run in records.items() if run.state != "finished"]:
        sys.exit(f"{folder} has runs that did not finish, and the rest alone would flatter it: {unfinished}")
    plotted = operator.attrgetter("step", "cpu_seconds", "smoothed_return")
    return [as_stored(cell, run.final, run.training, plotted(run.curve)) for cell, run in records.items()]


def sac_run(env: str, seed: int, budget: int) -> Run:
    result = run_sac(env, seed, budget)
    steps, seconds, returns = np.array(result["episodes"]).T
    smooth = trailing_mean(returns, np.ones(len(returns)), SMOOTHED_EPISODES)
    return as_stored((env, "SAC", seed), result["score"], returns[-100:].mean(), [steps, seconds, smooth])


def is_reported(run: Run) -> bool:
    """On the tasks that shaped replay's defaults, only the seeds that had no part in them count."""
    return run["variant"] != REPLAY or run["env"] not in FRESH["envs"] or run["seed"] in FRESH["seeds"]


def store(new: list[Run]) -> Runs:
    """Gives all the stored runs."""
    reported = filter(is_reported, (*json.loads(RESULTS.read_text()), *new))
    cells = {(run["env"], run["variant"], run["seed"]): run for run in reported}
    RESULTS.write_text(
        "[\n" + ",\n".join(json.dumps(cells[cell], separators=(",", ":")) for cell in sorted(cells)) + "\n]\n"
    )
    return {key: [cells[cell] for cell in group] for key, group in itertools.groupby(sorted(cells), lambda c: c[:2])}


def last(runs: list[Run], column: str) -> float:
    return float(np.median([run[column][-1] for run in runs]))


def scores(runs: list[Run], kind: str = "final") -> np.ndarray:
    return np.array([run[kind] for run in runs])


def scaled_scores(runs: Runs, variant: str) -> list[np.ndarray]:
    return [scores(runs[env, variant]) / scores(runs[env, "ppo"]).mean() for env in MAIN_TASKS]


def lead_over_ppo(runs: Runs, variant: str, envs: list[str]) -> Estimate:
    """In units of ppo's gain over a random policy. By the delta method, the interval allows for that unit's error."""
    ours, theirs = [], []
    for env in envs:
        gain, unit = (scores(runs[env, name]) - RANDOM[env] for name in (variant, "ppo"))
        ours.append(gain / unit.mean())
        theirs.append(1 + ours[-1].mean() * (unit / unit.mean() - 1))
    return difference(ours, theirs)[0]


def shown(estimate: Estimate, digits: int) -> str:
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(*estimate, d=digits).replace("-", "−")


def variants_on(runs: Runs, envs: list[str]) -> list[str]:
    return [name for name in COLOURS if all((env, name) in runs for env in envs)]


def print_table(title: str, runs: Runs, envs: list[str], kind: str) -> None:
    print(f"\n| {title} | {' | '.join(envs)} |\n|" + " --- |" * (1 + len(envs)))
    for variant in variants_on(runs, envs):
        means = [mean_of_means([scores(runs[env, variant], kind)]) for env in envs]
        print(f"| `{variant}` | " + " | ".join(shown(mean, int(abs(mean.value) < 100)) for mean in means) + " |")


def print_claims(runs: Runs) -> None:
    print()
    for variant in variants_on(runs, MAIN_TASKS):
        costs = [(last(runs[env, variant], "cpu_seconds"), last(runs[env, variant], "step")) for env in MAIN_TASKS]
        print(variant, *(f"{seconds:.0f} CPU seconds for {steps:,.0f} steps;" for seconds, steps in costs))
    for variant in (REPLAY, SHORT_PPO):
        scaled = scaled_scores(runs, variant)
        print(f"{variant}'s interquartile mean, in units of ppo's return: {shown(interquartile_mean(scaled), 2)}")
    for env in MAIN_TASKS:
        for other in (name for name in (SHORT_PPO, "ppo", "SAC") if (env, name) in runs):
            found = difference([scores(runs[env, REPLAY])], [scores(runs[env, other])])[0]
            print(f"{env}: replay − {other} is {shown(found, 0)}")
    for envs in (MAIN_TASKS, STUDY["envs"]):
        if {"penalty-ppo", "ppo"} <= set(variants_on(runs, envs)):
            lead = lead_over_ppo(runs, "penalty-ppo", envs)
            print(f"penalty-ppo's lead over ppo on {len(envs)} tasks: {shown(lead, 2)}")


def print_gains(runs: Runs, envs: list[str]) -> None:
    for env, other in itertools.product(envs, (SHORT_PPO, "ppo")):
        if (env, other) in runs:
            ours, theirs = (scores(runs[env, name]).mean() - RANDOM[env] for name in (REPLAY, other))
            print(f"{env}: replay's gain over a random policy is {ours / theirs:.2f} of {other}'s")


def draw(runs: Runs, envs: list[str]) -> Figure:
    figure = Figure(figsize=(11, 5.6), dpi=120, layout="constrained")
    for row, (along, label) in zip(figure.subplots(2, len(envs), sharey="col"), AXES.items(), strict=True):
        for env, axes in zip(envs, row, strict=True):
            # The short PPO run is there for its steps: it is as quick as the long one.
            for variant in (name for name in variants_on(runs, [env]) if along == "step" or name != SHORT_PPO):
                draw_variant(axes, runs[env, variant], along, variant)
            axes.set_title(env if along == "step" else "", fontsize=10)
            axes.set_xlabel(label, fontsize=9)
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.supylabel("training return: the seeds' mean and range", fontsize=10)
    return figure


def draw_variant(axes: Axes, runs: list[Run], along: str, variant: str) -> None:
    grid, colour = np.linspace(max(run[along][0] for run in runs), last(runs, along), POINTS), COLOURS[variant]
    returns = np.array([np.interp(grid, run[along], run["return"]) for run in runs])
    style = ":" if along == "cpu_seconds" and any(run.get("slower_cpu") for run in runs) else "-"
    axes.plot(grid, returns.mean(axis=0), style, color=colour, label=variant, linewidth=1.3)
    axes.fill_between(grid, returns.min(axis=0), returns.max(axis=0), color=colour, alpha=0.12, linewidth=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="STUDY_FOLDER")
    parser.add_argument("--sac", action="store_true", help="Run SAC for as long as replay took, on the same machine.")
    arguments = parser.parse_args()
    runs = store([run for folder in arguments.folders for run in study_runs(folder)])
    for env in MAIN_TASKS if arguments.sac else ():
        budget = round(last(runs[env, REPLAY], "cpu_seconds"))
        runs = store([sac_run(env, seed, budget) for seed in range(STUDY["seeds"])])
    if {REPLAY, SHORT_PPO, "ppo"} <= set(variants_on(runs, MAIN_TASKS)):
        print_claims(runs)
    for name, envs in {"main": MAIN_TASKS, "other": STUDY["envs"][3:]}.items():
        if REPLAY in variants_on(runs, envs):
            print_table("final policy", runs, envs, "final")
            print_table("last 100 training episodes", runs, envs, "training")
            print_gains(runs, envs)
            draw(runs, envs).savefig(IMAGES / f"mujoco-{name}.png")
