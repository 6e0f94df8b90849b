"""The suite's baselines, and its table. First run `upswing study suite-HALF --out FOLDER`.

    python benchmarks/suite.py HALF FOLDER [--train [sb3] [sbx]]

HALF is development or held-out. The baselines train on each env and seed that FOLDER has, for as many steps, and their
scores are kept in FOLDER/baselines.json. Run again, it continues where it stopped.
"""

import argparse
import json
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pandas
from processes import HERE, python_for

import upswing
from upswing.analysis.statistics import difference, interquartile_mean
from upswing.settings.run import RunSettings
from upswing.studies.definition import PUBLISHED

BASELINES = {"SB3's PPO": "sb3", "SBX's SAC": "sbx"}
REFERENCES, KEYS = ["random", "zero"], ("env", "variant", "seed", "steps")


def baseline_scores(study: dict, ours: pandas.DataFrame, file: Path, train: list[str]) -> pandas.DataFrame:
    """A score is None where the baseline cannot run, as SAC cannot with discrete actions."""
    rows = json.loads(file.read_text()) if file.exists() else []
    wanted = ours.groupby(["env", "seed"], sort=False)["steps"].max().astype(int).to_dict()
    for variant, library in (item for item in BASELINES.items() if item[1] in train):
        for (env, seed), steps in wanted.items():
            if not any([row[key] for key in KEYS] == [env, variant, seed, steps] for row in rows):
                frames = study["per_env"].get(env, {}).get("frame_stack", 1)
                job = json.dumps([library, env, frames, steps, RunSettings.score_episodes, seed])
                command = [python_for("suite"), HERE / "runners" / "run_baseline.py", job]
                result = json.loads(subprocess.check_output(command).splitlines()[-1]) or {"score": None}
                rows.append({"env": env, "variant": variant, "seed": seed, "steps": steps, **result})
                file.write_text(json.dumps(rows, indent=0))
    return pandas.DataFrame([row for row in rows if wanted.get((row["env"], row["seed"])) == row["steps"]])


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
        variant: {env: runs["score"].to_numpy() for env, runs in own.groupby("env")}
        for variant, own in scores.groupby("variant", sort=False)
    }
    print("\n| variant | tasks | interquartile mean | tasks below zero |\n|" + " --- |" * 4)
    for variant in means.columns.drop(REFERENCES):
        middle, below = interquartile_mean(list(samples[variant].values())), means.index[means[variant] < means["zero"]]
        names = ", ".join(labels.get(env, env) for env in below) or "none"
        print(f"| {variant} | {len(samples[variant])} | {interval(middle)} | {names} |")
    for ours, theirs in zip(("penalty-ppo", "replay"), BASELINES, strict=True):
        if shared := sorted(samples.get(ours, {}).keys() & samples.get(theirs, {}).keys()):
            lead, _ = difference(*([samples[variant][env] for env in shared] for variant in (ours, theirs)))
            print(f"\n{ours} − {theirs}, as a mean over {len(shared)} tasks: {interval(lead)}")


def interval(estimate: tuple[float, float, float]) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(*estimate).replace("-", "−")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("half", choices=["development", "held-out"])
    parser.add_argument("folder", type=Path)
    libraries = list(BASELINES.values())
    parser.add_argument("--train", nargs="*", choices=libraries, default=libraries, help="The baselines to train.")
    arguments = parser.parse_args()
    study = tomllib.loads((PUBLISHED / f"suite-{arguments.half}.toml").read_text("utf-8"))
    ours = upswing.load_scores(arguments.folder)
    if (ours["state"] != "finished").any():
        parser.error("The study has runs that did not finish, and the rest alone would flatter it.")
    theirs = baseline_scores(study, ours, arguments.folder / "baselines.json", arguments.train)
    print_table(pandas.concat([ours, theirs]).dropna(subset="score"), study["analysis"]["labels"])
