"""The results that commands print."""

import json
import statistics
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from upswing.jobs.job import SeedResult
    from upswing.training.run import Run


def print_run(run: "Run") -> None:
    parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in run.seconds.items() if part != "total")
    if run.evaluation:
        print(f"score   {run.evaluation}")
    if run.gap:
        print(f"gap     {run.gap.message}")
    print(f"policy  {run.delivery}")
    print(f"steps   {run.steps:,} ({run.outcome})")
    print(f"time    {run.seconds['total']:.1f} s: {parts}")
    print(f"folder  {run.folder}")


def print_seeds(results: list["SeedResult"]) -> int:
    """Gives the exit code, which is 1 if any seed failed."""
    for result in results:
        print(f"seed {result.seed:<3}{f'failed: {result.error}' if result.error else _describe_seed(result)}")
    _print_means(results)
    print(f"folder  {results[0].folder.parent}")
    return int(any(result.error for result in results))


def _print_means(results: list["SeedResult"]) -> None:
    """One for each set of seeds with the same settings and code."""
    from upswing.analysis.statistics import mean_interval
    from upswing.settings.run import without_incidentals
    from upswing.storage.config_file import read_config
    from upswing.storage.run_folder import CONFIG

    scores = {result: result.score for result in results if result.score is not None}
    made = {x: without_incidentals(read_config(x.folder / CONFIG)) | {"code": x.summary["code"]} for x in scores}
    names = sorted({name for settings in made.values() for name in settings})
    unlike = [name for name in names if len({_spelled(settings.get(name)) for settings in made.values()}) > 1]
    groups: dict[tuple[str, ...], list[SeedResult]] = {}
    for result, settings in made.items():
        groups.setdefault(tuple(_spelled(settings.get(name)) for name in unlike), []).append(result)
    if unlike:
        print(f"note    The seeds differ in {', '.join(unlike)}, so there is no mean over them all.")
    for group in (group for group in groups.values() if len(group) > 1):
        own = [scores[result] for result in group]
        low, high = mean_interval(own)
        counted = f"{len(own)} of {len(results)} seeds" if len(own) < len(results) else f"{len(own)} seeds"
        over = f"seeds {', '.join(str(result.seed) for result in group)}" if unlike else counted
        print(f"mean    {statistics.mean(own):.6g} (95% interval {low:.6g} to {high:.6g}) over {over}")


def _spelled(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _describe_seed(result: "SeedResult") -> str:
    from upswing.analysis.remarks import on_score

    summary = result.summary
    remarks = on_score(summary)
    if summary["delivered"]["policy"] != "last":
        remarks.append(f"an earlier policy, from step {summary['delivered']['step']:,}")
    text = "done" if result.score is None else f"{result.score:.6g}"
    text += f" ({', '.join(remarks)})" if remarks else ""
    return text + (f"\n        {summary['gap']['message']}" if summary["gap"] else "")
