"""The results that commands print."""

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
    """Print each seed's result and their mean. Gives the exit code, which is 1 if any seed failed."""
    for result in results:
        print(f"seed {result.seed:<3}{f'failed: {result.error}' if result.error else _describe_seed(result)}")
    _print_means(results)
    print(f"folder  {results[0].folder.parent}")
    return int(any(result.error for result in results))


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
    from upswing.analysis.remarks import on_score

    summary = result.summary
    remarks = on_score(summary)
    if summary["delivered"]["policy"] != "last":
        remarks.append(f"an earlier policy, from step {summary['delivered']['step']:,}")
    text = "done" if result.score is None else f"{result.score:.6g}"
    text += f" ({', '.join(remarks)})" if remarks else ""
    return text + (f"\n        {summary['gap']['message']}" if summary["gap"] else "")
