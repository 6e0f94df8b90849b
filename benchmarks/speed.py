"""upswing beside Stable-Baselines3, SBX and Rejax on matched work. Run it on an idle machine.

    python benchmarks/speed.py [--rounds N] [--against CHECKOUT] [SECTION ...]

Within a section the entries take turns, round after round. A ratio is the median of the rounds' own ratios.
"""

import argparse
import math
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from processes import HERE, checked, envpool_folder, time_command, time_job
from runners import job as work
from runners.job import Job
from runners.simulators import Sleepy

Entry = Callable[[int], dict[str, Any]]
Results = dict[str, list[dict[str, Any]]]

PENDULUM = Job()
# 100,000 steps, in whole rollouts.
CHEETAH = Job("HalfCheetah-v5", 100_352, num_envs=8, rollout_steps=256)
SIMULATORS, SLEEPERS = HERE / "runners" / "simulators.py", 16
EARLIER: list[Path] = []
"""The source of another version of upswing, if one was given."""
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


def table(title: str, results: Results, columns: list[str], against: list[str], slower: str = "") -> None:
    """The first column has its range, its ratio to each of `against`, and `slower`'s ratio to it."""
    first = columns[0]
    head = [title, first, "range", *(f"÷ {name}" for name in against), *[f"{slower} ÷"] * bool(slower), *columns[1:]]
    print("\n| " + " | ".join(head).replace("_", " ") + " |\n|" + " --- |" * len(head))
    for name, runs in results.items():
        values = [run[first] for run in runs]
        ratios = [median(a / b[first] for a, b in zip(values, results[other], strict=True)) for other in against]
        if slower:
            ratios.append(median(b[first] / a for a, b in zip(values, results[slower], strict=True)))
        rest = [_summarise([run.get(column, math.nan) for run in runs]) for column in columns[1:]]
        spread = f"{_number(min(values))} to {_number(max(values))}"
        print(
            "| " + " | ".join([name, _number(median(values)), spread, *map(_number, ratios), *rest]) + " |", flush=True
        )


def throughput(rounds: int) -> None:
    long = PENDULUM._replace(steps=409_600)
    entries = {
        "upswing": entry("upswing", long),
        "Rejax": entry("rejax", long),
        "SB3": entry("sb3", PENDULUM._replace(steps=8_192)),
    }
    table("Pendulum, one core", take_turns(entries, rounds), ["steps_per_second"], ["Rejax", "SB3"])


def penalty(rounds: int) -> None:
    entries = {algo: entry("upswing", PENDULUM._replace(steps=204_800, algo=algo)) for algo in ("ppo", "penalty-ppo")}
    table("Pendulum, one core", take_turns(entries, rounds), ["steps_per_second"], ["penalty-ppo"])


def as_command(job: Job, cores: int, *flags: Any, paths: Sequence[Path] = ()) -> Entry:
    """The job through the command line, with the default evaluations, score, checkpoints and report."""
    settings = {
        "algo": job.algo,
        "steps": job.steps,
        "rollout-steps": job.rollout_steps,
        "gamma": job.gamma,
        "learning-rate": job.learning_rate,
        "epochs": work.EPOCHS,
        "minibatch-size": work.MINIBATCH,
        "gae-lambda": work.GAE_LAMBDA,
        "clip-range": work.CLIP_RANGE,
        "max-grad-norm": work.MAX_GRAD_NORM,
    }
    words = ["train", job.env, *(f"--{name}={value}" for name, value in settings.items()), *flags]
    return lambda seed: time_command(*words, "--seed", seed, cores=cores, paths=paths)


def cheetah(rounds: int) -> None:
    def entries(job: Job) -> dict[str, Entry]:
        def ours(cores: int) -> Entry:
            return lambda seed: checked(as_command(job, cores, "--num-envs", job.num_envs)(seed), job)

        return {"upswing, one core": ours(1), "upswing, two cores": ours(2), "SBX": entry("sbx", job)}

    for short in entries(CHEETAH._replace(steps=2 * CHEETAH.rollout)).values():
        short(0)
    results = take_turns(entries(CHEETAH) | {"SB3": entry("sb3", CHEETAH)}, rounds)
    table("HalfCheetah, whole command", results, ["seconds", "steps_per_second", "simulator_steps", "score"], [], "SB3")


def envpool(rounds: int) -> None:
    def entries(job: Job) -> dict[str, Entry]:
        pooled = job._replace(env=f"{SIMULATORS}:envpool_cheetah")
        return {
            f"{name}, {cores} of 2 cores": run
            for cores in (1, 2)
            for name, run in (
                ("Gymnasium", as_command(job, cores, "--num-envs", job.num_envs)),
                ("EnvPool", as_command(pooled, cores, "--eval-env", job.env, paths=[envpool_folder()])),
            )
        }

    entries(CHEETAH._replace(steps=CHEETAH.rollout))["EnvPool, 1 of 2 cores"](0)
    table("upswing on HalfCheetah", take_turns(entries(CHEETAH), rounds), ["seconds", "steps_per_second"], [])


def budget(rounds: int) -> None:
    noise = {"upswing": lambda seed: time_command("train", f"{SIMULATORS}:Noise", "--seed", seed, cores=2)}
    table("A default run with episodes of 1,000 steps", take_turns(noise, rounds), ["simulator_steps", "steps"], [])


def waiting(rounds: int) -> None:
    def loop(seed: int, steps: int = 300) -> float:
        env, action, started = Sleepy(), Sleepy.action_space.sample(), time.perf_counter()
        env.reset(seed=seed)
        for _ in range(steps):
            env.step(action)
        return steps / (time.perf_counter() - started)

    def loops(seed: int) -> dict[str, Any]:
        with ThreadPoolExecutor(SLEEPERS) as threads:
            rate = sum(threads.map(loop, range(SLEEPERS * seed, SLEEPERS * (seed + 1))))
        return {"steps_per_second": rate, "over_the_whole_command": rate}

    def train(seed: int) -> dict[str, Any]:
        run = time_command("train", f"{SIMULATORS}:Sleepy", "--num-envs", SLEEPERS, "--seed", seed, cores=2)
        return run | {"over_the_whole_command": run["simulator_steps"] / run["seconds"]}

    # This has the same programs, and fills the cache without sleeping.
    time_command("train", f"{SIMULATORS}:Noise", "--num-envs", SLEEPERS, "--steps", 1, "--score-episodes", 1, cores=2)
    results = take_turns({"upswing": train, "independent loops": loops}, rounds)
    columns = ["steps_per_second", "over_the_whole_command", "seconds"]
    table(f"{SLEEPERS} copies that sleep", results, columns, ["independent loops"])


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
    def train(cold: bool, paths: Sequence[Path]) -> Entry:
        return lambda seed: time_command("train", "Pendulum-v1", "--seed", seed, cores=2, cold=cold, paths=paths)

    for cache in ("warm", "cold"):
        entries = {cache: train(cache == "cold", [])} | {
            f"earlier, {cache}": train(cache == "cold", [x]) for x in EARLIER
        }
        columns = ["seconds", "saved_after", "score"]
        table("upswing train Pendulum-v1, two cores", take_turns(entries, rounds), columns, list(entries)[1:])
    helps = {"upswing --help": lambda _: time_command("--help", cores=1)}
    table("one core", take_turns(helps, rounds), ["seconds"], [])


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
        "10× seeds, warm": lambda _: time_command(*ten_seeds, cores=1) | {"steps_per_second": math.nan},
    }
    columns = ["seconds", "steps_per_second", "megabytes"]
    table(f"From {base.steps:,} steps, one core", take_turns(entries, rounds), columns, ["base, warm"])


def _summarise(values: list[Any]) -> str:
    return f"{sum(values)} of {len(values)}" if isinstance(values[0], bool) else _number(median(values))


def _number(value: float) -> str:
    return "" if math.isnan(value) else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


SECTIONS = {
    section.__name__: section
    for section in (command, throughput, cheetah, envpool, budget, waiting, penalty, process, target, seeds, scaling)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"Any of {', '.join(SECTIONS)}.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, help="A checkout of another version, for the section command.")
    arguments = parser.parse_args()
    EARLIER += [arguments.against.resolve() / "src"] if arguments.against else []
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"unknown section {min(unknown)}")
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments.rounds)
