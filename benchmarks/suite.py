"""The suite's baselines, and its table. First run `upswing study suite-HALF --out FOLDER`.

    python benchmarks/suite.py HALF FOLDER [--train [sb3] [sbx]]

HALF is development or held-out. The baselines' scores are kept in results/suite_baselines.jsonl, since no change to
upswing affects them. `--train` adds those that it lacks for FOLDER's envs and seeds.
"""

import argparse
import itertools
import json
import math
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pandas
from processes import HERE, python_for

import upswing
from upswing.analysis.statistics import difference, interquartile_mean
from upswing.core.seeding import Stream, env_seeds, stream_key
from upswing.settings.run import RunSettings
from upswing.studies.definition import PUBLISHED

BASELINES = {"SB3's PPO": "sb3", "SBX's SAC": "sbx"}
REFERENCES, RESULTS = ["random", "zero"], HERE / "results" / "suite_baselines.jsonl"


def baseline_runs() -> list[dict]:
    """A score is None where the baseline cannot run, as SAC cannot with discrete actions."""
    return [json.loads(line) for line in RESULTS.read_text().splitlines()]


def train_baseline(study: dict, variant: str, env: str, seed: int) -> None:
    """Add a run to the results, unless it is there. It is scored on the episodes that score upswing's run."""
    run = {"env": env, "variant": variant, "seed": seed, "steps": study["steps"]}
    if any(run.items() <= earlier.items() for earlier in baseline_runs()):
        return
    frames = study["per_env"].get(env, {}).get("frame_stack", 1)
    episode_seeds = env_seeds(stream_key(seed, Stream.SCORE), RunSettings.score_episodes)
    job = json.dumps([BASELINES[variant], env, frames, study["steps"], seed, episode_seeds])
    printed = subprocess.check_output([python_for("suite"), HERE / "runners" / "run_baseline.py", job])
    with RESULTS.open("a") as file:
        print(json.dumps(run | (json.loads(printed.splitlines()[-1]) or {"score": None})), file=file)


def baseline_scores(study: dict, ours: pandas.DataFrame) -> pandas.DataFrame:
    """Those that have every one of our seeds on a task, since each seed is scored on episodes of its own."""
    runs, seeds = pandas.DataFrame(baseline_runs()), ours["seed"].unique()
    runs = runs[runs["env"].isin(ours["env"]) & runs["seed"].isin(seeds) & (runs["steps"] == study["steps"])]
    return runs.groupby(["env", "variant"]).filter(lambda own: len(own) == len(seeds))


def print_table(scores: pandas.DataFrame, labels: dict[str, str]) -> None:
    """Each task's mean scores, and then the interquartile mean where random is 0 and the task's best mean is 1."""
    means = scores.pivot_table("score", "env", "variant", sort=False)
    means = means[[*REFERENCES, *means.columns.drop(REFERENCES)]]
    print(f"| task | {' | '.join(means.columns)} |\n|" + " --- |" * (1 + len(means.columns)))
    for env, row in means.iterrows():
        cells = ("" if np.isnan(x) else f"{x:,.0f}" if abs(x) >= 100 else f"{round(x, 12):.3g}" for x in row)
        print(f"| {labels.get(env, env)} | {' | '.join(cells)} |".replace("| -", "| −"))
    low, high = (scores["env"].map(ends) for ends in (means["random"], means.max(axis=1)))
    # A task on which nothing beats random has no scale.
    scores = scores.assign(score=(scores["score"] - low) / (high - low))[high > low]
    samples = {
        variant: {env: runs.sort_values("seed")["score"].to_numpy() for env, runs in own.groupby("env")}
        for variant, own in scores.groupby("variant", sort=False)
    }
    print("\n| variant | interquartile mean | tasks below zero |\n|" + " --- |" * 3)
    for variant in means.dropna(axis=1).columns.drop(REFERENCES):
        middle, below = interquartile_mean(list(samples[variant].values())), means.index[means[variant] < means["zero"]]
        names = ", ".join(labels.get(env, env) for env in below) or "none"
        print(f"| {variant} | {interval(middle)} | {names} |")
    for ours, theirs in zip(("penalty-ppo", "replay"), BASELINES, strict=True):
        shared = sorted(samples.get(ours, {}).keys() & samples.get(theirs, {}).keys())
        # On the plants a random policy is so poor that every learner comes close to 1.
        for name, envs in {"tasks": shared, "outside tasks": [x for x in shared if "upswing." not in x]}.items():
            if envs:
                lead, _ = difference(*([samples[x][env] for env in envs] for x in (ours, theirs)), paired=True)
                print(f"\n{ours} − {theirs}, as a mean over {len(envs)} {name}: {interval(lead)}")


def interval(estimate: tuple[float, float, float]) -> str:
    form = "{:.3f}" if np.isnan(estimate[1]) else "{:.3f} ({:.3f} to {:.3f})"
    return form.format(*estimate).replace("-", "−")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("half", choices=["development", "held-out"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", nargs="+", choices=BASELINES.values(), default=[], help="The baselines to train.")
    arguments = parser.parse_args()
    study = tomllib.loads((PUBLISHED / f"suite-{arguments.half}.toml").read_text("utf-8"))
    ours = upswing.load_scores(arguments.folder)
    if (ours["state"] != "finished").any():
        parser.error("The study has runs that did not finish, and the rest alone would flatter it.")
    # A run ends on a whole rollout.
    if not math.isclose(ours["steps"].max(), study["steps"], rel_tol=0.05):
        parser.error(f"The baselines train for {study['steps']:,} steps, and these runs did not.")
    for variant in (name for name, library in BASELINES.items() if library in arguments.train):
        for env, seed in itertools.product(ours["env"].unique(), ours["seed"].unique().tolist()):
            train_baseline(study, variant, env, seed)
    theirs = baseline_scores(study, ours)
    print_table(pandas.concat([ours, theirs]).dropna(subset="score"), study["analysis"]["labels"])
