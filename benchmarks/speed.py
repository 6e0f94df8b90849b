"""upswing beside Stable-Baselines3 and Rejax on matched work. Run it on an idle machine.

    python benchmarks/speed.py [--rounds N] [SECTION ...]

Within a section the entries take turns, round after round. A ratio is the median of the rounds' own ratios.
"""

import argparse
import math
import shlex
import sys
from collections.abc import Callable
from statistics import median
from typing import Any

from processes import time_command, time_job
from runners.job import Job

Entry = Callable[[int], dict[str, Any]]
Results = dict[str, list[dict[str, Any]]]

PENDULUM = Job()
CHEETAH = Job("HalfCheetah-v5", 40_960, num_envs=8, rollout_steps=256)
# With a gamma of 0.9 the return levels off near the target, and luck decides when a run stops.
TO_TARGET = Job(steps=204_800, gamma=0.95, learning_rate=1e-3, target=-200)
WORK_FLAGS = shlex.split("--no-preset --algo ppo --num-envs 4 --rollout-steps 1024 --minibatch-size 64 --no-report")


def entry(library: str, job: Job, cores: int = 1, cold: bool = False) -> Entry:
    return lambda seed: time_job(library, job._replace(seed=seed), cores, cold)


def take_turns(entries: dict[str, Entry], rounds: int) -> Results:
    """An entry marked warm runs once more beforehand, to fill the compilation cache."""
    for name, run in entries.items():
        if "warm" in name:
            run(0)
    results: Results = {name: [] for name in entries}
    for seed in range(rounds):
        for name, run in entries.items():
            print(f"round {seed + 1}: {name}", file=sys.stderr)
            results[name].append(run(seed))
    return results


def table(title: str, results: Results, columns: list[str], against: list[str]) -> None:
    """The first column has its range over the rounds, and its ratio to each entry in `against`."""
    first = columns[0]
    head = [title, first, "range", *(f"÷ {name}" for name in against), *columns[1:]]
    print("\n| " + " | ".join(head).replace("_", " ") + " |\n|" + " --- |" * len(head))
    for name, runs in results.items():
        values = [run[first] for run in runs]
        ratios = [median(a / b[first] for a, b in zip(values, results[other], strict=True)) for other in against]
        rest = [_summarise([run[column] for run in runs]) for column in columns[1:]]
        spread = f"{_number(min(values))} to {_number(max(values))}"
        print(
            "| " + " | ".join([name, _number(median(values)), spread, *map(_number, ratios), *rest]) + " |", flush=True
        )


def throughput(rounds: int) -> None:
    long = PENDULUM._replace(steps=409_600)
    entries = {
        "upswing": entry("upswing", long),
        "Rejax": entry("rejax", long),
        "SB3": entry("sb3", PENDULUM._replace(steps=12_288)),
    }
    table("Pendulum, one core", take_turns(entries, rounds), ["steps_per_second"], ["Rejax", "SB3"])


def penalty(rounds: int) -> None:
    entries = {algo: entry("upswing", PENDULUM._replace(steps=204_800, algo=algo)) for algo in ("ppo", "penalty-ppo")}
    table("Pendulum, one core", take_turns(entries, rounds), ["steps_per_second"], ["penalty-ppo"])


def host(rounds: int) -> None:
    entries = {
        "upswing, one core": entry("upswing", CHEETAH),
        "SB3, one core": entry("sb3", CHEETAH._replace(steps=12_288)),
        "upswing, two cores": entry("upswing", CHEETAH, cores=2),
    }
    table("HalfCheetah", take_turns(entries, rounds), ["steps_per_second", "megabytes"], ["SB3, one core"])


def _each_library(job: Job) -> dict[str, Entry]:
    return {
        "upswing, cold": entry("upswing", job, cold=True),
        "upswing, warm": entry("upswing", job),
        "Rejax, cold": entry("rejax", job, cold=True),
        "Rejax, warm": entry("rejax", job),
        "SB3": entry("sb3", job),
    }


def process(rounds: int) -> None:
    job = PENDULUM._replace(steps=40_960)
    table(
        f"Whole process, {job.steps:,} steps", take_turns(_each_library(job), rounds), ["seconds", "megabytes"], ["SB3"]
    )


def target(rounds: int) -> None:
    table(
        "Whole process, to −200", take_turns(_each_library(TO_TARGET), rounds), ["seconds", "steps", "reached"], ["SB3"]
    )


def command(rounds: int) -> None:
    def train(cold: bool) -> Entry:
        return lambda seed: time_command("train", "Pendulum-v1", "--seed", seed, cores=2, cold=cold)

    results = take_turns({"cold": train(True), "warm": train(False)}, rounds)
    table("upswing train Pendulum-v1, two cores", results, ["saved_after", "seconds", "score"], [])
    helps = {name: lambda _, name=name: time_command(*name.split(), cores=1) for name in ("--help", "train --help")}
    table("upswing", take_turns(helps, rounds), ["seconds"], [])


def seeds(rounds: int) -> None:
    def train(cores: int, steps: int) -> Entry:
        return lambda _: time_command("train", "Pendulum-v1", *WORK_FLAGS, "--seeds", 8, "--steps", steps, cores=cores)

    train(1, 1)(0)
    entries = {"one core": train(1, 512_000), "two cores": train(2, 512_000)}
    table("8 seeds of 512,000 steps", take_turns(entries, rounds), ["seconds"], ["two cores"])


def scaling(rounds: int) -> None:
    base = PENDULUM._replace(steps=16_384)
    ten_seeds = ("train", "Pendulum-v1", *WORK_FLAGS, "--seeds", 10, "--steps", base.steps, "--score-episodes", 0)
    entries = {
        "base, warm": entry("upswing", base),
        "10× steps": entry("upswing", base._replace(steps=10 * base.steps)),
        "10× envs and steps, warm": entry("upswing", base._replace(num_envs=40, steps=10 * base.steps)),
        "10× width, warm": entry("upswing", base._replace(width=640)),
        "10× seeds": lambda _: time_command(*ten_seeds, cores=1) | {"steps_per_second": math.nan},
    }
    columns = ["seconds", "steps_per_second", "megabytes"]
    table(f"From {base.steps:,} steps, one core", take_turns(entries, rounds), columns, ["base, warm"])


def _summarise(values: list[Any]) -> str:
    return f"{sum(values)} of {len(values)}" if isinstance(values[0], bool) else _number(median(values))


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


SECTIONS = {
    section.__name__: section for section in (throughput, penalty, host, process, target, command, seeds, scaling)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"Any of {', '.join(SECTIONS)}.")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)}")
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.rounds)
