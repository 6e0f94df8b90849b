"""The commands `train` and `resume`, and the results that they print."""

import contextlib
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import upswing
from upswing.cli.flags import Parser
from upswing.core.errors import SettingError
from upswing.core.garbage import importing_libraries
from upswing.core.types import EnvLike
from upswing.settings.algorithms import BUILT_IN, DEFAULT_ALGORITHM
from upswing.settings.run import EnvSettings

if TYPE_CHECKING:
    from upswing.analysis.constraints import ConstraintResult
    from upswing.jobs.job import SeedResult
    from upswing.training.run import Run


def add_train_flags(parser: Parser) -> None:
    parser.usage = (
        "%(prog)s ENV [--algo NAME] [--steps N] [--seed S] [--seeds N] [--out DIR] [--config FILE] [settings]"
    )
    parser.epilog = "Any X of an algorithm also takes a schedule, such as linear:1e-3:0."
    parser.add_argument("env", nargs="?", metavar="ENV", help="A Gymnasium id, package.module:Name or file.py:Name.")
    algorithms = f"{', '.join(BUILT_IN)} or file.py:Class. (default: {DEFAULT_ALGORITHM})"
    parser.add_argument("--algo", metavar="NAME", help=algorithms)
    parser.add_argument("--seeds", metavar="N", help="Train N seeds, counting up from --seed, into DIR/seed-S.")
    parser.add_argument("--out", metavar="DIR", help="The run's folder. Left out: a new one under ./runs.")
    parser.add_argument("--config", metavar="FILE", help="A TOML file of settings. Flags win over it.")
    parser.add_argument("--overwrite", action="store_true", help="Replace the run that is already in --out.")
    parser.add_argument("--video", action="store_true", help="Record the delivered policy in the run's folder.")
    _add_running_flags(parser)
    parser.add_all_settings()


def _add_running_flags(parser: Parser) -> None:
    parser.add_argument("--quiet", action="store_true", help="Show no progress.")
    # In a group of their own, these do not make a user's setting such as --schedule look like a typo.
    group = parser.add_argument_group("Several seeds on a cluster")
    group.add_argument("--scheduler", metavar="ADDRESS", help="Run the seeds on the Dask cluster at this address.")
    group.add_argument("--files", nargs="+", metavar="PATH", help="Data files that the env reads, to send there.")


def train(parser: Parser, words: list[str]) -> int | None:
    """Train a policy on an env."""
    add_train_flags(parser)
    options = parser.read(words)
    out, file = options.pop("out", None), options.pop("config", None)
    overwrite, video, quiet = (options.pop(name, False) for name in ("overwrite", "video", "quiet"))
    if "seeds" in options:
        if video:
            raise SettingError("--video records one run. Afterwards, use `upswing play DIR/seed-0 --video FILE`.")
        with importing_libraries():
            train_seeds = upswing.train_seeds
        return print_seeds(train_seeds(out=out, config=file, overwrite=overwrite, progress=not quiet, **options))
    for flag in sorted(options.keys() & {"scheduler", "files"}, reverse=True):
        raise SettingError(f"--{flag} is for several seeds on a cluster. Add --seeds N, even if N is 1.")
    with contextlib.ExitStack() as resources:
        with contextlib.ExitStack() as starting:
            with importing_libraries():
                from upswing.envs.host.spare_workers import spare_workers

                start_spare = starting.enter_context(spare_workers(options.get("env")))
                start_spare()
                from upswing.storage.files import destination
                from upswing.storage.run_folder import RUNS
                from upswing.training.config import resolve_config
                from upswing.training.train import start_run
            # Evaluation has a worker of its own.
            start_spare()
            folder, runs = destination(out) if out else None, destination(RUNS)
            config = resolve_config(options, file)
            loop = start_run(config, folder, overwrite, resources, under=runs)
        finished = loop.run(not quiet)
    print_run(finished)
    if video:
        _record(finished, config.env, config.env_settings)
    return exit_code(finished.constraints)


def resume(parser: Parser, words: list[str]) -> int | None:
    """Continue a run, to its original total or on to a new one."""
    parser.epilog = (
        "While the run has steps left, a setting of the algorithm or the env replaces the stored one from here on, and "
        "--env-kwargs replaces arguments one by one. The seed, the spaces, the networks, warm_start, buffer_size and "
        "the number of envs are fixed."
    )
    parser.add_argument("path", metavar="DIR", help="The run's folder, or the folder of several seeds.")
    parser.add_argument("--env", help="The env, if its file has moved.")
    parser.add_argument("--accept-code-change", action="store_true", help="Go on though one of your files has changed.")
    _add_running_flags(parser)
    parser.add_all_settings(shown=("steps", "time_budget", "target_return", "workers"), defaults=False)
    options = parser.read(words)
    from upswing.storage.run_folder import holds_run, seed_folders

    progress, folder = not options.pop("quiet", False), Path(options["path"]).expanduser()
    if seed_folders(folder) and not holds_run(folder):
        return print_seeds(upswing.resume_seeds(progress=progress, **options))
    for flag in sorted(options.keys() & {"scheduler", "files"}, reverse=True):
        raise SettingError(f"--{flag} is for the folder of `upswing train --seeds N`, and {folder} is not one.")
    print_run(finished := upswing.resume(progress=progress, **options))
    return exit_code(finished.constraints)


def exit_code(constraints: "Iterable[ConstraintResult]") -> int:
    return 3 if any(one.verdict == "broken" for one in constraints) else 0


def _record(finished: "Run", env: EnvLike, settings: EnvSettings) -> None:
    from upswing.inference.play import play
    from upswing.inference.policy_env import INHERITED_SETTINGS
    from upswing.storage.run_folder import ANIMATION

    assert finished.folder
    video = finished.folder / ANIMATION
    play(finished.policy, env, video, **{name: getattr(settings, name) for name in INHERITED_SETTINGS})
    print(f"video   {video}")


def print_run(run: "Run") -> None:
    parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in run.seconds.items() if part != "total")
    if run.evaluation:
        print(f"score   {run.evaluation}")
    if verdict := getattr(run.evaluation, "verdict", None):
        print(f"verdict {verdict}")
    for limit in run.constraints:
        print(f"limit   {limit}")
    if any(limit.verdict == "unclear" for limit in run.constraints):
        print("        More episodes may settle it: upswing evaluate DIR --episodes N --seed S")
    if run.gap:
        print(f"gap     {run.gap.message}")
    print(f"policy  {run.delivery}")
    print(f"steps   {run.steps:,} ({run.outcome}), of {run.simulator_steps:,} that the env took in all")
    print(f"time    {run.seconds['total']:.1f} s: {parts}")
    print(f"folder  {run.folder}")


def print_seeds(results: list["SeedResult"]) -> int:
    """Print each seed's result and their mean. Gives the exit code, which is 1 if any seed failed."""
    from upswing.analysis.constraints import constraints_in

    for result in results:
        print(f"seed {result.seed:<3}{f'failed: {result.error}' if result.error else _describe_seed(result)}")
    _print_means(results)
    print(f"folder  {results[0].folder.parent}")
    if any(result.error for result in results):
        return 1
    return exit_code(limit for result in results for limit in constraints_in(result.summary))


def _print_means(results: list["SeedResult"]) -> None:
    """Print a mean score for each set of seeds with the same settings and code."""
    from upswing.analysis.gather import alike_runs, distinguishing
    from upswing.analysis.records import RunRecord
    from upswing.analysis.statistics import mean_interval

    scores = {result.seed: result.score for result in results if result.score is not None}
    scored = (result for result in results if result.seed in scores)
    sets = alike_runs([RunRecord(one.folder, one.seed, "finished", code=one.summary["code"]) for one in scored])
    settings = [one for one, _ in sets]
    if unlike := sorted({name for one in settings for name in distinguishing(one, settings)}):
        print(f"note    The seeds differ in {', '.join(unlike)}, so there is no mean over them all.")
    for records in (records for _, records in sets if len(records) > 1):
        own = [scores[record.seed] for record in records]
        low, high = mean_interval(own)
        counted = f"{len(own)} of {len(results)} seeds" if len(own) < len(results) else f"{len(own)} seeds"
        over = f"seeds {', '.join(str(record.seed) for record in records)}" if unlike else counted
        print(f"mean    {statistics.mean(own):.6g} (95% interval {low:.6g} to {high:.6g}) over {over}")


def _describe_seed(result: "SeedResult") -> str:
    from upswing.analysis.constraints import constraints_in
    from upswing.analysis.remarks import name_of_delivered, on_score

    summary = result.summary
    remarks = on_score(summary)
    if summary["delivered"]["policy"] != "last":
        remarks.append(name_of_delivered(summary["delivered"]["policy"], summary["delivered"]["step"]))
    text = "done" if result.score is None else f"{result.score:.6g}"
    text += f" ({', '.join(remarks)})" if remarks else ""
    sentences = summary.get("verdict"), summary["gap"] and summary["gap"]["message"]
    return "\n        ".join([text, *filter(None, sentences), *map(str, constraints_in(summary))])
