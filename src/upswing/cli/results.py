"""The results that commands print."""

import statistics
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from upswing.training.run import Run
    from upswing.training.seed_result import SeedResult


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
    from upswing.analysis.statistics import mean_interval

    for result in results:
        print(f"seed {result.seed:<3}{f'failed: {result.error}' if result.error else _describe_seed(result)}")
    scores = [result.score for result in results if result.score is not None]
    if len(scores) > 1:
        low, high = mean_interval(scores)
        counted = f"{len(scores)} of {len(results)}" if len(scores) < len(results) else len(scores)
        print(f"mean    {statistics.mean(scores):.6g} (95% interval {low:.6g} to {high:.6g}) over {counted} seeds")
    print(f"folder  {results[0].folder.parent}")
    return int(any(result.error for result in results))


def _describe_seed(result: "SeedResult") -> str:
    from upswing.analysis.remarks import on_score

    summary = result.summary
    remarks = on_score(summary)
    if summary["delivered"]["policy"] != "last":
        remarks.append(f"an earlier policy, from step {summary['delivered']['step']:,}")
    text = "done" if result.score is None else f"{result.score:.6g}"
    text += f" ({', '.join(remarks)})" if remarks else ""
    return text + (f"\n        {summary['gap']['message']}" if summary["gap"] else "")
